"""Core ML's flows in the conformance suite. None has an expected failure."""

import functools

from lowerdeck import registry
from lowerdeck.suite.flows import MARGIN_DB, QUANTIZED_DB, OwnPartitionerFlow, TargetFlow
from lowerdeck.util.compare import FP16_DB

FLOWS = [
    TargetFlow(name="coreml-fp32"),
    TargetFlow(name="coreml-fp16", tolerance_db=FP16_DB),
    TargetFlow(name="coreml-int8", quantized=True, tolerance_db=QUANTIZED_DB, margin_db=MARGIN_DB),
    TargetFlow(
        name="coreml-int8-activations",
        target=functools.partial(registry.make_target, "coreml-int8", int8_activations=True),
        quantized=True,
        tolerance_db=QUANTIZED_DB,
        margin_db=MARGIN_DB,
    ),
    OwnPartitionerFlow(name="coreml-partitioner", target="coreml-fp32"),
]
