"""Reads from any method's instructions when each planned tensor is in use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lowerdeck.pte.container import schema
from lowerdeck.pte.reading import describe_value, kernel_name, offset_of

VIEW, WRITE_ROW = "executorch_prim::et_view.default", "executorch_prim::et_copy_index.tensor"
_LISTS = (schema.TensorList, schema.OptionalTensorList)


@dataclass(eq=False)
class Lifetime:
    """A tensor, and then its views, with the positions of their first and last use."""

    indices: list[int]
    arena: int
    offset: int
    size: int
    first: int
    last: int
    is_state: bool = False


def calls_of(plan: Any) -> list[Any]:
    return [each.instr_args for chain in plan.chains for each in chain.instructions]


def kernel_called(plan: Any, call: Any) -> str:
    return kernel_name(plan.operators[call.op_index]) if isinstance(call, schema.KernelCall) else ""


def arguments_of(call: Any) -> list[int]:
    """The values that an instruction names. What it writes comes last."""
    if isinstance(call, schema.MoveCall):
        return [call.move_from, call.move_to]
    is_jump = isinstance(call, schema.JumpFalseCall)
    return [call.cond_value_index] if is_jump else getattr(call, "args", [])


def tensors_among(plan: Any, indices: Sequence[int]) -> list[int]:
    values = [(index, plan.values[index].val) for index in indices]
    flat = [i for index, v in values for i in (v.items if isinstance(v, _LISTS) else [index])]
    return [i for i in flat if i >= 0 and isinstance(plan.values[i].val, schema.Tensor)]


def bytes_of(tensor: Any) -> int:
    info = describe_value(tensor)
    return math.prod(info.shape) * info.dtype.itemsize


def lifetimes(plan: Any, input_count: Callable[[Any], int] | None = None) -> list[Lifetime]:
    """A static view has no instruction, and is known by lying where a tensor of its size does.

    Only its blob says which arguments a delegate writes. Without `input_count`, those are the ones
    that are new, and used again.
    """
    calls, of, at_place = calls_of(plan), dict[int, Lifetime](), dict[Any, Lifetime]()
    named = [tensors_among(plan, arguments_of(call)) for call in calls]
    last_named = {index: at for at, each in enumerate([*named, plan.outputs]) for index in each}

    def use(index: int, position: int, is_written: bool) -> None:
        tensor = plan.values[index].val
        if index not in of and (where := tensor.allocation_info):
            place = where.memory_id, offset_of(where), bytes_of(tensor)
            if is_written or place not in at_place:
                at_place[place] = Lifetime([], *place, position, position, not is_written)
            of[index] = at_place[place]
            of[index].indices.append(index)
        if index in of:
            of[index].last = position

    for index in tensors_among(plan, plan.inputs):
        use(index, -1, True)
    for at, call in enumerate(calls):
        name, given = kernel_called(plan, call), arguments_of(call)
        written = tensors_among(plan, given[:1] if name == WRITE_ROW else given[-1:])
        if isinstance(call, schema.DelegateCall):
            later = [index for index in given if last_named.get(index, at) > at]
            written = given[input_count(call) :] if input_count else later
        for index in named[at]:
            if name == VIEW and index == given[-1] and given[0] in of:
                of[index] = of[given[0]]
            use(index, at, index in written and not name.endswith("_"))
        if (start := getattr(call, "destination_instruction", at)) < at:
            for each in (each for each in of.values() if each.first < start <= each.last):
                each.last = at
    for index in tensors_among(plan, plan.outputs):
        use(index, len(calls), False)
    for each in (each for each in of.values() if each.is_state):
        each.first, each.last = -1, len(calls)
    return list(dict.fromkeys(of.values()))
