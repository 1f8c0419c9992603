"""The conditions on a program's inputs under which export's graph is the model.

Each is a Python expression over the inputs' names, such as `x.shape[0] % 2 == 0`.
"""

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from lowerdeck.errors import InputError
from lowerdeck.ir.nodes import arg, aten, is_tensor, shape_of
from lowerdeck.ir.program import user_inputs
from lowerdeck.ir.shapes import is_static, settled
from lowerdeck.ir.signature import allowed_range


class Guards:
    def __init__(self, program: ExportedProgram) -> None:
        self.names = [node.name for node in user_inputs(program)]
        found = [*_of_sizes(program), *_recorded(program)]
        self.conditions = list(dict.fromkeys(ast.unparse(ast.parse(each)) for each in found))
        # Shapes are checked apart, and may be 1 where export says 2 if the model agrees.
        self.ranges = [f"{low} <= {text} <= {high}" for text, low, high in _ranges(program)]
        # All that a program checks. The runtime itself checks only a dynamic input's total size.
        self.on_runtime = [*_of_shapes(program), *self.conditions]

    def broken_by(self, inputs: Sequence[Any]) -> str | None:
        names = SYMPY_INTERP | dict(zip(self.names, inputs, strict=True))
        return next((each for each in self.conditions if not _holds(each, names)), None)

    def require(self, inputs: Sequence[Any]) -> None:
        if broken := self.broken_by(inputs):
            raise InputError(f"the model was exported only for inputs where {broken}")


def tests_of(buckets: Sequence[ExportedProgram]) -> list[str]:
    """For each of a method's programs, the guard that tells its sizes from the others'."""
    inputs = [list(filter(is_tensor, user_inputs(each))) for each in buckets]
    shapes = [[tuple(map(settled, shape_of(node))) for node in nodes] for nodes in inputs]
    varies = [len(set(map(str, column))) > 1 for column in zip(*shapes, strict=True)]
    return [
        " and ".join(
            f"{node.name}.shape[{dim}] == {size}"
            for node, shape, is_tested in zip(nodes, own, varies, strict=True)
            for dim, size in enumerate(shape if is_tested else ())
            if isinstance(size, int)
        )
        for nodes, own in zip(inputs, shapes, strict=True)
    ]


def _holds(condition: str, names: dict[str, Any]) -> bool:
    try:
        # The text is PyTorch's own or ours, and PyTorch runs its guards in the same way.
        return eval(_code(condition), names)
    except ZeroDivisionError:
        return False


@functools.lru_cache(1024)
def _code(condition: str) -> Any:
    return compile(condition, "<guard>", "eval")


def dynamic_sizes(program: ExportedProgram) -> Iterator[tuple[int, int | None, Any]]:
    """Each dynamic size's input, its dimension or None for a number, and its expression."""
    for position, node in enumerate(user_inputs(program)):
        sizes = enumerate(shape_of(node)) if is_tensor(node) else [(None, node.meta.get("val"))]
        for dim, size in sizes:
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                yield position, dim, size.node.expr


def _spelling(program: ExportedProgram, position: int, dim: int | None) -> str:
    return user_inputs(program)[position].name + ("" if dim is None else f".shape[{dim}]")


def _ranges(program: ExportedProgram) -> Iterator[tuple[str, Any, Any]]:
    for position, dim, expr in dynamic_sizes(program):
        declared = {
            s: program.range_constraints.get(s, ValueRanges.unknown_int())
            for s in expr.free_symbols
        }
        bounds = bound_sympy(expr, declared)
        if bounds.upper.is_Integer:
            yield (
                _spelling(program, position, dim),
                max(bounds.lower, int(dim is not None)),
                bounds.upper,
            )


def _of_shapes(program: ExportedProgram) -> Iterator[str]:
    for node in filter(is_tensor, user_inputs(program)):
        shape = list(map(settled, shape_of(node)))
        for dim, size in enumerate(() if is_static(shape) else shape):
            text = f"{node.name}.shape[{dim}]"
            if isinstance(size, int):
                yield f"{text} == {size}"
            else:
                low, high = allowed_range(size)
                yield f"{low} <= {text} <= {high}"


def _of_sizes(program: ExportedProgram) -> Iterator[str]:
    """Sizes that follow from others, and the checks on sizes that the graph holds."""
    spelt: dict[Any, Any] = {}
    for position, dim, expr in sorted(dynamic_sizes(program), key=lambda s: not s[2].is_Symbol):
        text = _spelling(program, position, dim)
        if expr.free_symbols <= spelt.keys():
            yield f"{text} == {PythonPrinter().doprint(expr.xreplace(spelt))}"
            continue
        # A derived dimension is `step * symbol + offset`.
        offset, term = expr.as_coeff_Add()
        step, symbol = term.as_coeff_Mul()
        spelt[symbol] = sympy.Symbol(text if expr.is_Symbol else f"(({text} - {offset}) // {step})")
        if step != 1:
            yield f"{text} % {step} == {offset % step}"
    numbers = [_spelling(program, at, None) for at, dim, _ in dynamic_sizes(program) if dim is None]
    yield from (f"{low} <= {n} <= {high}" for n, low, high in _ranges(program) if n in numbers)
    for node in program.graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        holds = getattr(arg(node), "meta", {}).get("val")
        if isinstance(holds, torch.SymBool) and set() < holds.node.expr.free_symbols <= set(spelt):
            yield PythonPrinter().doprint(holds.node.expr.xreplace(spelt))


def _recorded(program: ExportedProgram) -> Iterator[str]:
    """Export writes an input as `L['x'][0]`, by its place among `forward`'s arguments."""
    recorded = getattr(program, "_guards_code", None)
    if not recorded:
        return
    nodes, signature = user_inputs(program), program.module_call_graph[0].signature
    assert signature is not None
    args, kwargs = pytree.tree_unflatten(range(len(nodes)), signature.in_spec)
    arguments = dict(zip(signature.forward_arg_names or (), args, strict=False)) | kwargs
    spellings = {}
    for (first, *rest), position in pytree.tree_leaves_with_path(arguments):
        name, inner = first.key, re.escape(pytree.keystr(tuple(rest)))  # type: ignore[attr-defined]
        stem, _, number = name.rpartition("_")
        # It may be one of `*args` or of `**kwargs`.
        outer = rf"\['{name}'\]|\['{stem}'\]\[{number}\]"
        outer += rf"|\['\w+'\]\['{name}'\]" if name in kwargs and name not in stem else ""
        pattern = rf"L(?:(?:{outer}){inner}|\['flat_args'\]\[{position}\])(?!\[)"
        spellings[pattern] = nodes[position].name
    for text in recorded:
        for pattern, name in spellings.items():
            text = re.sub(pattern, name, text)
        if "L[" in text:
            raise InputError(f"export's guard {text} is about something other than the inputs")
        yield text.replace(".size()[", ".shape[")
