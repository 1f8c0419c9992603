"""Sizes that depend on the data, such as how many boxes pass a threshold."""

import contextlib
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols
from torch.utils._sympy.value_ranges import bound_sympy

from lowerdeck.ir.nodes import leaves, shape_of
from lowerdeck.ir.shapes import Size

# PyTorch bounds what is picked from an unknown number of things by about the largest int64.
_NO_BOUND = 2**62


def bounds_of(size: Size) -> tuple[int, int | None]:
    """The least and the greatest that a size can be. Nothing may be known of the greatest."""
    if isinstance(size, int):
        return size, size
    found = bound_sympy(size.node.expr, size.node.shape_env.var_to_range)
    low, high = (
        int(x) if isinstance(x, sympy.Integer) else None for x in (found.lower, found.upper)
    )
    return max(low or 0, 0), high if high is not None and high < _NO_BOUND else None


def sizes_in(value: Any) -> list[Any]:
    """The sizes of the tensors in a node's `meta["val"]`, and the numbers in it."""
    return [size for leaf in leaves(value) for size in getattr(leaf, "shape", [leaf])]


def from_data(value: Any) -> list[Any]:
    """Those of `sizes_in` that only the data decides."""
    symbolic = (size for size in sizes_in(value) if isinstance(size, torch.types.py_sym_types))
    return [size for size in symbolic if free_unbacked_symbols(size.node.expr)]


def axes_from_data(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(shape_of(node)) if from_data(size)]


def lengths_around(node: Node) -> list[Any]:
    """The sizes from the data that a node reads or makes."""
    return from_data([each.meta.get("val") for each in (node, *node.all_input_nodes)])


@contextlib.contextmanager
def new_symbols(environment: ShapeEnv | None) -> Iterator[set[sympy.Symbol]]:
    """Collects the symbols that PyTorch makes up meanwhile, one each time it infers such a size."""
    found: set[sympy.Symbol] = set()
    pending = environment.pending_fresh_unbacked_symbols if environment else []
    known = len(pending)
    try:
        yield found
    finally:
        found.update(pending[known:])
        del pending[known:]


def name_as_before(fresh: set[sympy.Symbol], result: Any, before: Any) -> None:
    """The rest of the graph knows a length, and its bounds, by the symbol that export gave it."""
    for new, old in zip(leaves(result), leaves(before), strict=False):
        for size, known in zip(sizes_in(new), sizes_in(old), strict=False):
            if isinstance(size, torch.SymInt | torch.SymFloat) and size.node.expr in fresh:
                expr = sympy.sympify(known) if isinstance(known, int) else known.node.expr
                environment: Any = size.node.shape_env
                environment._set_replacement(size.node.expr, expr, "lowerdeck")


def new_length(environment: Any, least: int, most: int) -> torch.SymInt:
    """A size that the data decides, within these bounds."""
    with new_symbols(environment):
        length = environment.create_unbacked_symint()
    environment._constrain_range(length.node.expr, least, most)
    return length
