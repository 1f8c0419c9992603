"""Turns what the caller gave into exported programs that are fit to lower."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._sympy.numbers import int_oo

from lowerdeck import constants
from lowerdeck.errors import InputError, first_line
from lowerdeck.ir.nodes import is_tensor, parameters, shape_of
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.program import placeholders, user_inputs
from lowerdeck.ir.shapes import settled
from lowerdeck.ir.signature import size_range, split_arguments
from lowerdeck.util import limits

TRAINING_ADVICE = "call model.eval() before lowering or exporting it"


def export(model: Any, inputs: Any, keywords: Any, dynamic_shapes: Any) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError("dynamic_shapes applies to a module; this program is already exported")
        return model
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"the model must be an nn.Module or an ExportedProgram, not {type(model).__name__}"
        )
    if inputs is None and keywords is None:
        raise InputError("a module needs example inputs")
    args, kwargs = split_arguments(() if inputs is None else inputs)
    try:
        return torch.export.export(
            model, args, kwargs | dict(keywords or {}), dynamic_shapes=dynamic_shapes
        )
    except Exception as error:
        raise InputError(f"the model does not export: {first_line(error)}") from error


def check_lowerable(program: ExportedProgram, static_target: str | None) -> None:
    """`static_target` names the target, if it takes no dynamic shapes."""
    if (count := len(program.graph.nodes) - len(placeholders(program.graph))) > limits.MAX_OPS:
        raise InputError(f"the model has {count:,} ops, and the limit is {limits.MAX_OPS:,}")
    stored = [*program.state_dict.values(), *program.constants.values()]
    limits.require_size("the model", sum(getattr(data, "nbytes", 0) for data in stored))
    for node in program.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and _is_training(node):
            raise InputError(
                f"the model is in training mode, as {origin_of(node)} shows: {TRAINING_ADVICE}"
            )
    for node in filter(is_tensor, user_inputs(program)):
        for dim, size in enumerate(shape_of(node)):
            if static_target and not isinstance(settled(size), int):
                raise InputError(
                    f"{static_target} takes no dynamic shapes, and dimension {dim} of input "
                    f"{node.name} is dynamic: export the model with fixed sizes"
                )
            if isinstance(size, torch.SymInt) and size_range(size)[1] == int_oo:
                raise InputError(
                    f"dimension {dim} of input {node.name} has no upper bound, which memory "
                    "planning needs: export it with torch.export.Dim(..., max=N)"
                )
    for spec in program.graph_signature.input_specs:
        if spec.kind not in (*constants.CONSTANT_KINDS, InputKind.USER_INPUT):
            raise InputError(
                f"the program has a {spec.kind.name.lower()} input, which a .pte cannot hold"
            )
        if spec.kind != InputKind.USER_INPUT and not constants.stored_tensor(program, spec).is_cpu:
            raise InputError(f"{spec.target} is not on the CPU: call model.cpu() first")


def check_separate_state(programs: Mapping[str, ExportedProgram]) -> None:
    """The runtime gives each method its own buffers, so one cannot see another's writes."""
    users: dict[int, list[tuple[str, str, bool]]] = {}
    for method, program in programs.items():
        written = constants.mutated_targets(program)
        for spec in program.graph_signature.input_specs:
            if (
                spec.kind == InputKind.BUFFER
                and (data := constants.stored_tensor(program, spec)).numel()
            ):
                users.setdefault(data.data_ptr(), []).append(
                    (method, str(spec.target), spec.target in written)
                )
    for uses in users.values():
        methods = sorted({method for method, _, _ in uses})
        if len(methods) > 1 and any(writes for _, _, writes in uses):
            raise InputError(
                f"the methods {' and '.join(methods)} share the mutable buffer {uses[0][1]}, but "
                "each method of a .pte has its own copy: pass that state as an input and an output"
            )


def _is_training(node: torch.fx.Node) -> bool:
    names = [name for name, _, _ in parameters(node.target)]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    if given.get("training") or given.get("use_input_stats"):
        return given.get("running_mean") is not None
    return bool(given.get("train") and (given.get("p") or given.get("dropout"))) or bool(
        given.get("dropout_p")
    )
