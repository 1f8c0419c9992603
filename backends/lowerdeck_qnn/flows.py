"""QNN's flows in the conformance suite."""

from lowerdeck.compare import FP16_DB
from lowerdeck.suite.flows import QUANTIZED_DB, TargetFlow

FLOWS = [
    TargetFlow(name="qnn-fp16", tolerance_db=FP16_DB),
    *(
        TargetFlow(name=name, quantized=True, tolerance_db=QUANTIZED_DB)
        for name in ("qnn-8a8w", "qnn-16a8w", "qnn-16a4w", "qnn-16a4w-block")
    ),
]
