"""Finds out whether a cache's positions count up, and whether a mask is causal or a window.

Models spell both in many ways. So the ops that make them are run, for each position of the cache.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import aten, dtype_of, is_float, is_random, is_tensor, shape_of
from lowerdeck.ir.shapes import is_static, settled
from lowerdeck.ir.signature import size_range

_MOST_RUNS = 4096
_MOST_OPS = 200
_PICKING = (aten.slice.Tensor, aten.select.int)
# Added to a score, this leaves it no weight in fp32.
_SHUT_OUT = -1e4


class _Unknown(Exception):
    """The value depends on more than the position and the number of rows."""


class Positions:
    """The positions that one call writes to, in a cache with room for `capacity`."""

    def __init__(self, editor: Editor, node: Node, capacity: int) -> None:
        self._editor, self.node, self._capacity = editor, node, capacity
        self._count = settled(shape_of(node)[0])
        self._first: Node | None = None  # the one integer that they are made from
        self._windows: dict[Node, int | None] = {}

    @functools.cached_property
    def count_up(self) -> bool:
        if isinstance(self._count, int) and self._count == 1:
            return True
        return self._are_own

    @functools.cached_property
    def _are_own(self) -> bool:
        """Whether each token's place is its position. In a ring that holds only at first."""
        if not self._holds(self.node, lambda value, wanted: value.equal(wanted)):
            return False
        try:
            past_end = self._run(self._steps(self.node), self._capacity, self.counts[0])
        except (IndexError, RuntimeError):
            return True
        return bool(past_end.min() >= self._capacity)

    @property
    def counts(self) -> tuple[int, int]:
        """The fewest and the most positions in one call."""
        ends = (self._count,) * 2 if isinstance(self._count, int) else size_range(self._count)
        least, most = (min(max(int(count), 1), self._capacity) for count in ends)
        return least, most

    def window(self, mask: Node) -> int | None:
        """How many positions each row sees, if they are the last ones up to its own.

        For a causal mask, that is the capacity.
        """
        if mask not in self._windows:
            self._windows[mask] = self._window(mask) if self._are_own else None
        return self._windows[mask]

    def _window(self, mask: Node) -> int | None:
        width = 0

        def matches(value: Tensor, positions: Tensor) -> bool:
            nonlocal width
            age = positions[:, None] - torch.arange(self._capacity)
            if value.numel() != age.numel() or value.shape[-1] != self._capacity:
                return False
            value = value.reshape(age.shape)
            is_bool = value.dtype == torch.bool
            is_open, is_shut = (value, ~value) if is_bool else (value == 0, value <= _SHUT_OUT)
            # The first case ends at the cache's last position, whose row shows a whole window.
            width = width or int(is_open[-1].sum())
            return width > 0 and bool(is_open.where((age >= 0) & (age < width), is_shut).all())

        return width if self._holds(mask, matches) else None

    def _holds(self, node: Node, test: Any) -> bool:
        try:
            steps = self._steps(node)
            return all(
                test(self._run(steps, first, count), torch.arange(first, first + count))
                for first, count in self._cases()
            )
        except (_Unknown, IndexError, RuntimeError):  # The model does not take every position.
            return False

    def _cases(self) -> Iterator[tuple[int, int]]:
        """The longest calls that fill the cache, and the shortest at either end."""
        least, most = self.counts
        step = max(most, self._capacity // _MOST_RUNS)
        yield from ((self._capacity - most, most), (self._capacity - least, least), (0, least))
        yield from ((first, most) for first in range(0, self._capacity - most, step))

    def _steps(self, last: Node) -> list[Node]:
        """What makes a value, in order, back to constants, sizes and the first position."""
        found, stack = set[Node](), [last]
        while stack:
            node = stack.pop()
            if node in found:
                continue
            found.add(node)
            if node in self._editor.constants or node.target is aten.sym_size.int:
                continue
            if self._is_first_position(node) and self._first in (None, node):
                self._first = node
            elif node.op != "call_function" or is_random(node.target) or len(found) > _MOST_OPS:
                raise _Unknown
            else:
                stack += node.all_input_nodes
        return sorted(found)

    def _is_first_position(self, node: Node) -> bool:
        """One integer, that is an input or a buffer, or is picked from one."""
        if not _is_one_integer(node):
            return False
        sources = node.all_input_nodes
        is_picked = node.target in _PICKING and sources[0].op == "placeholder"
        return node.op == "placeholder" or (is_picked and not _is_one_integer(sources[0]))

    def _run(self, steps: list[Node], first: int, count: int) -> Any:
        values: dict[Node, Any] = {}
        for node in steps:
            if node is self._first:
                values[node] = torch.full(shape_of(node), first, dtype=dtype_of(node))
            elif node in self._editor.constants:
                values[node] = self._editor.constants[node]
            elif node.target is aten.sym_size.int:
                values[node] = self._size(node, count)
            else:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return values[steps[-1]]

    def _size(self, node: Node, count: int) -> int:
        size = settled(node.meta["val"])
        if isinstance(size, int):
            return size
        if isinstance(self._count, int) or size.node.expr != self._count.node.expr:
            raise _Unknown
        return count


def _is_one_integer(node: Node) -> bool:
    is_integer = is_tensor(node) and not is_float(node) and dtype_of(node) != torch.bool
    return is_integer and is_static(shape_of(node)) and node.meta["val"].numel() == 1
