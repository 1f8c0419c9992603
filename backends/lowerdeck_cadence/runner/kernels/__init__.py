"""The kernel library, with the `cadence::` kernels added."""

from lowerdeck_cadence.runner.kernels.calls import KERNELS

__all__ = ["KERNELS"]
