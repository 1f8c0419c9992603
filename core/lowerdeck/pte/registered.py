"""The kernels and delegates that ExecuTorch's Python runtime has."""

import functools
import importlib
from typing import Any

# The order matters: with the quantized kernels loaded first, XNNPACK misreads the processor's
# features and runs several times slower. They bring the out variants of PyTorch's quantized ops.
importlib.import_module("executorch.extension.pybindings.portable_lib")
importlib.import_module("torch.ao.quantization.fx._decomposed")
importlib.import_module("executorch.kernels.quantized")

CACHE_KERNELS = frozenset(
    f"llama::{name}.out"
    for name in (
        "custom_sdpa",
        "custom_quantized_sdpa",
        "update_cache",
        "update_cache_with_indices",
    )
)


@functools.cache
def python_runtime() -> Any:
    from executorch.runtime import Runtime

    return Runtime.get()


def stock_kernels() -> set[str]:
    """The kernels that the Python runtime has now, those of libraries that the user loaded too."""
    return python_runtime().operator_registry.operator_names


def load_llm_kernels() -> None:
    """Add the wheel's `llama::` kernels to the Python runtime, and their ops to PyTorch."""
    importlib.import_module("executorch.extension.llm.custom_ops.custom_ops")


def load_edge_ops() -> None:
    """Define the ops that only ExecuTorch's compiler and torchao have. It takes seconds."""
    importlib.import_module("executorch.exir")


def stock_delegates() -> list[str]:
    return python_runtime().backend_registry.registered_backend_names
