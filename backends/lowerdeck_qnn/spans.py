"""Proves which integers are small, since the HTP has no int64 and its int32 does not wrap.

An index lies within the axis that it indexes, or PyTorch would refuse the call. So a model that
writes a cache at some positions says how large they are, and the same goes for a mask made of them.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.marks import mark
from lowerdeck.ir.nodes import arg, aten, dtype_of, is_tensor, shape_of, tensor_inputs
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.ir.shapes import is_static

# Marks an input whose integers are small, or an op that reads and gives only such integers.
SMALL_INTEGERS = "qnn_small_integers"
# Up to here they are exact even in a kernel that goes through float32.
_LARGEST = 2**24

_KEEP_ALL_VALUES = (*(MOVEMENT - {aten.slice.Tensor}), aten.cat.default, aten._to_copy.default)
# Each value of the result is one of the integer operands' values.
_CHOOSE = (*MOVEMENT, aten.cat.default, aten.where.self, aten.maximum.default, aten.minimum.default)
_LOOK_UP = (aten.index_select.default, aten.gather.default, aten.embedding.default)
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor)
_COMPARE = tuple(getattr(aten, name).Tensor for name in ("eq", "ne", "lt", "le", "gt", "ge"))
# These take an axis, and then positions along it.
_INDEX_ONE_AXIS = (
    *(aten.index_select.default, aten.gather.default, aten.scatter.src, aten.scatter.value),
    *(aten.index_copy.default, aten.index_add.default),
)
_INDEX_AXES = (aten.index.Tensor, aten.index_put.default)
_MARKED = {
    *(*_CHOOSE, *_LOOK_UP, *_ARITHMETIC, *_COMPARE, *_INDEX_ONE_AXIS, *_INDEX_AXES),
    aten._to_copy.default,
} - MOVEMENT  # Later passes move permutes to other values, so a rule looks through these instead.


class Span(NamedTuple):
    """The lowest and the highest value that a tensor can hold."""

    low: float = -math.inf
    high: float = math.inf

    @property
    def is_small(self) -> bool:
        return max(-self.low, self.high) <= _LARGEST

    def plus(self, other: "Span") -> "Span":
        return Span(self.low + other.low, self.high + other.high)

    def minus(self, other: "Span") -> "Span":
        return Span(self.low - other.high, self.high - other.low)


def mark_small_integers(editor: Editor) -> None:
    spans = integer_spans(editor)
    for node in editor.graph.nodes:
        if node.op == "placeholder" or node.target in _MARKED:
            touched = [spans[each] for each in (node, *node.all_input_nodes) if each in spans]
            if touched and all(span.is_small for span in touched):
                mark(node, SMALL_INTEGERS)


def integer_spans(editor: Editor) -> dict[Node, Span]:
    """For each int32 and int64 tensor: what follows from its operands, and from its uses."""
    spans = {node: Span() for node in editor.graph.nodes if _is_integer(node)}

    def narrow(node: Node, span: Span) -> None:
        if node in spans:
            spans[node] = Span(max(spans[node].low, span.low), min(spans[node].high, span.high))

    def forwards() -> None:
        for node in spans:
            span = _from_operands(editor, node, spans)
            narrow(node, span if span.is_small else Span())  # A larger one may have wrapped.

    forwards()
    for node in reversed(editor.graph.nodes):
        if is_tensor(node) and is_static(shape_of(node)) and all(shape_of(node)):
            for source, span in (*_indices(node), *_from_result(node, spans)):
                narrow(source, span)
    forwards()
    return spans


def _is_integer(node: Node) -> bool:
    return is_tensor(node) and dtype_of(node) in (torch.int32, torch.int64)


def _from_operands(editor: Editor, node: Node, spans: dict[Node, Span]) -> Span:
    if node in editor.constants:
        data = editor.constants[node]
        return Span(int(data.min()), int(data.max())) if data.numel() else Span(0, 0)
    if node.target in _CHOOSE:
        known = [spans[source] for source in tensor_inputs(node) if source in spans]
        return Span(min(each.low for each in known), max(each.high for each in known))
    if node.target in _LOOK_UP or node.target is aten._to_copy.default:
        return Span(0, 1) if dtype_of(arg(node)) == torch.bool else spans.get(arg(node), Span())
    if node.target not in _ARITHMETIC:
        return Span()
    first, second = (spans.get(source, Span()) for source in (arg(node), arg(node, 1)))
    if not (first.is_small and second.is_small):
        return Span()
    if node.target is aten.mul.Tensor:
        products = [a * b for a, b in itertools.product(first, second)]
        return Span(min(products), max(products))
    return first.plus(second) if node.target is aten.add.Tensor else first.minus(second)


def _indices(node: Node) -> Iterator[tuple[Node, Span]]:
    """The operands that the op uses as positions, each with the span that PyTorch allows it."""
    is_lookup = node.target is aten.embedding.default
    if not (is_lookup or node.target in (*_INDEX_ONE_AXIS, *_INDEX_AXES)):
        return
    sizes = shape_of(arg(node)) or (1,)
    if not is_static(sizes):
        return
    if is_lookup:
        yield arg(node, 1), Span(0, sizes[0] - 1)
    elif node.target in _INDEX_ONE_AXIS:
        yield arg(node, 2), Span(0, sizes[arg(node, 1)] - 1)
    elif all(index is None or _is_integer(index) for index in arg(node, 1)):
        for index, size in zip(arg(node, 1), sizes, strict=False):
            yield index, Span(-size, size - 1)


def _from_result(node: Node, spans: dict[Node, Span]) -> Iterator[tuple[Node, Span]]:
    """What a small result says of the operands."""
    result = spans.get(node, Span())
    if not result.is_small:
        return
    if node.target in _KEEP_ALL_VALUES:
        for source in tensor_inputs(node):
            if dtype_of(source).itemsize <= dtype_of(node).itemsize:
                yield source, result
    elif node.target in (aten.add.Tensor, aten.sub.Tensor):
        first, second = arg(node), arg(node, 1)
        adds = node.target is aten.add.Tensor
        if (known := spans.get(second, Span())).is_small:
            yield first, result.minus(known) if adds else result.plus(known)
        if (known := spans.get(first, Span())).is_small:
            yield second, result.minus(known) if adds else known.minus(result)
