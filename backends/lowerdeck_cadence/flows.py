"""Cadence's flow in the conformance suite, and the cases that HiFi's runtime has no kernels for."""

from lowerdeck.suite import ExpectedFailure, Outcome
from lowerdeck.suite.flows import MARGIN_DB, QUANTIZED_DB, TargetFlow

# The wheel's tests, each with the number of modules that it tries.
_MEDIANS = {
    **{"basic": 1, "dtype": 1, "scalar": 2, "shapes": 5, "dim": 8, "with_indices": 8},
    **{"keepdim": 4, "keepdim_with_indices": 4},
}
_PUTS = {
    "accumulate": 2,
    "broadcasting": 5,
    "dtype": 1,
    "indices": 3,
    "shapes": 4,
    "two_indices": 5,
}


def _wheel(op: str, tests: dict[str, int], variant: str = "") -> list[str]:
    return [f"wheel/{op}/{op}{variant}_{t}/{i}" for t, count in tests.items() for i in range(count)]


_REFUSED = {
    "HiFi has no kernel for this function": ["op/cos", "op/sin", "op/erf"],
    "HiFi has no kernel that sorts": ["op/median", "op/topk", *_wheel("median", _MEDIANS)],
    "HiFi indexes only whole rows, and only to read them": [
        "op/gather",
        *_wheel("index_put", _PUTS),
        *_wheel("index_put", _PUTS, "_in_place"),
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
