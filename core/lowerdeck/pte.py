"""Reads what any .pte needs and takes, whoever wrote it."""

from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck import exir
from lowerdeck.errors import InputError

_IDENTIFIER, _HEADER = b"ET12", b"eh00"


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # upper bounds, if dynamic
    dtype: torch.dtype
    dynamic: bool
    channels_last: bool


class Pte:
    def __init__(self, data: bytes, name: str = "the program") -> None:
        if data[4:8] != _IDENTIFIER:
            raise InputError(f"{name} is not an ExecuTorch program (.pte)")
        _require_whole(data, name)
        try:
            self.file = exir.deserialize(data)
        except Exception as error:
            raise InputError(f"{name} is truncated or corrupt") from error
        self.data = data
        self.plans: dict[str, Any] = {plan.name: plan for plan in self.file.program.execution_plan}

    @property
    def kernels(self) -> list[str]:
        return sorted({kernel_name(op) for plan in self.plans.values() for op in plan.operators})

    @property
    def delegates(self) -> list[str]:
        return sorted({delegate.id for plan in self.plans.values() for delegate in plan.delegates})

    def method_named(self, name: str | None) -> str:
        return choose_method(list(self.plans), name)

    def inputs(self, method: str) -> list[Any]:
        """A `TensorInfo` for each tensor input, and the value that any other was exported with."""
        plan = self.plans[method]
        return [_describe(plan.values[index].val) for index in plan.inputs]


def choose_method(names: list[str], name: str | None) -> str:
    chosen = name or (names[0] if len(names) == 1 else "forward")
    if chosen not in names:
        raise InputError(f"the program has no method {chosen!r}; it has {', '.join(names)}")
    return chosen


def kernel_name(operator: Any) -> str:
    return f"{operator.name}.{operator.overload}" if operator.overload else operator.name


def _describe(value: Any) -> Any:
    if not isinstance(value, exir.schema.Tensor):
        return next(iter(vars(value).values()), None)
    order = list(value.dim_order)
    dynamic = value.shape_dynamism != exir.schema.TensorShapeDynamism.STATIC
    dtype = exir.get_scalar_type(value.scalar_type)
    return TensorInfo(tuple(value.sizes), dtype, dynamic, order != sorted(order))


def _require_whole(data: bytes, name: str) -> None:
    """The extended header gives the program's size, then its segments' offset and size."""
    if data[8:12] != _HEADER:
        return
    length, program, offset, segments = (
        int.from_bytes(data[start:end], "little")
        for start, end in ((12, 16), (16, 24), (24, 32), (32, 40))
    )
    expected = max(program, offset + segments if length >= 32 else 0)
    if len(data) < expected:
        raise InputError(f"{name} is truncated: it has {len(data)} of {expected} bytes")
