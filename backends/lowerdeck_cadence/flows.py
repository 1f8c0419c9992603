"""Cadence's flow in the conformance suite, and the cases that HiFi's runtime has no kernels for."""

from lowerdeck.suite import ExpectedFailure, Outcome
from lowerdeck.suite.flows import MARGIN_DB, QUANTIZED_DB, TargetFlow

# The wheel's tests, each with the number of modules that it tries.
_MEDIANS = {
    **{"basic": 1, "dtype": 1, "scalar": 2, "shapes": 5, "dim": 8, "with_indices": 8},
    **{"keepdim": 4, "keepdim_with_indices": 4},
}
_PUTS = ("accumulate/1", "broadcasting/4", "indices/2", "two_indices/2")


def _wheel(op: str, tests: dict[str, int]) -> list[str]:
    return [f"wheel/{op}/{op}_{t}/{i}" for t, count in tests.items() for i in range(count)]


_REFUSED = {
    "HiFi has no kernel for this function": [
        "op/cos",
        "op/sin",
        "op/erf",
        "block/diffusion_timestep_block",
        "block/snake_decoder_with_noise",
        "block/sampling_head",
    ],
    "HiFi has no kernel whose result's length depends on the data": [
        "field/detector_with_nms",
        "field/repeated_by_duration",
    ],
    "HiFi has no kernel that sorts": [
        "op/median",
        "op/topk",
        "block/moe_grouped_mm",
        "block/moe_token_dispatch",
        *_wheel("median", _MEDIANS),
    ],
    "HiFi indexes only whole rows, and cannot add to them": [
        "op/gather",
        "block/bucketized_pitch",
        "block/camera_matrix_inverse",
        *(f"wheel/index_put/index_put{how}_{t}" for how in ("", "_in_place") for t in _PUTS),
    ],
}

FLOWS = [
    TargetFlow(
        name="cadence-int8",
        quantized=True,
        tolerance_db=QUANTIZED_DB,
        margin_db=MARGIN_DB,
        refuses_random_programs=True,
        expected_failures=[
            ExpectedFailure(case, Outcome.REFUSED, reason)
            for reason, cases in _REFUSED.items()
            for case in cases
        ],
    )
]
