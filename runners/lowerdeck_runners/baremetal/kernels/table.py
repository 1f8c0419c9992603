"""The set that the other modules of this package fill, and how they choose a type."""

from typing import Any

import torch

from lowerdeck.errors import require
from lowerdeck_runners.baremetal.code import KernelSet
from lowerdeck_runners.baremetal.header import PROJECT
from lowerdeck_runners.baremetal.tensors import dtype_name

LIBRARY = KernelSet.from_folder(PROJECT / "kernels")
SUFFIXES = {torch.float32: "f32", torch.int64: "i64", torch.bool: "u8"}


def aten(*names: str, functions: str) -> Any:
    return LIBRARY.add(*(f"aten::{name}" for name in names), functions=functions)


def working_type(dtype: torch.dtype) -> torch.dtype:
    """Arithmetic is done in float32 or int64, to which narrower types are widened."""
    require(
        dtype != torch.float64 and not dtype.is_complex,
        f"there is no {dtype_name(dtype)} arithmetic",
    )
    return torch.float32 if dtype.is_floating_point else torch.int64


def float_type(dtype: torch.dtype) -> torch.dtype:
    require(dtype.is_floating_point, f"it does not take {dtype_name(dtype)}")
    return working_type(dtype)
