"""Exports the user's module, and keeps the module at hand for checks."""

import contextlib
import copy
import io
import operator
import re
import traceback
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck import constants
from lowerdeck.errors import InputError
from lowerdeck.frontend.checkpoints import use_affine_weights, with_plain_tensors
from lowerdeck.frontend.dims import export_over_ranges
from lowerdeck.frontend.fake_quantize import with_fixed_scales
from lowerdeck.ir.eager import Snapshot
from lowerdeck.ir.guards import dynamic_sizes
from lowerdeck.ir.nodes import shape_of
from lowerdeck.ir.origin import LIBRARIES
from lowerdeck.ir.program import user_inputs
from lowerdeck.ir.shapes import example_size, fake_mode_of
from lowerdeck.ir.signature import split_arguments
from lowerdeck.ir.stand_ins import exportable

_DEBUGGING_HINT = re.compile(r"(For (more|extended|C\+\+) |The error above occurred).*")
_MOST_LINES, _LONGEST_LINE = 10, 400
_modules: "weakref.WeakKeyDictionary[ExportedProgram, Snapshot]" = weakref.WeakKeyDictionary()
_shapes: "weakref.WeakKeyDictionary[ExportedProgram, Any]" = weakref.WeakKeyDictionary()


def export(model: Any, inputs: Any, keywords: Any, dynamic_shapes: Any) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError("dynamic_shapes applies to a module; this program is already exported")
        require_distinct_examples(model)
        program = with_plain_tensors(model)
        if model in _modules:
            _modules[program] = _modules[model]
        return program
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"the model must be an nn.Module or an ExportedProgram, not {type(model).__name__}"
        )
    args, kwargs = arguments_of(inputs, keywords)
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
    # Export would take one tensor given twice for one input.
    args, kwargs = pytree.tree_map_only(torch.Tensor, _own_copy, (args, kwargs))
    model = with_fixed_scales(model)
    snapshot = Snapshot(model)
    with _watched(snapshot), exportable(), warnings.catch_warnings():
        # Whether such an attribute matters is found out by calling the model.
        warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
        use_affine_weights(model)
        try:
            program = _traced(model, args, kwargs, dynamic_shapes)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the model does not export: {_explanation(error)}") from error
    program = with_plain_tensors(program)
    _modules[program], _shapes[program] = snapshot, dynamic_shapes
    return program


def _traced(*request: Any) -> ExportedProgram:
    """Autograd refuses some loops. Without it, some layers turn to fused ops, so it goes first."""
    try:
        return export_over_ranges(*request)
    except RuntimeError as error:
        if not re.search("Autograd|grad_fn", str(error)):
            raise
    with torch.no_grad():
        return export_over_ranges(*request)


def arguments_of(inputs: Any, keywords: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if inputs is None and keywords is None:
        raise InputError("a module needs example inputs")
    args, kwargs = split_arguments(() if inputs is None else inputs)
    return args, kwargs | dict(keywords or {})


def shapes_of(program: ExportedProgram) -> Any:
    """Its `dynamic_shapes`, if `export` here made the program."""
    return _shapes.get(program)


def require_distinct_examples(program: ExportedProgram) -> None:
    """Export takes one tensor that is given twice for one input, and reads it in both places."""
    first: dict[int, str] = {}
    given = pytree.tree_leaves(program.example_inputs or ())
    for node, value in zip(user_inputs(program), given, strict=False):
        if isinstance(value, torch.Tensor) and first.setdefault(id(value), node.name) != node.name:
            raise InputError(
                f"one tensor was the example for both {first[id(value)]} and {node.name}, so "
                "export took them for one input: export the model again with a clone for each"
            )


def module_of(program: ExportedProgram) -> Snapshot | None:
    """The module, if `export` here made the program."""
    return _modules.get(program)


def saved_and_loaded(program: ExportedProgram) -> ExportedProgram:
    """What a .pt2 file keeps of a program made by `export`. It is still held to its module."""
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    _modules[loaded] = _modules[program]
    return loaded


def _own_copy(value: torch.Tensor) -> torch.Tensor:
    clone = value.detach().clone()
    vars(clone).update(vars(value))  # `mark_dynamic` leaves its marks there.
    return clone


@contextlib.contextmanager
def _watched(snapshot: Snapshot) -> Iterator[None]:
    """Notes which plain attributes a call assigns. The user's module does not keep them."""
    before: dict[str, list[Any]] = {}

    def compare(*_: Any) -> None:
        for name, now in snapshot.plain_attributes().items():
            old = before.get(name)
            if old is None or len(old) != len(now) or any(map(operator.is_not, old, now)):
                snapshot.assigned.append(name)

    def follow_buffers(*_: Any) -> None:
        """Export swaps the buffers for its own, and would take their other names for constants."""
        for holder, name, path in aliases:
            setattr(holder, name, module.get_buffer(path))

    with snapshot.copied(own_tensors=False).in_place() as module:
        aliases = snapshot.buffer_aliases()
        module.register_forward_pre_hook(follow_buffers)
        module.register_forward_pre_hook(lambda *_: before.update(snapshot.plain_attributes()))
        module.register_forward_hook(compare)
        yield


def _explanation(error: Exception) -> str:
    """Export's advice comes after its first line, among hints on how to debug export itself."""
    lines = [line.rstrip() for line in str(error).strip().splitlines() if line.strip()]
    told = [
        text for line in lines if (text := _DEBUGGING_HINT.sub("", line)[:_LONGEST_LINE].strip())
    ]
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(LIBRARIES)]
    where = [f"(at {frame.filename}:{frame.lineno}: {frame.line})" for frame in own[-1:]]
    return " ".join([f"{type(error).__name__}: {''.join(told[:1])}", *told[1:_MOST_LINES], *where])


def with_first_state(source: ExportedProgram, working: ExportedProgram) -> ExportedProgram:
    """Gives both programs their own copies of the buffers that the user's calls may write to."""
    names = constants.mutated_targets(working)
    clone, module = copy.copy(source), module_of(source)
    clone._state_dict, clone._constants = dict(source.state_dict), dict(source.constants)
    for store in (clone.state_dict, clone.constants):
        for name in names & store.keys():
            if module:
                module.keep_values([store[name]])
            store[name] = copy.deepcopy(store[name])
            for other in (working.state_dict, working.constants):
                other.update({name: store[name]} if name in other else {})
    return clone


def restore_size_facts(program: ExportedProgram) -> None:
    """Loading a .pt2 forgets that sizes count as 2 or more, and the example of `n` in `2 * n`."""
    for position, dim, size in dynamic_sizes(program):
        environment = fake_mode_of(program.graph).shape_env
        assert environment is not None
        bounds, (symbol, *_) = environment.var_to_range.get(size), size.free_symbols
        if size is symbol and dim is not None and bounds and bounds.lower < 2 <= bounds.upper:
            environment.constrain_symbol_range(symbol, 2, bounds.upper)
        if symbol not in environment.backed_var_to_val and dim is not None:
            example = example_size(shape_of(user_inputs(program)[position])[dim])
            environment.backed_var_to_val[symbol] = sympy.solve(size - example, symbol)[0] // 1
