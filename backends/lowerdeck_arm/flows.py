"""The Arm flows in the conformance suite."""

from lowerdeck.suite.flows import QUANTIZED_DB, Flow, TargetFlow

FLOWS: list[Flow] = [
    TargetFlow(name="tosa-fp32"),
    *(
        TargetFlow(name=name, quantized=True, tolerance_db=QUANTIZED_DB)
        for name in ("tosa-int8", "ethos-u55", "ethos-u85")
    ),
]
