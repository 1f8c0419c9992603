"""ExecuTorch's file formats: reading and writing a .pte, and what is stored beside one."""

from lowerdeck.pte.calls import kernel_of
from lowerdeck.pte.container import schema
from lowerdeck.pte.reading import (
    Pte,
    TensorInfo,
    choose_method,
    describe_value,
    is_built_in,
    kernel_name,
    offset_of,
)

__all__ = [
    "Pte",
    "TensorInfo",
    "choose_method",
    "describe_value",
    "is_built_in",
    "kernel_name",
    "kernel_of",
    "offset_of",
    "schema",
]
