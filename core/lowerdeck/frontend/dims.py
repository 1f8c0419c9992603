"""Exports a model over the ranges of its `Dim`s, where PyTorch cannot prove that it may."""

import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.utils import _pytree as pytree

from lowerdeck.errors import InputError
from lowerdeck.ir.guards import Guards

# By an input's position among the flat ones, and by its axis: a `Dim`, or a hint like `Dim.AUTO`.
Axes = dict[tuple[int, int], Any]
_SIZES_TRIED = 4096


def root_of(dim: Any) -> Any:
    return getattr(dim, "root", dim)


def map_dims(function: Callable[[Any], Any], shapes: Any) -> Any:
    return pytree.tree_map(lambda x: function(x) if isinstance(x, Dim) else x, shapes)


def export_over_ranges(model: Any, args: Any, kwargs: Any, shapes: Any) -> ExportedProgram:
    """Export refuses a `Dim` if a guard on it is not plainly true. We try its sizes instead."""
    try:
        return torch.export.export(model, args, kwargs, dynamic_shapes=shapes)
    except torch._dynamo.exc.UserError as error:
        dims = [x for x in pytree.tree_leaves(shapes) if isinstance(x, Dim)]
        is_plain = all(type(x) is Dim and isinstance(x.max, int) for x in dims)
        if "satisfy the generated guard" not in str(error) or not is_plain:
            raise
    relaxed = map_dims(lambda dim: Dim.DYNAMIC(min=max(dim.min, 2), max=dim.max), shapes)
    program = torch.export.export(model, args, kwargs, dynamic_shapes=relaxed)
    _require_whole_ranges(
        program, pytree.tree_leaves((args, kwargs)), dims_of(model, args, kwargs, shapes)
    )
    return program


def dims_of(model: Any, args: Any, kwargs: Any, shapes: Any) -> Axes:
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.detach(), (args, kwargs))
    flat, found = list(map(id, pytree.tree_leaves((args, kwargs)))), {}

    def note(path: Any, value: Any, shape: Any) -> None:
        axes = shape.items() if isinstance(shape, dict) else enumerate(shape or ())
        for axis, dim in axes if isinstance(value, torch.Tensor) else ():
            if not (dim is None or isinstance(dim, int) or dim == Dim.STATIC):
                found[flat.index(id(value)), axis % value.ndim] = dim

    named = _combine_args(model, args, kwargs)
    if shapes:
        given = named if isinstance(shapes, dict) else type(shapes)(named.values())
        _tree_map_with_path(note, given, shapes, tree_name="inputs")
    return found


def _require_whole_ranges(program: ExportedProgram, inputs: list[Any], dims: Axes) -> None:
    guards, dims = Guards(program), {at: x for at, x in dims.items() if isinstance(x, Dim)}
    for sizes in _sizes_of(list(dict.fromkeys(dims.values()))):
        given = [
            types.SimpleNamespace(shape=list(x.shape)) if torch.is_tensor(x) else x for x in inputs
        ]
        for (at, axis), dim in dims.items():
            given[at].shape[axis] = sizes[dim]
        if broken := guards.broken_by(given):
            where = ", ".join(f"{dim.__name__} = {size}" for dim, size in sizes.items())
            raise InputError(
                f"the model needs {broken}, which does not hold at {where}: narrow the Dim, or "
                "write Dim.DYNAMIC(min=..., max=...) for a program that fails at such sizes"
            )


def _sizes_of(dims: list[Any]) -> Iterator[dict[Any, int]]:
    """All of them, or else those at both ends and some in between."""
    each = max(int(_SIZES_TRIED ** (1 / len(dims))) // 3, 2)
    ranges = [range(max(dim.min, 2), dim.max + 1) for dim in dims]
    picked = [sorted({*x[:each], *x[-each:], *x[:: len(x) // each | 1]}) for x in ranges]
    return (dict(zip(dims, sizes, strict=True)) for sizes in itertools.product(*picked))
