"""The table that the other modules of this package fill."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from lowerdeck.ir.tracer import Function, emit

F = TypeVar("F", bound=Function)

FORMS: dict[Any, Function] = {}
# For ops with several outputs, when nothing but the first is used.
FIRST_OUTPUT_FORMS: dict[Any, Function] = {}
# Ops that PyTorch would take apart, but that are canonical as they are.
KEPT: set[Any] = set()


def form(*ops: Any, table: dict[Any, Function] = FORMS) -> Callable[[F], F]:
    """Register how `ops` are written. The function gets every positional argument."""

    def register(function: F) -> F:
        table.update(dict.fromkeys(ops, function))
        return function

    return register


def form_each(*ops: Any) -> Callable[[F], F]:
    """Like `form`, for a function that takes the op as its first argument."""

    def register(function: F) -> F:
        for op in ops:
            FORMS[op] = _bound(function, op)
        return function

    return register


def keep(*ops: Any) -> None:
    KEPT.update(ops)
    form_each(*ops)(emit)


def _bound(function: Function, op: Any) -> Function:
    @functools.wraps(function, assigned=["__name__"])
    def bound(*args: Any, **kwargs: Any) -> Any:
        return function(op, *args, **kwargs)

    return bound
