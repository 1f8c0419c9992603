"""QNN's rules for ops that work along axes: reductions, softmax and cumulative sums."""

from collections.abc import Sequence
from typing import Any

from lowerdeck.errors import require
from lowerdeck.ir.axes import joined_for_reduction
from lowerdeck.ir.nodes import aten
from lowerdeck.rules import Op, Rules
from lowerdeck_qnn.builder import MAX_RANK, Builder, computed, widened
from lowerdeck_qnn.graph import Tensor
from lowerdeck_qnn.rules.layers import require_float

REDUCTION_RULES = rules = Rules()

_REDUCTIONS = {
    aten.mean.dim: "ReduceMean",
    aten.sum.dim_IntList: "ReduceSum",
    aten.amax.default: "ReduceMax",
    aten.amin.default: "ReduceMin",
}
# The HTP's softmax is wrong in 8 bits, and in 16 it loses its way on grids finer than these.
_FINEST_SCORES, _FINEST_LOGARITHMS = 2.0**-12, 2.0**-15


@rules.add(aten.mean.dim, aten.sum.dim_IntList)
@rules.add(aten.amax.default, aten.amin.default, shares_scale=True)
def reduce(op: Op, out: Builder) -> None:
    require_float(op)
    op.ignore("keepdim")
    kind, is_pooling = _REDUCTIONS[op.target], op.input.rank == 4 and op.dim == [1, 2]
    source, axes = _below_top_rank(out, out.fenced(out.read(op.input), "Pad"), op.dim)
    if not is_pooling:
        # The HTP can miscompile a reduction whose axes include a batch of one.
        axes = [axis for axis in axes if source.shape[axis] > 1] or axes
    shape = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
    result = computed(op.output).shaped(shape)
    adds_up = kind == "ReduceSum" or (kind == "ReduceMean" and not is_pooling)
    if adds_up:
        out.finish_op(op, _in_16_bits(out, kind, source, result, axes=axes, keep_dims=True))
    else:
        out.finish_op(op, out.add(kind, [source], result, axes=axes, keep_dims=True))


@rules.add(aten.argmax.default, aten.argmin.default)
def arg_extreme(op: Op, out: Builder) -> None:
    require_float(op)
    op.ignore("keepdim")
    kind = "Argmax" if op.target is aten.argmax.default else "Argmin"
    out.emit(op, kind, [out.read(op.input)], axis=op.dim, keep_dims=True)


@rules.add(aten.softmax.int, aten.log_softmax.int)
def softmax(op: Op, out: Builder) -> None:
    require(op.dim == op.input.rank - 1, "the HTP takes softmax over the last dimension only")
    source, (axis,) = _below_top_rank(out, out.read(op.input), [op.dim])
    result = computed(op.output).shaped(source.shape)
    source = out.quantize(source, widened(source, _FINEST_SCORES))
    if op.target is aten.softmax.int:
        shares = out.add("Softmax", [source], widened(result), axis=axis)
    else:
        shares = out.add("LogSoftmax", [source], widened(result, _FINEST_LOGARITHMS), axis=axis)
    out.finish_op(op, out.quantize(shares, result))


@rules.add(aten.cumsum.default)
def cumulative_sum(op: Op, out: Builder) -> None:
    require_float(op)
    require(not op.output.encoding, "once its total saturates, the HTP gets all later sums wrong")
    source, (axis,) = _below_top_rank(out, out.read(op.input), [op.dim % max(op.input.rank, 1)])
    result = computed(op.output).shaped(source.shape)
    forwards = {"exclusive": False, "reverse": False}
    out.finish_op(op, out.add("CumulativeSum", [source], result, axis=axis, **forwards))


def _below_top_rank(out: Builder, source: Tensor, axes: Sequence[int]) -> tuple[Tensor, list[int]]:
    """Merges neighbouring axes of one role, since the HTP gets these ops wrong at its top rank."""
    if len(source.shape) < MAX_RANK:
        return source, list(axes)
    shape, axes = joined_for_reduction(source.shape, axes)
    return out.reshape(source, shape), axes


def _in_16_bits(
    out: Builder, kind: str, source: Tensor, result: Tensor, **parameters: Any
) -> Tensor:
    """In 8 bits, the HTP's sums round their partial results."""
    source = out.quantize(source, widened(source))
    return out.quantize(out.add(kind, [source], widened(result), **parameters), result)
