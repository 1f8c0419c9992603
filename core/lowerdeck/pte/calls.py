"""The calls that a method's host graph is made of: kernels, delegates, and a few of our own."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torchgen.model import FunctionSchema

from lowerdeck.pte import registered  # noqa: F401  (defines the quantized ops and out variants)
from lowerdeck.pte.container import Data

# In a host graph's `meta`: whether its runtime has no `copy_` to write its buffers with.
LACKS_COPY = "lowerdeck.lacks_copy"
# In a buffer's `meta`: whether the file holds its first value. ExecuTorch reads this key too.
INITIALIZED = "et_init_buffer"
# In a call's `meta`: whether its kernel can write its result over an operand.
IN_PLACE = "lowerdeck.in_place"
# In a host graph's `meta`: what it is estimated to need at its peak, if it has a budget.
PEAK = "lowerdeck.peak"
ROW_MAJOR_KERNEL = "dim_order_ops::_to_dim_order_copy.out"


@dataclasses.dataclass(frozen=True, eq=False)
class DelegateCall:
    backend_id: str
    blob: bytes
    compile_specs: Mapping[str, bytes]
    named_data: Mapping[str, Data]
    overread: int
    handles: list[int]  # the debug handles of its ops
    program: ExportedProgram | None = None  # what it computes, which only an edge program needs


def call_delegate(call: DelegateCall, *inputs: torch.Tensor) -> list[torch.Tensor]:
    """The target of a node that calls a delegate."""
    raise NotImplementedError("only the runtime can call a delegate")


def scratch(size: int) -> torch.Tensor:
    """The target of a node that stands for planned memory, which nothing fills."""
    return torch.empty(size, dtype=torch.uint8)


def part(whole: torch.Tensor, offset: int) -> torch.Tensor:
    """The target of a node that stands for a tensor within another's memory, from some byte on."""
    raise NotImplementedError("only a memory plan has such parts")


def in_strips(chain: Any, *inputs: torch.Tensor) -> torch.Tensor:
    """The target of a node that stands for some calls, which are made on a few rows at a time."""
    raise NotImplementedError("only the emitter can write such a loop")


def row_major(x: torch.Tensor) -> torch.Tensor:
    """The target of a node that copies a channels-last input to the order that kernels read."""
    return x.contiguous()


def kernel_of(op: Any) -> str | None:
    """The name of the kernel that would run `op`, if the op has an out variant."""
    try:
        variant = out_variant(op) if isinstance(op, OpOverload) else None
    except LookupError:
        return None
    return f"{variant.name}.{variant.overload_name}" if variant else None


@functools.cache
def out_variant(op: OpOverload) -> torch.FunctionSchema:
    """The overload that takes the same arguments, and writes its results to more of them.

    Raises `LookupError`, which is not cached, since a library may be loaded later.
    """
    wanted = _arguments(op._schema)
    for each in torch._C._jit_get_schemas_for_operator(op._schema.name) if wanted else ():
        if any(argument.is_out for argument in each.arguments) and _arguments(each) == wanted:
            return each
    raise LookupError(f"{op} has no out variant")


def _arguments(overload: torch.FunctionSchema) -> Any:
    """What all variants of an op have in common."""
    try:
        return FunctionSchema.parse(str(overload)).signature().arguments
    except (AssertionError, RuntimeError, ValueError):
        return None  # TorchScript's overloads on Python values are beyond torchgen.
