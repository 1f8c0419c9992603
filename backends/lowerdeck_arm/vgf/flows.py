"""The VGF flows in the conformance suite. They need an extra that the other Arm flows do not."""

from lowerdeck.suite.flows import MARGIN_DB, QUANTIZED_DB, TargetFlow

FP32 = TargetFlow(name="vgf-fp32")
INT8 = TargetFlow(name="vgf-int8", quantized=True, tolerance_db=QUANTIZED_DB, margin_db=MARGIN_DB)
FLOWS = [FP32, INT8]
