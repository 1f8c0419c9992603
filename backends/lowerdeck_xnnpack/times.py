"""How long XNNPACK takes over ops that mostly move data, in nanoseconds on one x86 core.

`python -m benchmarks.forms` checks the choices that these make against measured times.
"""

import math
from collections.abc import Sequence

from torch.fx import Node

from lowerdeck.ir.axes import joined_for_broadcast
from lowerdeck.ir.nodes import arg, aten, shape_of
from lowerdeck.ir.shapes import example_numel, example_size
from lowerdeck.rules import Op, Value

_PER_OP, _PER_ELEMENT, _PER_RUN = 250.0, 0.1, 4.0
_TILE = 16  # elements that a transposing kernel moves in the time of one run
# The first is for the delegate call that a host op adds.
_HOST_PER_OP, _HOST_PER_ELEMENT = 200.0, 3.5


def time_of(ops: Sequence[Op]) -> float:
    return sum(
        _PER_OP + _PER_ELEMENT * example_numel(op.output.shape) + _PER_RUN * _runs(op) for op in ops
    )


def time_on_host(node: Node) -> float | None:
    """Of the ops with several forms, only this has a host kernel that may be quicker."""
    if node.target is not aten.cumsum.default:
        return None
    return _HOST_PER_OP + _HOST_PER_ELEMENT * example_numel(shape_of(arg(node)))


def _sizes(value: Value) -> list[int]:
    return list(map(example_size, value.shape))


def _runs(op: Op) -> int:
    """XNNPACK calls a kernel for each run of neighbouring elements."""
    shape = _sizes(op.output)
    if op.target is aten.cat.default:
        return math.prod(shape[: op.dim]) * len(op.tensors)
    # It joins no axis with a last one of size one, and then moves single elements.
    if op.target is aten.slice.Tensor:
        return math.prod(shape[: op.dim] if shape[-1] > 1 else shape)
    if op.target is aten.constant_pad_nd.default:
        return math.prod(shape[:-1])
    if op.target is aten.permute.default:
        keeps_rows = op.dims[-1] == len(shape) - 1
        return math.prod(shape[:-1]) if keeps_rows else math.prod(shape) // _TILE
    if op.target in (aten.add.Tensor, aten.mul.Tensor):
        shapes = [shape, _sizes(op.input), _sizes(op.other)]
        return math.prod(joined_for_broadcast(shapes, len(shape))[0][:-1])
    return 0
