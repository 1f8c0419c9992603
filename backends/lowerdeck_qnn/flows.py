"""QNN's flows in the conformance suite."""

from lowerdeck.suite import ExpectedFailure, Outcome
from lowerdeck.suite.flows import MARGIN_DB, QUANTIZED_DB, OwnPartitionerFlow, TargetFlow
from lowerdeck.util.compare import FP16_DB

_COARSE_GELU = ExpectedFailure(
    "wheel/gelu/gelu_f32_single_dim/0",
    Outcome.NEEDED_REPAIR,
    "the HTP's own 16-bit GELU reaches 59 dB on this range, and the bar is 60",
)
_COARSE_TANH = ExpectedFailure(
    "block/snake_decoder_with_noise",
    Outcome.NEEDED_REPAIR,
    "the HTP's fused fp16 tanh reaches 34 dB on values this small, and the bar is 35",
)

FLOWS = [
    TargetFlow(name="qnn-fp16", tolerance_db=FP16_DB, expected_failures=[_COARSE_TANH]),
    TargetFlow(name="qnn-8a8w", quantized=True, tolerance_db=QUANTIZED_DB, margin_db=MARGIN_DB),
    *(
        TargetFlow(
            name=name,
            quantized=True,
            tolerance_db=QUANTIZED_DB,
            margin_db=MARGIN_DB,
            expected_failures=[_COARSE_GELU],
        )
        for name in ("qnn-16a8w", "qnn-16a4w", "qnn-16a4w-block")
    ),
    OwnPartitionerFlow(name="qnn-partitioner", target="qnn-fp16", tolerance_db=FP16_DB),
]
