"""Reads what any .pte needs and takes, whoever wrote it."""

import operator
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.errors import InputError
from lowerdeck.pte import notes
from lowerdeck.pte.container import DTYPES, Truncated, read_pte, schema
from lowerdeck.pte.registered import stock_kernels


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # upper bounds, if dynamic
    dtype: torch.dtype
    dynamic: bool
    channels_last: bool

    def takes(self, value: torch.Tensor) -> bool:
        if value.dtype != self.dtype or value.ndim != len(self.shape):
            return False
        fits = operator.le if self.dynamic else operator.eq
        return all(map(fits, value.shape, self.shape))

    def laid_out(self, value: torch.Tensor) -> torch.Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return value.detach().clone(memory_format=layout)

    def __str__(self) -> str:
        text = f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"
        return f"at most {text}" if self.dynamic else text


class Pte:
    def __init__(self, data: bytes, name: str = "the program") -> None:
        if data[4:8] != schema.identifier:
            raise InputError(f"{name} is not an ExecuTorch program (.pte)")
        try:
            self.file = read_pte(data)
        except Truncated as error:
            raise InputError(f"{name} is truncated: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{name} is truncated or corrupt") from error
        self.data = data
        self.plans: dict[str, Any] = {plan.name: plan for plan in self.file.program.execution_plan}

    @property
    def kernels(self) -> list[str]:
        return sorted({kernel_name(op) for plan in self.plans.values() for op in plan.operators})

    @property
    def delegates(self) -> list[str]:
        return sorted({delegate.id for plan in self.plans.values() for delegate in plan.delegates})

    @property
    def needs(self) -> list[str]:
        """The delegates' ids, and the namespaces of kernels that the stock runtime lacks."""
        foreign = set(self.kernels) - stock_kernels()
        return self.delegates + sorted({name.partition("::")[0] for name in foreign} - {"aten"})

    @property
    def named_data(self) -> dict[str, bytes]:
        return {key: bytes(data) for key, data in self.file.named_data.items()}

    def method_named(self, name: str | None) -> str:
        """With no name, a constant method does not count among those to choose from."""
        computing = [key for key, plan in self.plans.items() if plan.inputs or plan.operators]
        return choose_method(
            list(self.plans), name or (computing[0] if len(computing) == 1 else None)
        )

    def inputs(self, method: str) -> list[Any]:
        """A `TensorInfo` for each tensor input, and the value that any other was exported with."""
        plan = self.plans[method]
        return [describe_value(plan.values[index].val) for index in plan.inputs]

    def input_names(self, method: str) -> list[str]:
        """The names of its tensor inputs. Stock programs have none, and nor does a lone input."""
        return notes.read(self.file, notes.INPUT_NAMES, {}).get(method, [])

    def fitted_inputs(self, method: str, given: list[Any], source: str) -> list[Any]:
        """Check tensors against a method's inputs, and lay them out in memory as it reads them."""
        wanted = self.inputs(method)
        infos = [info for info in wanted if isinstance(info, TensorInfo)]
        tensors = [value for value in given if isinstance(value, torch.Tensor)]
        if len(tensors) != len(infos):
            raise InputError(
                f"{method} takes {len(infos)} tensors ({', '.join(map(str, infos))}), "
                f"but got {len(tensors)}" + (f" from {source}" if source else "")
            )
        for position, (info, value) in enumerate(zip(infos, tensors, strict=True)):
            if not info.takes(value):
                found = TensorInfo(tuple(value.shape), value.dtype, False, False)
                what = "dtype" if value.dtype != info.dtype else "shape"
                raise InputError(
                    f"{source}: input {position} has the wrong {what}: "
                    f"it is {found}, and must be {info}"
                )
        laid_out = iter(map(TensorInfo.laid_out, infos, tensors))
        return [next(laid_out) if isinstance(info, TensorInfo) else info for info in wanted]


def choose_method(names: list[str], name: str | None) -> str:
    chosen = name or (names[0] if len(names) == 1 else "forward")
    if chosen not in names:
        raise InputError(f"the program has no method {chosen!r}; it has {', '.join(names)}")
    return chosen


def kernel_name(op: Any) -> str:
    return f"{op.name}.{op.overload}" if op.overload else op.name


def is_built_in(kernel: str) -> bool:
    """Whether every ExecuTorch runtime has this kernel, with no kernel library linked."""
    return kernel.startswith(("executorch_prim::", "aten::sym_", "aten::_local_scalar_dense"))


def describe_value(value: Any) -> Any:
    if not isinstance(value, schema.Tensor):
        return next(iter(vars(value).values()), None)
    order = list(value.dim_order)
    dynamic = value.shape_dynamism != schema.TensorShapeDynamism.STATIC
    dtype = DTYPES[value.scalar_type]
    return TensorInfo(tuple(value.sizes), dtype, dynamic, order != sorted(order))


def offset_of(allocation: Any) -> int:
    """Where in its arena a tensor starts."""
    return allocation.memory_offset_high << 32 | allocation.memory_offset_low
