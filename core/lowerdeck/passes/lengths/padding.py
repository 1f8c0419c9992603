"""Lets a target run the layers behind a length that depends on the data, by padding that length.

The host pads with zeros, the layers and the cheap ops after them work on the padded tensor, and
the host cuts the result back. A target with fixed shapes gets the length's upper bound. Any other
gets one row more, so that no tensor of its own is ever empty, and is not called for no rows.
"""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.errors import Refusal, require
from lowerdeck.forms import FORMS
from lowerdeck.forms.lengths import cut_to, padded_to
from lowerdeck.forms.movement import reshape
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.lengths import axes_from_data, bounds_of, lengths_around
from lowerdeck.ir.loops import only_if
from lowerdeck.ir.nodes import (
    arg,
    aten,
    dtype_of,
    is_float,
    is_tensor,
    map_nested,
    op_name,
    shape_of,
    tensor_inputs,
)
from lowerdeck.ir.opsets import (
    ADAPTIVE_AVERAGES,
    AVERAGE_POOLS,
    HEAVY,
    MAX_POOLS,
    REDUCTIONS,
)
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.shapes import same_size, settled
from lowerdeck.ir.tracer import Traced, Tracer, emit
from lowerdeck.ir.treatments import treatment_of

_BY_SAMPLE = (
    *(*ADAPTIVE_AVERAGES.values(), *AVERAGE_POOLS.values(), *MAX_POOLS.values()),
    *(aten.group_norm.default, aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec),
)
_ALONG_ONE_AXIS = (aten.softmax.int, aten.log_softmax.int, aten.slice.Tensor, aten.cat.default)
_BY_VALUE = (
    *(aten.permute.default, aten.hardswish.default, aten.hardsigmoid.default, aten.silu.default),
    *(aten.gelu.default, aten.leaky_relu.default, aten._prelu_kernel.default),
)


def pad_lengths(editor: Editor, to_bound: bool) -> None:
    if not editor.dynamic:
        return
    padder = _Padder(editor, to_bound)
    for node in list(editor.graph.nodes):
        if node.op == "call_function" and padder.wants(node) and _keeps_rows_apart(node):
            padder.pad(node)
    editor.remove_dead_code()
    if not to_bound:
        padder.skip_when_empty()
        editor.remove_dead_code()


class _Padder:
    def __init__(self, editor: Editor, to_bound: bool) -> None:
        self._tracer, self._to_bound = Tracer(editor, FORMS), to_bound
        # For a value, one that starts with it along its length. What follows may be anything.
        self._longer: dict[Node, Node] = {}

    def wants(self, node: Node) -> bool:
        lengths = lengths_around(node)
        if not (lengths and is_float(node)) or treatment_of(node).keep_on_host:
            return False
        if any(source in self._longer for source in node.all_input_nodes):
            return True
        return node.target in HEAVY and (
            self._to_bound or not all(bounds_of(n)[0] for n in lengths)
        )

    def pad(self, node: Node) -> None:
        def padded(*args: Any, **kwargs: Any) -> Tensor:
            longer = list(map_nested(self._padded, args))
            if node.target is aten.reshape.default:
                result = _reshaped(longer[0], node)
            else:
                sizes = [
                    self._padded(self._tracer.wrap(source)).shape[axis]
                    for source in tensor_inputs(node)
                    for axis in axes_from_data(source)
                ]
                require(all(same_size(sizes[0], size) for size in sizes), "its paddings differ")
                if _reads_past_the_end(node) and arg(node) in self._longer:
                    longer[0] = _zeroed(longer[0], arg(node))
                result = emit(node.target, *longer, **kwargs)  # type: ignore[arg-type]
            (axis,) = axes_from_data(node)
            require(not same_size(result.shape[axis], shape_of(node)[axis]), "it needs no padding")
            return cut_to(result, axis, shape_of(node)[axis])

        try:
            cut, pieces = self._tracer.expand(node, padded)
        except Refusal:
            return
        origin, work = origin_of(node), arg(cut)
        self._tracer.editor.replace(node, cut)
        self._longer[cut] = work
        # The report would otherwise say that a part of the layer itself runs on the host.
        for piece in (piece for piece in pieces if piece is not work):
            piece.meta["origin"] = dataclasses.replace(origin, op=op_name(piece.target))

    def skip_when_empty(self) -> None:
        """Puts the padded work behind each result in a branch, as for an expert with no tokens."""
        for cut in (each for each in self._longer if not each._erased):
            members = [cut]
            for node in reversed([n for n in cut.graph.nodes if n < cut and _is_by_row(n)]):
                members += [node] * (bool(node.users) and all(u in members for u in node.users))
            if any(node.target in HEAVY for node in members):
                self._in_branch(members[::-1])

    def _in_branch(self, members: list[Node]) -> None:
        tracer, graph, cut = self._tracer, members[0].graph, members[-1]
        sources = dict.fromkeys(source for node in members for source in tensor_inputs(node))
        outer = [s for s in sources if s not in members and s not in tracer.editor.constants]
        shape, (axis,) = shape_of(cut), axes_from_data(cut)

        def work(*inside: Any) -> list[Tensor]:
            copies = {source: x.node for source, x in zip(outer, inside, strict=True)}
            for node in members:
                copies[node] = graph.node_copy(node, lambda source: copies.get(source, source))
            return [Traced(copies[cut])]

        def nothing(*_: Any) -> list[Tensor]:
            return [torch.zeros(shape, dtype=dtype_of(cut))]

        with graph.inserting_before(cut), tracer.recording(cut):
            (result,) = only_if(shape[axis] > 0, work, nothing, list(map(tracer.wrap, outer)))
        cut.replace_all_uses_with(tracer.unwrap(result))

    def _padded(self, x: Any) -> Any:
        if not (isinstance(x, Traced) and axes_from_data(x.node)):
            return x
        if x.node in self._longer:
            return Traced(self._longer[x.node])
        (axis,) = axes_from_data(x.node)
        size = x.shape[axis]
        return padded_to(x, axis, bounds_of(size)[1] if self._to_bound else size + 1)


def _is_by_row(node: Node) -> bool:
    """Whether it has a length from the data, which it gets from an operand."""
    return (
        is_tensor(node)
        and bool(axes_from_data(node))
        and any(map(axes_from_data, tensor_inputs(node)))
    )


def _keeps_rows_apart(node: Node) -> bool:
    """Whether the op's result on padded operands starts with its result on the operands."""
    op, sources = node.target, tensor_inputs(node)
    if len(axes_from_data(node)) != 1 or any(len(axes_from_data(source)) > 1 for source in sources):
        return False
    if not sources or (op is not aten.reshape.default and sources != node.all_input_nodes):
        return False
    (axis,), read = axes_from_data(node), [axes_from_data(source) for source in sources]
    rank, only_first = len(shape_of(node)), bool(read[0]) and not any(read[1:])
    if op is aten.reshape.default:
        return only_first and same_size(
            math.prod(shape_of(node)[:axis]), math.prod(shape_of(sources[0])[: read[0][0]])
        )
    if op is aten.matmul.default:
        return rank - 1 not in axes_from_data(arg(node)) and rank - 2 not in axes_from_data(
            arg(node, 1)
        )
    if op is aten.linear.default:
        return only_first and axis < rank - 1
    if op in (aten.convolution.default, aten.batch_norm.default):
        return only_first and axis != 1
    if op in (aten.layer_norm.default, aten.rms_norm.default):
        return only_first and axis < rank - len(arg(node, 1))
    if op in REDUCTIONS:
        return axis not in arg(node, 1)
    if op in _ALONG_ONE_AXIS:
        return axis != arg(node, 1)
    if op in _BY_SAMPLE:
        return only_first and axis == 0
    return op in _BY_VALUE or torch.Tag.pointwise in getattr(op, "tags", ())


def _reshaped(x: Tensor, node: Node) -> Tensor:
    (axis,), shape = axes_from_data(node), list(shape_of(node))
    (old_axis,) = axes_from_data(arg(node))
    values, row = math.prod(x.shape[old_axis:]), math.prod(shape[axis + 1 :])
    require(not same_size(row, 0) and same_size(values % row, 0), "its padding is no whole rows")
    shape[axis] = settled(values // row)
    return reshape(x, shape)


def _reads_past_the_end(node: Node) -> bool:
    """A convolution along the length takes what follows it for its own padding."""
    if node.target is not aten.convolution.default or axes_from_data(node) == [0]:
        return False
    return arg(node, 6) or any(arg(node, 4))


def _zeroed(x: Tensor, source: Node) -> Tensor:
    (axis,) = axes_from_data(source)
    inside = torch.arange(x.shape[axis]) < shape_of(source)[axis]
    return x * inside.to(x.dtype).reshape([x.shape[axis], *[1] * (x.ndim - axis - 1)])
