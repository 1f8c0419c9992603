"""A QNN graph as plain data, which can be sent to a process that has not imported torch."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Grid:
    """real = scale * (integer - zero_point), for a whole tensor."""

    scale: float
    zero_point: int = 0


@dataclass(frozen=True, eq=False)
class ChannelGrids:
    """One scale for each index along `axis`. `blocks` holds each block's multiple of its scale."""

    axis: int
    scales: np.ndarray
    bits: int
    blocks: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: tuple[int, ...]
    dtype: str  # numpy's name for it
    grid: Grid | ChannelGrids | None = None
    data: np.ndarray | None = None  # of a constant

    def shaped(self, shape: Any) -> "Tensor":
        """Another tensor of this type."""
        return Tensor(tuple(shape), self.dtype, self.grid)


@dataclass(frozen=True, eq=False)
class Call:
    """One of QNN's ops. A parameter is a bool, an unsigned int, a float, or numpy data."""

    kind: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    parameters: dict[str, Any] = field(default_factory=dict)

    def signature(self) -> tuple[Any, ...]:
        """All that the vendor's validator looks at: equal signatures get the same answer."""
        tensors = [
            (t.shape, t.dtype, t.data is None, _grid_kind(t.grid))
            for t in (*self.inputs, *self.outputs)
        ]
        values = [(k, np.asarray(v).tobytes()) for k, v in self.parameters.items()]
        return self.kind, *tensors, *values

    def without_data(self) -> "Call":
        """Cheap to send, with one zero standing for each constant's values."""
        inputs = [
            t if t.data is None else replace(t, data=np.zeros([], t.dtype)) for t in self.inputs
        ]
        return replace(self, inputs=inputs)


@dataclass
class Graph:
    name: str
    calls: list[Call]
    inputs: list[Tensor]
    outputs: list[Tensor]


def _grid_kind(grid: Grid | ChannelGrids | None) -> Any:
    if isinstance(grid, ChannelGrids):
        return grid.axis, grid.bits, None if grid.blocks is None else grid.blocks.shape
    return grid
