"""Gives each tensor its place in the arena, in time that grows in step with the graph."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from lowerdeck.errors import LoweringError
from lowerdeck.pte.state_arena import StateArena

_Block = tuple[int, int]  # 2**level steps, as (level, first step >> level)


@dataclass(frozen=True)
class ArenaPlanner:
    """An algorithm for ExecuTorch's `MemoryPlanningPass`.

    The largest tensor goes first, to the lowest free offset of the first bank that has room.
    """

    banks: Sequence[int] = ()  # their sizes in bytes; by default there is one of any size
    state: StateArena = field(default_factory=StateArena)  # it comes after the banks

    def __call__(
        self, alignment: int, specs: Sequence[Any], module: Any, signature: Any, padding: int
    ) -> list[int]:
        limits: Sequence[float] = self.banks or [math.inf]
        # The bodies of control-flow ops are planned first, and keep the start of each bank.
        reserved = [*getattr(module, "input_mem_buffer_sizes", [])[1:], *[0] * len(limits)]
        used = reserved[: len(limits)]
        for spec in specs:
            spec.realign(alignment)
        kept = set()
        for node in module.graph.find_nodes(op="placeholder") if signature else ():
            offset = self.state.offsets.get(signature.inputs_to_buffers.get(node.target))
            if offset is not None:
                node.meta["spec"].mem_id, node.meta["spec"].mem_offset = len(limits) + 1, offset
                kept.add(id(node.meta["spec"]))
        owners = [spec for spec in specs if spec.storage_base is None and id(spec) not in kept]
        longest = max((spec.lifetime[1] - spec.lifetime[0] + 1 for spec in owners), default=0)
        taken = [_Occupancy(longest) for _ in limits]
        for spec in sorted(owners, key=lambda spec: -spec.allocated_memory):
            size, steps = spec.allocated_memory, range(spec.lifetime[0], spec.lifetime[1] + 1)
            for bank, limit in enumerate(limits):
                offset = taken[bank].first_gap(steps, reserved[bank], size)
                if offset + size + padding <= limit:
                    break
            else:
                raise LoweringError(
                    f"a tensor of {size:,} bytes has no room in the memory banks, which hold "
                    f"{', '.join(f'{n:,}' for n in self.banks)} bytes",
                    "emit",
                )
            spec.mem_id, spec.mem_offset = bank + 1, offset
            used[bank] = max(used[bank], offset + size)
            taken[bank].add(steps, offset, offset + size)
        for spec in (spec for spec in specs if spec.storage_base is not None):
            spec.mem_id, spec.mem_offset = _place_within_base(spec)
        return [0, *(size + padding for size in [*used, *filter(None, [self.state.size])])]


class _Spans:
    """Byte ranges, as a sorted list of starts and ends. Ranges that touch become one."""

    def __init__(self) -> None:
        self._edges: list[int] = []

    def add(self, start: int, end: int) -> None:
        low, high = bisect.bisect_left(self._edges, start), bisect.bisect_right(self._edges, end)
        self._edges[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)

    def first_gap(self, offset: int, size: int) -> int:
        at = bisect.bisect_right(self._edges, offset) // 2 * 2
        while at < len(self._edges) and self._edges[at] < offset + size:
            offset, at = self._edges[at + 1], at + 2
        return offset


class _Occupancy:
    """Which bytes of a bank are taken at which steps, in a segment tree over the steps.

    Two lifetimes overlap if one holds the other's first step. So a question reads a few merged
    lists of ranges, however many tensors are alive and for however long.
    """

    def __init__(self, longest_lifetime: int) -> None:
        self._levels = range(longest_lifetime.bit_length())
        self._alive_throughout: dict[_Block, _Spans] = defaultdict(_Spans)
        self._born_within: dict[_Block, _Spans] = defaultdict(_Spans)

    def add(self, steps: range, start: int, end: int) -> None:
        for block in _blocks_of(steps):
            self._alive_throughout[block].add(start, end)
        for block in self._blocks_around(steps.start):
            self._born_within[block].add(start, end)

    def first_gap(self, steps: range, offset: int, size: int) -> int:
        found = [self._alive_throughout.get(block) for block in self._blocks_around(steps.start)]
        found += [self._born_within.get(block) for block in _blocks_of(steps)]
        others, before = list(filter(None, found)), None
        while offset != before:
            before = offset
            for spans in others:
                offset = spans.first_gap(offset, size)
        return offset

    def _blocks_around(self, step: int) -> list[_Block]:
        return [(level, step >> level) for level in self._levels]


def _blocks_of(steps: range) -> Iterator[_Block]:
    """The fewest blocks that make up these steps."""
    level, start, stop = 0, steps.start, steps.stop
    while start < stop:
        if start % 2:
            yield level, start
        if stop % 2:
            yield level, stop - 1
        level, start, stop = level + 1, (start + 1) // 2, stop // 2


def _place_within_base(spec: Any) -> tuple[int, int]:
    offset = 0
    while spec.storage_base is not None:
        offset, spec = offset + spec.storage_base_offset, spec.storage_base
    return spec.mem_id, spec.mem_offset + offset
