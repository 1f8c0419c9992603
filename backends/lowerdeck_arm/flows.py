"""The Arm flows in the conformance suite."""

import functools

from lowerdeck import registry
from lowerdeck.suite import ExpectedFailure, Outcome
from lowerdeck.suite.flows import QUANTIZED_DB, Flow, TargetFlow
from lowerdeck_runners.baremetal.flow import FirmwareFlow

FLOWS: list[Flow] = [
    TargetFlow(name="tosa-fp32"),
    *(
        TargetFlow(name=name, quantized=True, tolerance_db=QUANTIZED_DB)
        for name in ("tosa-int8", "ethos-u55", "ethos-u85")
    ),
    FirmwareFlow(
        name="corstone-300",
        target=functools.partial(registry.make_target, "ethos-u55"),
        quantized=True,
        tolerance_db=QUANTIZED_DB,
        expected_failures=[
            ExpectedFailure(case, Outcome.REFUSED, "the firmware has no float64 arithmetic")
            for case in ("wheel/mean/mean_output_dtype/1", "wheel/mean/mean_output_dtype/2")
        ],
    ),
]
