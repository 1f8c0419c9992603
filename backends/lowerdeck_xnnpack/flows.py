"""XNNPACK's flows in the conformance suite. None has an expected failure."""

from lowerdeck.suite.flows import MARGIN_DB, QUANTIZED_DB, OwnPartitionerFlow, TargetFlow
from lowerdeck.util.compare import FP16_DB
from lowerdeck_runners.host.flow import Aarch64Flow

_OWN = [
    TargetFlow(name="xnnpack-fp32"),
    TargetFlow(name="xnnpack-fp16", tolerance_db=FP16_DB),
    *(
        TargetFlow(name=name, quantized=True, tolerance_db=QUANTIZED_DB, margin_db=MARGIN_DB)
        for name in ("xnnpack-int8", "xnnpack-dynamic-int8", "xnnpack-8da4w")
    ),
]
FLOWS = [*_OWN, OwnPartitionerFlow(name="xnnpack-partitioner", target="xnnpack-fp32")]

# Phones run other kernels than x86. These need a cross-compiler, so they are a source of their own.
AARCH64_FLOWS = [Aarch64Flow.like(flow, "XnnpackBackend") for flow in _OWN]
