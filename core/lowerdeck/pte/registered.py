"""The kernels and delegates that ExecuTorch's Python runtime has."""

import functools
from typing import Any

from lowerdeck.pte import exir  # noqa: F401  (registers the quantized kernels)


@functools.cache
def python_runtime() -> Any:
    from executorch.runtime import Runtime

    return Runtime.get()


def stock_kernels() -> set[str]:
    """The kernels that the Python runtime has now, those of libraries that the user loaded too."""
    return python_runtime().operator_registry.operator_names


def stock_delegates() -> list[str]:
    return python_runtime().backend_registry.registered_backend_names
