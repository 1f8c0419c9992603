"""Rewrites say one op in terms of others. Legalization tries them when a target refuses an op."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from lowerdeck.ir.tracer import Function

F = TypeVar("F", bound=Function)


@dataclass(frozen=True)
class Rewrite:
    """`function` takes the canonical op's arguments, after the op itself if it asks for `op`."""

    ops: tuple[Any, ...]
    function: Function
    # Its intermediate values lose much when rounded to 8 bits, so float is tried first.
    fragile: bool = False
    # It needs the host's exact arithmetic, so only its matrix products may go to a target.
    for_host: bool = False
    # Even its matrix products need fp32.
    exact: bool = False
    # It is as accurate as the op and as others with this trait, so the target's costs may choose.
    by_cost: bool = False

    @property
    def name(self) -> str:
        return self.function.__name__

    @functools.cached_property
    def _takes_op(self) -> bool:
        return next(iter(inspect.signature(self.function).parameters)) == "op"

    def bound_to(self, op: Any) -> Function:
        if not self._takes_op:
            return self.function
        return functools.update_wrapper(functools.partial(self.function, op), self.function)


class Rewrites:
    """Rewrites, in the order in which they are tried."""

    def __init__(self, *rewrites: Rewrite) -> None:
        self._rewrites = list(rewrites)

    def add(self, *ops: Any, **traits: bool) -> Callable[[F], F]:
        def register(function: F) -> F:
            self._rewrites.append(Rewrite(ops, function, **traits))
            return function

        return register

    def of(self, op: Any) -> list[Rewrite]:
        return [rewrite for rewrite in self._rewrites if op in rewrite.ops]

    def __iter__(self) -> Iterator[Rewrite]:
        return iter(self._rewrites)

    def extended_with(self, *others: "Rewrites") -> "Rewrites":
        """A new set, in which those of the last one given are tried first."""
        return Rewrites(*(rewrite for each in (*reversed(others), self) for rewrite in each))

    def __add__(self, other: "Rewrites") -> "Rewrites":
        return other.extended_with(self)


REWRITES = Rewrites()
