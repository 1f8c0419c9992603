"""Proves the ranges of integer tensors, for targets whose integers are narrow or do not wrap.

An index lies within the axis that it indexes, or PyTorch would refuse the call. So a model that
writes a cache at some positions says how large they are, and the same goes for a mask made of them.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, clamp_bounds, dtype_of, is_tensor, shape_of, tensor_inputs
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.ir.shapes import is_static

ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor)
_EXTREMES = (aten.maximum.default, aten.minimum.default)
# Each value of the result is one of the integer operands' values.
CHOOSING = (*MOVEMENT, *_EXTREMES, aten.cat.default, aten.where.self)
_KEEP_ALL_VALUES = (*(MOVEMENT - {aten.slice.Tensor}), aten.cat.default, aten._to_copy.default)
# Each value of the result is one of the first operand's.
_PICKING = (
    *(aten.index_select.default, aten.gather.default, aten.embedding.default, aten.index.Tensor),
    *(aten._to_copy.default, aten.flip.default, aten.repeat.default),
    *(aten.amax.default, aten.amin.default),
)
# Their second result holds positions along an axis.
_ORDERING = (aten.topk.default, aten.sort.default)
# These take an axis, and then positions along it.
_INDEX_ONE_AXIS = (
    *(aten.index_select.default, aten.gather.default, aten.scatter.src, aten.scatter.value),
    *(aten.index_copy.default, aten.index_add.default),
)
INDEXING = (*_INDEX_ONE_AXIS, aten.embedding.default, aten.index.Tensor, aten.index_put.default)


class Span(NamedTuple):
    """The lowest and the highest value that a tensor can hold."""

    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def of_type(cls, dtype: torch.dtype) -> "Span":
        if dtype == torch.bool:
            return cls(0, 1)
        return cls(torch.iinfo(dtype).min, torch.iinfo(dtype).max)

    def within(self, other: "Span") -> bool:
        return other.low <= self.low and self.high <= other.high

    def plus(self, other: "Span") -> "Span":
        return Span(self.low + other.low, self.high + other.high)

    def minus(self, other: "Span") -> "Span":
        return Span(self.low - other.high, self.high - other.low)

    def times(self, other: "Span") -> "Span":
        products = [a * b for a, b in itertools.product(self, other)]
        return Span(min(products), max(products))


Spans = Mapping[Node, Span]


def integer_spans(editor: Editor) -> dict[Node, Span]:
    """For each int32 and int64 tensor: what follows from its operands, and from its uses."""
    spans = {node: Span.of_type(dtype_of(node)) for node in editor.graph.nodes if _is_wide(node)}

    def narrow(node: Node, span: Span) -> None:
        # One that leaves the type's range may have wrapped, and then says nothing.
        if node in spans and span.within(Span.of_type(dtype_of(node))):
            spans[node] = Span(max(spans[node].low, span.low), min(spans[node].high, span.high))

    def forwards() -> None:
        for node in spans:
            narrow(node, _from_operands(editor, node, spans))

    forwards()
    for node in reversed(editor.graph.nodes) if spans else ():
        if is_tensor(node) and is_static(shape_of(node)) and all(shape_of(node)):
            for source, span in (*_indices(node), *_from_result(node, spans)):
                narrow(source, span)
    forwards()
    return spans


def may_wrap(node: Node, spans: Spans) -> bool:
    """Whether the exact result of an integer sum, difference or product may not fit its type."""
    return not _exact_result(node, spans).within(Span.of_type(dtype_of(node)))


def _is_wide(node: Node) -> bool:
    return is_tensor(node) and dtype_of(node) in (torch.int32, torch.int64)


def _span_of(operand: object, spans: Spans) -> Span:
    if isinstance(operand, int):
        return Span(operand, operand)
    if not (isinstance(operand, Node) and is_tensor(operand)):
        return Span()
    dtype = dtype_of(operand)
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    return spans.get(operand) or (Span.of_type(dtype) if is_integer else Span())


def _exact_result(node: Node, spans: Spans) -> Span:
    first, second = (_span_of(arg(node, at), spans) for at in (0, 1))
    if Span() in (first, second) or node.kwargs.get("alpha", 1) != 1:
        return Span()
    if node.target is aten.mul.Tensor:
        return first.times(second)
    return first.plus(second) if node.target is aten.add.Tensor else first.minus(second)


def _from_operands(editor: Editor, node: Node, spans: Spans) -> Span:
    if node in editor.constants:
        data = editor.constants[node]
        return Span(int(data.min()), int(data.max())) if data.numel() else Span(0, 0)
    if node.target in ARITHMETIC:
        return _exact_result(node, spans)
    if node.target in _PICKING:
        return _span_of(arg(node), spans)
    if node.target in CHOOSING:
        choices = node.args[1:] if node.target is aten.where.self else tensor_inputs(node)
        lows, highs = zip(*(_span_of(source, spans) for source in choices), strict=True)
        return Span(min(lows), max(highs))
    if node.target is aten.clamp.default and not any(isinstance(x, Node) for x in node.args[1:]):
        low, high = clamp_bounds(arg(node, 1), arg(node, 2))
        return Span(*(min(max(end, low), high) for end in _span_of(arg(node), spans)))
    if node.target is aten.remainder.Tensor and (by := _span_of(arg(node, 1), spans)).low > 0:
        return Span(0, by.high - 1)
    if node.target in (aten.argmax.default, aten.argmin.default) and is_static(shape_of(arg(node))):
        return Span(0, math.prod(shape_of(arg(node))) - 1)
    if node.target is operator.getitem and arg(node).target in _ORDERING and arg(node, 1) == 1:
        sizes = shape_of(arg(arg(node)))
        return Span(0, max(sizes, default=1) - 1) if is_static(sizes) and all(sizes) else Span()
    return Span()


def _indices(node: Node) -> Iterator[tuple[Node, Span]]:
    """The operands that the op uses as positions, each with the span that PyTorch allows it."""
    if node.target not in INDEXING or not is_static(sizes := shape_of(arg(node)) or (1,)):
        return
    if node.target is aten.embedding.default:
        yield arg(node, 1), Span(0, sizes[0] - 1)
    elif node.target in _INDEX_ONE_AXIS:
        yield arg(node, 2), Span(0, sizes[arg(node, 1)] - 1)
    elif all(index is None or _is_wide(index) for index in arg(node, 1)):
        for index, size in zip(arg(node, 1), sizes, strict=False):
            yield index, Span(-size, size - 1)


def _from_result(node: Node, spans: Spans) -> Iterator[tuple[Node, Span]]:
    """What the span of a result says of the operands."""
    if node not in spans:
        return
    result = spans[node]
    if node.target in _KEEP_ALL_VALUES:
        for source in tensor_inputs(node):
            if dtype_of(source).itemsize <= dtype_of(node).itemsize:
                yield source, result
    elif node.target in (aten.add.Tensor, aten.sub.Tensor) and node.kwargs.get("alpha", 1) == 1:
        first, second = (_span_of(arg(node, at), spans) for at in (0, 1))
        adds = node.target is aten.add.Tensor
        yield arg(node), result.minus(second) if adds else result.plus(second)
        yield arg(node, 1), result.minus(first) if adds else first.minus(result)
