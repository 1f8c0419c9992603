"""Works out at build time what a program computes from constants alone, such as float weights.

The results go to flash. At run time they would take RAM, and the same work on every run.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Container
from typing import Any

import torch

from lowerdeck.pte import describe_value, kernel_name, schema
from lowerdeck.pte.lifetimes import VIEW, bytes_of, calls_of, tensors_among
from lowerdeck_runners.baremetal.tensors import Tensor


def _per_channel(x: torch.Tensor, scales: Any, zeros: Any, axis: int, *_: Any) -> torch.Tensor:
    steps = x.movedim(axis, -1).long() - (0 if zeros is None else zeros)
    return (steps.float() * scales.float()).movedim(-1, axis)


# Each result is then given its output's shape and type.
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "quantized_decomposed::dequantize_per_channel.out": _per_channel,
    "quantized_decomposed::dequantize_per_tensor.out": lambda x, scale, zero, *_: (
        (x.long() - zero).float() * scale
    ),
    "aten::permute_copy.out": torch.permute,
    "aten::mul.out": torch.mul,
    **dict.fromkeys((VIEW, "aten::view_copy.out", "aten::_to_copy.out"), lambda x, *_: x),
}


def folded(plan: Any, value_of: Callable[[int], Any], custom: Container[str]) -> dict[int, Tensor]:
    """By index. `value_of` reads a constant or a number. The `custom` kernels are left to run."""
    calls, found = calls_of(plan), dict[int, Tensor]()
    kept = {_bytes_at(plan, index) for index in _needed_in_ram(plan, calls)} - {None}
    # No instruction makes a static view: it is a new tensor in the place of the last one written.
    last_written: dict[Any, Tensor | None] = {}
    seen, kernel_calls = set(plan.inputs), [c for c in calls if isinstance(c, schema.KernelCall)]
    # Both branches of a condition write its result.
    writers = Counter(call.args[-1] for call in kernel_calls)
    for call in kernel_calls:
        name, out = kernel_name(plan.operators[call.op_index]), call.args[-1]
        given, written = [index for index in call.args if index != out], tensors_among(plan, [out])
        read = [index for index in tensors_among(plan, given) if index not in written]
        for index in set(read) - seen:
            if base := last_written.get(_bytes_at(plan, index)):
                found[index] = base.reshape(plan.values[index].val.sizes)
        seen.update(read, written)
        is_known = all(index in found or _is_constant(plan.values[index].val) for index in read)
        is_free = _bytes_at(plan, out) not in kept and out not in plan.outputs and writers[out] == 1
        if name in _FUNCTIONS and name not in custom and is_known and is_free:
            info = describe_value(plan.values[out].val)
            if not (info.channels_last or info.dynamic):
                arguments = [found.get(index) or value_of(index) for index in given]
                values = [x.values() if isinstance(x, Tensor) else x for x in arguments]
                result = _FUNCTIONS[name](*values).to(info.dtype).reshape(info.shape)
                found[out] = Tensor.constant(result)
        last_written |= {at: found.get(i) for i in written if (at := _bytes_at(plan, i))}
    return found


def _needed_in_ram(plan: Any, calls: list[Any]) -> list[int]:
    """What something other than a plain kernel call may read or write."""
    indices = list(plan.outputs)
    for call in calls:
        if not isinstance(call, schema.KernelCall):
            named = ("move_from", "move_to", "cond_value_index")
            indices += getattr(call, "args", [getattr(call, n) for n in named if hasattr(call, n)])
        elif kernel_name(plan.operators[call.op_index]).endswith("_"):
            indices.append(call.args[0])
    return indices + [index for index, each in enumerate(plan.values) if _is_buffer(each.val)]


def _is_buffer(value: Any) -> bool:
    return isinstance(value, schema.Tensor) and value.data_buffer_idx and value.allocation_info


def _is_constant(value: Any) -> bool:
    return value.data_buffer_idx and not value.allocation_info


def _bytes_at(plan: Any, index: int) -> Any:
    """What a tensor and its views have in common."""
    value = plan.values[index].val
    place = getattr(value, "allocation_info", None)
    return place and (dataclasses.astuple(place), value.scalar_type, bytes_of(value))
