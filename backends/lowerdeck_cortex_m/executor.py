"""Runs a program with `cortex_m::` calls here, on the portable form of the firmware's kernels."""

from collections.abc import Mapping

from lowerdeck.pte import Pte
from lowerdeck_runners.baremetal.kernels.cortex_m import KERNELS
from lowerdeck_runners.baremetal.native import NativeExecutor


def load(pte: Pte, artifacts: Mapping[str, bytes]) -> NativeExecutor:
    return NativeExecutor(pte, KERNELS)
