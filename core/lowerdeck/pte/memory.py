"""Gives each tensor its place in the arena, in time that grows in step with the graph."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lowerdeck.errors import LoweringError

_Run = tuple[int, int]  # 2**level steps, as (level, first step >> level)


@dataclass(eq=False)
class Block:
    """The memory of a tensor and its views, and the first and last instruction that use it."""

    size: int
    first: float = math.inf
    last: float = -math.inf
    arena: int = 0  # counted from 1; 0 until it has a place
    offset: int = 0


def place(blocks: Sequence[Block], end: int, banks: Sequence[int] = ()) -> list[int]:
    """Places the blocks that have no place yet, and returns the bytes used of each bank.

    The largest goes first, to the lowest free offset of the first bank that has room. `banks` are
    sizes in bytes, and by default there is one of any size. `end` follows the last instruction.
    """
    limits: Sequence[float] = banks or [math.inf]
    # Step 0 is before the first instruction, when inputs are set.
    lifetimes = {
        block: range(int(max(block.first, -1)) + 1, int(min(block.last, end)) + 2)
        if block.first <= block.last
        else range(1)
        for block in blocks
        if not block.arena
    }
    used, longest = [0] * len(limits), max(map(len, lifetimes.values()), default=0)
    taken = [_Occupancy(longest) for _ in limits]
    for block in sorted(lifetimes, key=lambda block: -block.size):
        size, steps = block.size, lifetimes[block]
        for bank, limit in enumerate(limits):
            offset = taken[bank].first_gap(steps, size)
            if offset + size <= limit:
                break
        else:
            raise LoweringError(
                f"a tensor of {size:,} bytes has no room in the memory banks, which hold "
                f"{', '.join(f'{n:,}' for n in banks)} bytes",
                "emit",
            )
        block.arena, block.offset = bank + 1, offset
        used[bank] = max(used[bank], offset + size)
        taken[bank].add(steps, offset, offset + size)
    return used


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
        self._alive_throughout: dict[_Run, _Spans] = defaultdict(_Spans)
        self._born_within: dict[_Run, _Spans] = defaultdict(_Spans)

    def add(self, steps: range, start: int, end: int) -> None:
        for run in _runs_of(steps):
            self._alive_throughout[run].add(start, end)
        for run in self._runs_around(steps.start):
            self._born_within[run].add(start, end)

    def first_gap(self, steps: range, size: int) -> int:
        found = [self._alive_throughout.get(run) for run in self._runs_around(steps.start)]
        found += [self._born_within.get(run) for run in _runs_of(steps)]
        others, offset, before = list(filter(None, found)), 0, None
        while offset != before:
            before = offset
            for spans in others:
                offset = spans.first_gap(offset, size)
        return offset

    def _runs_around(self, step: int) -> list[_Run]:
        return [(level, step >> level) for level in self._levels]


def _runs_of(steps: range) -> Iterator[_Run]:
    """The fewest runs that make up these steps."""
    level, start, stop = 0, steps.start, steps.stop
    while start < stop:
        if start % 2:
            yield level, start
        if stop % 2:
            yield level, stop - 1
        level, start, stop = level + 1, (start + 1) // 2, stop // 2
