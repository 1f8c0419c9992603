"""Finds the channels whose scale can move from the layers that make them to those that read them.

Each channel that a layer or a gain makes gets a number. The numbers flow through the ops that a
positive factor passes through. A sum joins those that meet in it, and any other op fixes them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from networkx.utils import UnionFind
from torch import Tensor
from torch.fx import Node

from lowerdeck.accuracy.recovery.gains import ROW_NORMS, gain_of
from lowerdeck.accuracy.recovery.layers import Shared, channel_axis, owns_weights
from lowerdeck.accuracy.runs import Call, run_call
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.nodes import arg, aten, is_float, is_size, rank_of
from lowerdeck.ir.opsets import (
    ADAPTIVE_AVERAGES,
    AVERAGE_POOLS,
    LAYERS,
    MAX_POOLS,
    MOVEMENT,
    REDUCTIONS,
)

FIXED = 0
_SUMS = (aten.add.Tensor, aten.sub.Tensor, aten.maximum.default, aten.minimum.default)
_ELEMENTWISE = (aten.neg.default, aten.abs.default, aten.leaky_relu.default, aten.prelu.default)
_SPATIAL = (
    *ADAPTIVE_AVERAGES.values(),
    *AVERAGE_POOLS.values(),
    *MAX_POOLS.values(),
    aten.upsample_nearest2d.vec,
    aten.upsample_bilinear2d.vec,
)


@dataclass(frozen=True)
class Scaled:
    """An operand that is a constant. It grows with one set of channels and shrinks with another."""

    user: Node
    position: int
    grows: Tensor
    shrinks: Tensor


class Channels(Evaluator):
    """`numbers` has them for each value, in a tensor that broadcasts to it."""

    def __init__(self, editor: Editor, shared: Shared, call: Call) -> None:
        super().__init__(editor.program)
        self._editor, self._shared, self._joined, self._count = editor, shared, UnionFind(), 1
        self.numbers: dict[Node, Tensor] = {}
        self.scaled: list[Scaled] = []
        with torch.no_grad():
            run_call(self, editor, call)
        fixed, roots = self._joined[FIXED], map(self._joined.__getitem__, range(self._count))
        # For each number, the one that stands for all that it is joined with.
        self.group = torch.tensor([FIXED if root == fixed else root for root in roots])

    def run_node(self, node: Node) -> Any:
        value, sources = super().run_node(node), node.all_input_nodes
        self._passed = set[Node]()
        numbers = self._follow(node) if is_float(node) and value.numel() else None
        for source in () if is_size(node) else sources:
            if source in self.numbers and source not in self._passed:
                self._join(self.numbers[source], torch.tensor(FIXED))
        if numbers is not None:
            self.numbers[node] = numbers.reshape(
                [1] * (value.ndim - numbers.ndim) + [*numbers.shape]
            )
        return value

    def _follow(self, node: Node) -> Tensor | None:
        op, held = node.target, self._editor.constants
        if op in LAYERS and owns_weights(self._editor, node, self._shared):
            return self._layer(node)
        if op in ROW_NORMS and arg(node, 2) in held:
            made = self._fresh(held[arg(node, 2)].shape)
            for position, vector in enumerate(gain_of(node), 2):
                if vector in held:
                    self._scale(node, position, made)
                elif vector is not None:
                    self._join(made, torch.tensor(FIXED))
            return made
        if op is aten.mul.Tensor:
            return self._product(node)
        if not any(source in self.numbers for source in node.all_input_nodes):
            return None
        if op in _SUMS:
            return self._sum(node)
        if op in MOVEMENT or op is aten.cat.default:
            return self._moved(node)
        if op is aten.matmul.default and rank_of(node) > 1 and arg(node) is not arg(node, 1):
            return self._take(arg(node, 1), even=[-2]) if rank_of(arg(node, 1)) > 1 else None
        return self._unary(node) if arg(node) not in node.args[1:] else None

    def _unary(self, node: Node) -> Tensor | None:
        op, source = node.target, arg(node)
        is_relu = op is aten.clamp.default and all(bound in (0, None) for bound in node.args[1:])
        if is_relu or op in _ELEMENTWISE or (op is aten.div.Tensor and not node.kwargs):
            return self._take(source)
        if op in _SPATIAL:
            return self._take(source, even=range(2, rank_of(source)))
        if op is aten.constant_pad_nd.default and arg(node, 2) == 0:
            padded = [-1 - at // 2 for at, amount in enumerate(arg(node, 1)) if amount != 0]
            return self._take(source, even=padded)
        if op in REDUCTIONS and (numbers := self._take(source, even=arg(node, 1))) is not None:
            return numbers if arg(node, 2) else numbers.squeeze(arg(node, 1))
        return None

    def _take(self, source: Node, even: Any = ()) -> Tensor | None:
        """The numbers of an operand that passes them on, if they do not vary along those axes."""
        numbers = self.numbers.get(source)
        if numbers is None or any(numbers.shape[axis] > 1 for axis in even):
            return None
        self._passed.add(source)
        return numbers

    def _layer(self, node: Node) -> Tensor:
        weight, axis = self._editor.constants[arg(node, 1)], channel_axis(node)
        made, window = self._fresh([len(weight)]), [1] * (weight.ndim - 2)
        read = self._take(arg(node), even=[a for a in range(rank_of(node)) if a != axis])
        groups = arg(node, 8) if window else 1
        read = torch.tensor(FIXED) if read is None else read
        read = read.flatten().expand(groups * weight.shape[1]).reshape(groups, -1, *window)
        read = read.repeat_interleave(len(weight) // groups, 0) if groups > 1 else read
        self.scaled.append(Scaled(node, 1, made.reshape(-1, 1, *window), read))
        if arg(node, 2) is not None:
            self._scale(node, 2, made)
        return made.reshape(-1, *window)

    def _product(self, node: Node) -> Tensor | None:
        first, second = node.args
        for position, (gain, source) in enumerate(((first, second), (second, first))):
            vector = self._editor.constants.get(gain)  # type: ignore[arg-type]
            if vector is not None and 1 < vector.numel() == max(vector.shape):
                made, read = self._fresh(vector.shape), self.numbers.get(source)  # type: ignore[arg-type]
                if read is not None and _covers(vector, read):
                    self._passed.add(source)  # type: ignore[arg-type]
                    self.scaled.append(Scaled(node, position, made, read))
                else:
                    self._scale(node, position, made)
                return made
        carrier = first if first in self.numbers else second
        return None if first is second else self._take(carrier)  # type: ignore[arg-type]

    def _sum(self, node: Node) -> Tensor | None:
        operands = list(enumerate(node.args))
        numbered = [self.numbers[x] for x in node.all_input_nodes if x in self.numbers]
        numbers = torch.broadcast_tensors(*numbered)[0]
        for position, other in operands:
            data = self._editor.constants.get(other)  # type: ignore[arg-type]
            if data is not None and _covers(data, numbers):
                self._scale(node, position, numbers)
            else:
                self._join(numbers, self.numbers.get(other, torch.tensor(FIXED)))  # type: ignore[arg-type]
        self._passed.update(node.all_input_nodes)
        return numbers

    def _moved(self, node: Node) -> Tensor:
        def spread(source: Node) -> Tensor:
            self._passed.add(source)
            return self.numbers.get(source, torch.tensor(FIXED)).expand(self.env[source].shape)

        args, _ = self.fetch_args_kwargs_from_env(node)
        is_cat = node.target is aten.cat.default
        given = list(map(spread, arg(node))) if is_cat else spread(arg(node))
        numbers = node.target(given, *args[1:])  # type: ignore[operator]
        for axis in range(numbers.ndim):
            first = numbers.narrow(axis, 0, 1)
            numbers = first if not numbers.stride(axis) or (numbers == first).all() else numbers
        return numbers.clone()

    def _fresh(self, shape: Any) -> Tensor:
        start, self._count = self._count, self._count + torch.Size(shape).numel()
        return torch.arange(start, self._count).reshape(shape)

    def _scale(self, node: Node, position: int, numbers: Tensor) -> None:
        self.scaled.append(Scaled(node, position, numbers, torch.tensor(FIXED)))

    def _join(self, first: Tensor, second: Tensor) -> None:
        pairs = (each.flatten().tolist() for each in torch.broadcast_tensors(first, second))
        for pair in set(zip(*pairs, strict=True)):
            self._joined.union(*pair)


def _covers(data: Tensor, numbers: Tensor) -> bool:
    """Whether a constant has an entry for each of the channels, and so need not grow."""
    return torch.broadcast_shapes(data.shape, numbers.shape).numel() == data.numel()
