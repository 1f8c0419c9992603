"""Checks inputs against what a program was exported for."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export._tree_utils import reorder_kwargs
from torch.utils import _pytree as pytree

from lowerdeck.errors import InputError
from lowerdeck.ir.program import user_inputs
from lowerdeck.ir.shapes import example_size, settled


def named_call(call: Any) -> tuple[str | None, Any]:
    """A call in a sequence is its inputs, or a pair of a method's name and those."""
    is_named = isinstance(call, tuple | list) and len(call) == 2 and isinstance(call[0], str)
    return (call[0], call[1]) if is_named else (None, call)


def split_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or list is positional, a mapping is by keyword, and anything else is one input."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


def flatten_inputs(
    program: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The model's arguments, nested or already flat, as the checked list that the graph takes."""
    spec = program.call_spec.in_spec
    names = spec.child(1).context
    if kwargs and set(kwargs) != set(names):
        raise InputError(f"expected the keyword inputs {sorted(names)}, but got {sorted(kwargs)}")
    flat = pytree.tree_leaves((tuple(args), reorder_kwargs(dict(kwargs), spec) if kwargs else {}))
    nodes = user_inputs(program)
    if len(flat) != len(nodes):
        wanted = ", ".join(node.name for node in nodes)
        raise InputError(f"expected {len(nodes)} inputs ({wanted}), but got {len(flat)}")
    sizes: dict[Any, int] = {}
    for node, value in zip(nodes, flat, strict=True):
        _check(node.name, node.meta.get("val"), value, sizes)
    return flat


def example_inputs(program: ExportedProgram) -> list[Any] | None:
    if program.example_inputs is None:
        return None
    return pytree.tree_leaves(program.example_inputs)


def zero_inputs(program: ExportedProgram) -> list[Any]:
    values = [node.meta.get("val") for node in user_inputs(program)]
    return [
        torch.zeros([example_size(size) for size in value.shape], dtype=value.dtype)
        if isinstance(value, torch.Tensor)
        else example_size(value)
        if isinstance(value, torch.SymInt)
        else value
        for value in values
    ]


def size_range(size: torch.SymInt) -> tuple[Any, Any]:
    assert size.node.shape_env is not None
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    return bounds.lower, bounds.upper


def allowed_range(size: torch.SymInt) -> tuple[Any, Any]:
    """Export records a lower bound of 2 for a size that may be 1."""
    low, high = size_range(size)
    return low if low > 2 else 1, high


def _check(name: str, expected: Any, value: Any, sizes: dict[Any, int]) -> None:
    if not isinstance(expected, torch.Tensor):
        if not isinstance(expected, torch.types.py_sym_types) and value != expected:
            raise InputError(f"input {name} was fixed to {expected!r} at export, but is {value!r}")
        return
    if not isinstance(value, torch.Tensor):
        raise InputError(f"input {name} must be a tensor, not {type(value).__name__}")
    if value.dtype != expected.dtype:
        raise InputError(f"input {name} has dtype {value.dtype}, but must be {expected.dtype}")
    shape = [settled(size) for size in expected.shape]
    fits = value.ndim == len(shape) and all(
        _fits(size, given, sizes) for size, given in zip(shape, value.shape, strict=True)
    )
    if not fits:
        wanted = ", ".join(
            str(size) if isinstance(size, int) else "{}..{}".format(*size_range(size))
            for size in shape
        )
        tied = "" if all(isinstance(s, int) for s in shape) else ", with tied sizes equal"
        raise InputError(
            f"input {name} has shape {list(value.shape)}, but must be [{wanted}]{tied}"
        )


def _fits(size: Any, given: int, sizes: dict[Any, int]) -> bool:
    if isinstance(size, int):
        return size == given
    low, high = allowed_range(size)
    return low <= given <= high and sizes.setdefault(size.node.expr, given) == given
