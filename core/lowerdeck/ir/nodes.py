"""Small questions about ops and nodes."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node

aten = torch.ops.aten
_CONTAINERS = (tuple, list, dict)


class ForeignOp(str):
    """An op of a library that need not be installed, by its name. It equals that op."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, str(other) if isinstance(other, OpOverload) else other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def is_float(node: object) -> bool:
    return isinstance(node, Node) and is_tensor(node) and node.meta["val"].dtype.is_floating_point


def is_size(node: Node) -> bool:
    """Whether the node computes a number, such as a dynamic size, and no tensor."""
    return isinstance(node.meta.get("val"), (*torch.types.py_sym_types, int, float))


def shape_of(node: Node) -> tuple[Any, ...]:
    return tuple(node.meta["val"].shape)


def rank_of(node: Node) -> int:
    return node.meta["val"].ndim


def dtype_of(node: Node) -> torch.dtype:
    return node.meta["val"].dtype


def arg(node: Node, index: int = 0) -> Any:
    """A positional argument. Canonical nodes spell all of theirs out."""
    return node.args[index]


def clamp_bounds(low: float | None, high: float | None) -> tuple[float, float]:
    """A canonical clamp's bounds, with an infinity for a side that it leaves open."""
    return -math.inf if low is None else low, math.inf if high is None else high


def tensor_inputs(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if is_tensor(source)]


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def only_first_output_used(node: Node) -> bool:
    return all(user.target is operator.getitem and user.args[1] == 0 for user in node.users)


def op_name(op: Any) -> str:
    return str(op) if isinstance(op, OpOverload) else getattr(op, "__name__", str(op))


def find_op(namespace: str, name: str, overload: str) -> OpOverload | None:
    return getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None)


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether PyTorch itself defines the op in terms of other ops."""
    return isinstance(op, OpOverload) and op._can_decompose()


@functools.cache
def functional_variant(op: Any) -> OpOverload | None:
    """`add` for `add_`: the op that returns what this one writes to its first operand."""
    name = op.overloadpacket.__name__
    written = [a for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    variant = find_op(op.namespace, name[:-1], op._overloadname) if name.endswith("_") else None
    if variant is None or len(written) != 1:
        return None
    same = [str(a.type) for a in variant._schema.arguments] == [
        str(a.type) for a in op._schema.arguments
    ]
    return variant if same else None


def is_random(op: Any) -> bool:
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


@functools.cache
def parameters(op: OpOverload) -> tuple[tuple[str, Any, bool], ...]:
    """The name, the default and whether it is keyword-only, for each of the op's arguments."""
    return tuple((a.name, a.default_value, a.kwarg_only) for a in op._schema.arguments)


def spell_out(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call, with every argument that can be positional given by position."""
    keywords = dict(kwargs)
    rest = [
        keywords.pop(name, default)
        for name, default, keyword_only in parameters(op)[len(args) :]
        if not keyword_only
    ]
    return (*args, *rest), keywords


def map_nested(function: Any, value: Any) -> Any:
    """Apply `function` to the leaves of nested lists, tuples and dicts; far faster than pytree."""
    if not isinstance(value, _CONTAINERS):
        return function(value)
    if isinstance(value, dict):
        return {key: map_nested(function, item) for key, item in value.items()}
    items = [map_nested(function, x) if isinstance(x, _CONTAINERS) else function(x) for x in value]
    return tuple(items) if isinstance(value, tuple) else items


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_nested(found.append, value)
    return found


def frozen(value: Any) -> Any:
    """A hashable form of an argument, which tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(value, list | tuple):
        return tuple(frozen(item) for item in value)
    if isinstance(value, dict):
        return tuple((key, frozen(item)) for key, item in value.items())
    return (repr(value),) if isinstance(value, float | bool) else value
