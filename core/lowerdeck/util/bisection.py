"""Finds the item of a sequence that makes it fail."""

import bisect
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def first_failing(items: Sequence[T], fails: Callable[[Sequence[T]], object]) -> int:
    """The index of the item that ends the shortest failing prefix. The whole is known to fail."""
    return bisect.bisect(range(len(items) - 1), 0, key=lambda last: bool(fails(items[: last + 1])))
