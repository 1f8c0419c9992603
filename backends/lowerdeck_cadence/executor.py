"""Runs a program with `cadence::` calls here, on Lowerdeck's C kernels."""

from collections.abc import Mapping

from lowerdeck.pte import Pte
from lowerdeck_cadence.runner.kernels import KERNELS
from lowerdeck_runners.baremetal.native import NativeExecutor


def load(pte: Pte, artifacts: Mapping[str, bytes]) -> NativeExecutor:
    return NativeExecutor(pte, KERNELS)
