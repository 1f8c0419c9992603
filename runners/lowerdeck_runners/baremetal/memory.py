"""Where each tensor lives in RAM: in the arena, which models can share, or in the state."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lowerdeck.pte import kernel_name, offset_of, schema
from lowerdeck.pte.lifetimes import Lifetime, bytes_of, calls_of, lifetimes
from lowerdeck_runners.baremetal.code import ALIGNMENT, ARENA, Ports, aligned

STATE, SHARED = "model_arena_state", "model_arena_shared_state"
Place = tuple[str, int]  # a C array, and an offset in it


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


def in_scratch(plan: Any, ports: Mapping[int, Ports]) -> dict[Lifetime, int]:
    """The tensors that can stay where a delegate has them in its scratch, with their offsets.

    `ports` are by the position of each call, which may overwrite all of the scratch.
    """
    calls, found = calls_of(plan), dict[Lifetime, int]()
    if not ports or any(isinstance(call, schema.JumpFalseCall) for call in calls):
        return found
    counts = {id(calls[at]): each.input_count for at, each in ports.items()}
    lives = lifetimes(plan, lambda call: counts[id(call)])
    of, buffers = {index: each for each in lives for index in each.indices}, _buffers(plan)
    for at, own in ports.items():
        given = [of.get(index) for index in calls[at].args]
        for number, (life, offset) in enumerate(zip(given, own.offsets, strict=False)):
            if not life or life.is_state or given.count(life) > 1 or buffers & {*life.indices}:
                continue
            is_only_here = (life.last if number < own.input_count else life.first) == at
            if not is_only_here or sum(life.first <= each <= life.last for each in ports) > 1:
                continue
            meeting = (x for x in found if x.first <= life.last and life.first <= x.last)
            others = (x for x in meeting if x not in given)
            if not any(offset - x.size < found[x] < offset + life.size for x in others):
                found[life] = offset
    return found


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
