"""The kernel library's Python half: how each op's arguments become calls of project/kernels."""

from lowerdeck_runners.baremetal.kernels import (  # noqa: F401  (each fills the library)
    elementwise,
    indexing,
    layers,
    loops,
    movement,
    quantize,
    reductions,
)
from lowerdeck_runners.baremetal.kernels.table import LIBRARY

__all__ = ["LIBRARY"]
