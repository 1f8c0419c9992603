"""Gives each tensor its place in the arena, in time that grows in step with the graph."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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


# Blocks that are placed as one, each with its offset from where they start.
Group = dict[Block, int]
_Places = dict[Block, tuple[int, int]]
# Groups are placed from the least of one of these keys. The first is the best for most graphs.
_ORDERS: Sequence[Callable[[int, range], float]] = (
    lambda size, steps: -size,
    lambda size, steps: -size * len(steps),
    lambda size, steps: -size * math.sqrt(len(steps)),
    lambda size, steps: steps.start,
    lambda size, steps: -steps.stop,
)


def place(
    blocks: Sequence[Block],
    end: int,
    banks: Sequence[int] = (),
    groups: Sequence[Group] = (),
    is_thorough: bool = False,
) -> list[int]:
    """Places the blocks that have no place yet, and returns the bytes used of each bank.

    Each goes to the lowest free offset of the first bank that has room. `banks` are sizes in
    bytes, and by default there is one of any size. `end` follows the last instruction. The
    `groups` are kept unless that takes more memory.
    """
    # Step 0 is before the first instruction, when inputs are set.
    lifetimes = {
        block: range(int(max(block.first, -1)) + 1, int(min(block.last, end)) + 2)
        if block.first <= block.last
        else range(1)
        for block in blocks
        if not block.arena
    }
    grouped = {block for group in groups for block in group}
    together = [*groups, *({block: 0} for block in lifetimes if block not in grouped)]
    ways = [together, *[[{block: 0} for block in lifetimes]] * bool(groups)]
    orders = _ORDERS if is_thorough else _ORDERS[:1]
    plans = (_first_fit(way, order, lifetimes, banks) for way in ways for order in orders)
    if not (found := min(filter(None, plans), key=lambda each: sum(each[0]), default=None)):
        raise LoweringError(
            f"tensors of up to {max(block.size for block in lifetimes):,} bytes have no room in "
            f"the memory banks, which hold {', '.join(f'{n:,}' for n in banks)} bytes",
            "emit",
        )
    for block, where in found[1].items():
        block.arena, block.offset = where
    return found[0]


def _first_fit(
    groups: Sequence[Group],
    order: Callable[[int, range], float],
    lifetimes: dict[Block, range],
    banks: Sequence[int],
) -> tuple[list[int], _Places] | None:
    def extent(group: Group) -> int:
        return max(at + block.size for block, at in group.items())

    def steps(group: Group) -> range:
        own = [lifetimes[block] for block in group]
        return range(min(each.start for each in own), max(each.stop for each in own))

    limits: Sequence[float] = banks or [math.inf]
    used, longest = [0] * len(limits), max(map(len, lifetimes.values()), default=0)
    taken, places = [_Occupancy(longest) for _ in limits], _Places()
    for group in sorted(groups, key=lambda each: order(extent(each), steps(each))):
        spans = [(lifetimes[block], at, block.size) for block, at in group.items()]
        for bank, limit in enumerate(limits):
            offset = taken[bank].first_gap(spans)
            if offset + extent(group) <= limit:
                break
        else:
            return None
        used[bank] = max(used[bank], offset + extent(group))
        places |= {block: (bank + 1, offset + at) for block, at in group.items()}
        for own, at, size in spans:
            taken[bank].add(own, offset + at, offset + at + size)
    return used, places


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

    def first_gap(self, wanted: Sequence[tuple[range, int, int]]) -> int:
        """The lowest offset from which all are free. Each is some steps, a start and a size."""
        others = []
        for steps, at, size in wanted:
            found = [self._alive_throughout.get(run) for run in self._runs_around(steps.start)]
            found += [self._born_within.get(run) for run in _runs_of(steps)]
            others += [(spans, at, size) for spans in found if spans]
        offset, before = 0, None
        while offset != before:
            before = offset
            for spans, at, size in others:
                offset = spans.first_gap(offset + at, size) - at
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
