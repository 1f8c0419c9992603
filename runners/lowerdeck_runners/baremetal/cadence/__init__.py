"""The kernel library, with the `cadence::` kernels added."""

from lowerdeck_runners.baremetal.cadence.kernels import KERNELS

__all__ = ["KERNELS"]
