"""Lets threads lower and verify side by side, by taking turns."""

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# Export and tracing switch PyTorch's global modes and patch its classes while they run.
TORCH = threading.RLock()


def one_at_a_time(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        with TORCH:
            return function(*args, **kwargs)

    return locked
