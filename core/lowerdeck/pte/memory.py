"""Gives each tensor its place in the arena, in time that grows in step with the graph."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lowerdeck.errors import LoweringError

_Span = tuple[int, int]


@dataclass(frozen=True)
class ArenaPlanner:
    """An algorithm for ExecuTorch's `MemoryPlanningPass`.

    The largest tensor goes first, to the lowest free offset of the first bank that has room.
    """

    banks: Sequence[int] = ()  # their sizes in bytes; by default there is one of any size

    def __call__(
        self, alignment: int, specs: Sequence[Any], module: Any, signature: Any, padding: int
    ) -> list[int]:
        limits: Sequence[float] = self.banks or [math.inf]
        # The bodies of control-flow ops are planned first, and keep the start of each bank.
        reserved = [*getattr(module, "input_mem_buffer_sizes", [])[1:], *[0] * len(limits)]
        used = reserved[: len(limits)]
        taken: dict[tuple[int, int], list[_Span]] = defaultdict(list)
        for spec in specs:
            spec.realign(alignment)
        owners = [spec for spec in specs if spec.storage_base is None]
        for spec in sorted(owners, key=lambda spec: -spec.allocated_memory):
            size, steps = spec.allocated_memory, range(spec.lifetime[0], spec.lifetime[1] + 1)
            for bank, limit in enumerate(limits):
                others = {span for step in steps for span in taken[bank, step]}
                offset = _first_gap(sorted(others), reserved[bank], size)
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
            for step in steps:
                taken[bank, step].append((offset, offset + size))
        for spec in (spec for spec in specs if spec.storage_base is not None):
            spec.mem_id, spec.mem_offset = _place_within_base(spec)
        return [0, *(size + padding for size in used)]


def _first_gap(spans: Sequence[_Span], offset: int, size: int) -> int:
    for start, end in spans:
        if offset + size <= start:
            break
        offset = max(offset, end)
    return offset


def _place_within_base(spec: Any) -> tuple[int, int]:
    offset = 0
    while spec.storage_base is not None:
        offset, spec = offset + spec.storage_base_offset, spec.storage_base
    return spec.mem_id, spec.mem_offset + offset
