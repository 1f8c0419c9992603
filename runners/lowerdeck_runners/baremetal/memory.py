"""Where each tensor lives in RAM: in the arena, which models can share, or in the state."""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass
from typing import Any

from lowerdeck.pte import describe_value, kernel_name, offset_of, schema
from lowerdeck_runners.baremetal.code import ALIGNMENT, ARENA, aligned

STATE, SHARED = "model_arena_state", "model_arena_shared_state"
Place = tuple[str, int]  # a C array, and an offset in it


def calls_of(plan: Any) -> list[Any]:
    return [each.instr_args for chain in plan.chains for each in chain.instructions]


def bytes_of(value: Any) -> int:
    info = describe_value(value)
    return math.prod(info.shape) * info.dtype.itemsize


@dataclass
class _Block:
    """A run of planned bytes in which tensors overlap, and which therefore moves as a whole."""

    memory_id: int
    start: int
    end: int
    offsets: dict[int, int]  # of its tensors in the plan, by their indices


class Memory:
    """Keeps the program's own plan, but for the gaps that its state and its constants leave."""

    def __init__(self, plans: Collection[Any]) -> None:
        # With several methods, the state is in the last arena, at offsets that they agree on.
        last = max((len(plan.non_const_buffer_sizes) - 1 for plan in plans), default=0)
        self._shared_id = last if len(plans) > 1 and last > 1 else None
        self.sizes: dict[str, int] = defaultdict(int)  # of the C arrays

    def take(self, array: str, size: int) -> Place:
        offset = self.sizes[array]
        self.sizes[array] += aligned(size)
        return array, offset

    def places(self, plan: Any, left_out: Container[int]) -> dict[int, Place]:
        """For the planned tensors of one method, by their indices."""
        lasting, places = _buffers(plan), dict[int, Place]()
        for block in _blocks(plan, left_out):
            if block.memory_id == self._shared_id:
                self.sizes[SHARED] = max(self.sizes[SHARED], aligned(block.end))
                places |= {index: (SHARED, at) for index, at in block.offsets.items()}
                continue
            array = ARENA if block.memory_id == 1 else f"model_arena_bank_{block.memory_id}"
            array = array if lasting.isdisjoint(block.offsets) else STATE
            _, first = self.take(array, block.end - block.start)
            places |= {i: (array, first + at - block.start) for i, at in block.offsets.items()}
        return places


def _buffers(plan: Any) -> set[int]:
    """The stock flow gives a buffer no first value, so it is known by the write in place."""
    written = {
        call.args[0]
        for call in calls_of(plan)
        if isinstance(call, schema.KernelCall)
        and kernel_name(plan.operators[call.op_index]).endswith("_")
    }
    filled = {i for i, each in enumerate(plan.values) if getattr(each.val, "data_buffer_idx", 0)}
    return (written | filled) - set(plan.inputs)


def _blocks(plan: Any, left_out: Container[int]) -> Iterator[_Block]:
    planned = sorted(
        (place.memory_id, offset_of(place), bytes_of(each.val), index)
        for index, each in enumerate(plan.values)
        if (place := getattr(each.val, "allocation_info", None)) and index not in left_out
    )
    block = None
    for memory_id, offset, size, index in planned:
        if block and (memory_id != block.memory_id or offset >= block.end):
            yield block
            block = None
        block = block or _Block(memory_id, offset - offset % ALIGNMENT, offset, {})
        block.end, block.offsets[index] = max(block.end, offset + size), offset
    if block:
        yield block
