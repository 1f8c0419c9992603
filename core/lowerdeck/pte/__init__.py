"""ExecuTorch's file formats: reading and writing a .pte, and what is stored beside one."""

from lowerdeck.pte.reading import (
    Pte,
    TensorInfo,
    choose_method,
    describe_value,
    is_built_in,
    kernel_name,
)

__all__ = ["Pte", "TensorInfo", "choose_method", "describe_value", "is_built_in", "kernel_name"]
