"""Lowers an op's rank, by dropping axes of size one and joining neighbours that it treats alike."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lowerdeck.ir.shapes import Shape, Size, same_size


def joined_for_broadcast(shapes: Sequence[Shape], rank: int) -> list[list[Size]]:
    """The operands' shapes, with axes joined wherever all of them broadcast alike."""
    full = [[1] * (rank - len(shape)) + list(shape) for shape in shapes]

    def is_one(axis: int) -> list[bool]:
        return [same_size(shape[axis], 1) for shape in full]

    runs = _runs((axis for axis in range(rank) if not all(is_one(axis))), is_one)
    return [_sizes(shape, runs) for shape in full]


def joined_for_reduction(shape: Shape, axes: Sequence[int]) -> tuple[list[Size], list[int]]:
    """The shape and the axes for an op that works along `axes`. At least one of those is kept."""
    long = _long_axes(shape)
    runs = _runs(long if set(long) & set(axes) else sorted([*long, axes[0]]), axes.__contains__)
    return _sizes(shape, runs), [at for at, run in enumerate(runs) if run[0] in axes]


def joined_for_permute(
    shape: Shape, order: Sequence[int], longest: int | None = None
) -> tuple[list[Size], list[int]]:
    """The shape and the order for the same permute. No joined axis is longer than `longest`."""
    long, runs = _long_axes(shape), list[list[int]]()
    for axis in filter(long.__contains__, order):
        follows = runs and long.index(runs[-1][-1]) == long.index(axis) - 1
        if follows and (longest is None or _sizes(shape, runs)[-1] * shape[axis] <= longest):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    stored = sorted(runs)
    return _sizes(shape, stored), [stored.index(run) for run in runs]


def gathered(shape: Shape, axes: Sequence[int], at: int) -> tuple[list[int], list[Size]]:
    """The order that brings `axes` together at one of them, and then [before, those, after]."""
    others = [axis for axis in range(len(shape)) if axis not in axes]
    parts = [[a for a in others if a < at], list(axes), [a for a in others if a > at]]
    return [axis for part in parts for axis in part], _sizes(shape, parts)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if not same_size(size, 1)]


def _runs(axes: Iterable[int], role: Callable[[int], Any]) -> list[list[int]]:
    return [list(run) for _, run in itertools.groupby(axes, role)]


def _sizes(shape: Shape, runs: Sequence[Sequence[int]]) -> list[Size]:
    return [math.prod(shape[axis] for axis in run) for run in runs]
