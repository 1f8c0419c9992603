"""Refuses an exported program that no .pte can hold."""

import math

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._sympy.numbers import int_oo

from lowerdeck import constants
from lowerdeck.errors import InputError
from lowerdeck.ir.nodes import is_composite, is_tensor, parameters, shape_of
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.program import inputs_with_specs, placeholders, user_inputs
from lowerdeck.ir.shapes import settled
from lowerdeck.ir.signature import size_range
from lowerdeck.util import limits

TRAINING_ADVICE = "call model.eval() before lowering or exporting it"
BUFFER_ADVICE = "only buffers are exported as state, so register it with self.register_buffer"


def check_lowerable(
    program: ExportedProgram, static_target: str | None, takes_buckets: bool
) -> None:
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
        if is_tensor(node) and node.meta["val"].dtype is torch.complex32:
            raise InputError(f"{origin_of(node)} gives complex32, which the runtime cannot compute")
    for node in filter(is_tensor, user_inputs(program)):
        for dim, size in enumerate(shape_of(node)):
            if static_target and not isinstance(settled(size), int):
                way = "list its sizes with buckets" if takes_buckets else "give each size a method"
                raise InputError(
                    f"{static_target} takes no dynamic shapes, and dimension {dim} of input "
                    f"{node.name} is dynamic: {way}, or give it one size"
                )
            if isinstance(size, torch.SymInt) and size_range(size)[1] == int_oo:
                raise InputError(
                    f"dimension {dim} of input {node.name} has no upper bound, which memory "
                    "planning needs: export it with torch.export.Dim(..., max=N)"
                )
        largest = [
            int(size_range(n)[1] if isinstance(n, torch.SymInt) else n) for n in shape_of(node)
        ]
        size = math.prod(largest) * node.meta["val"].element_size()
        limits.require_plannable(f"input {node.name}", largest, size)
    for node, spec in inputs_with_specs(program):
        if spec.kind == InputKind.CONSTANT_TENSOR and _is_written(node):
            raise InputError(f"the model writes to self.{spec.target}: {BUFFER_ADVICE}")
        if spec.kind not in (*constants.CONSTANT_KINDS, InputKind.USER_INPUT):
            raise InputError(
                f"the program has a {spec.kind.name.lower()} input, which a .pte cannot hold"
            )
        if spec.kind != InputKind.USER_INPUT and not constants.stored_tensor(program, spec).is_cpu:
            raise InputError(f"{spec.target} is not on the CPU: call model.cpu() first")


def _is_written(node: torch.fx.Node) -> bool:
    """Whether an op writes to the value in place, or to a view of it."""
    for user in node.users:
        op, is_first = user.target, user.args[:1] == (node,)
        if is_first and isinstance(op, torch._ops.OpOverload):
            changes_data = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
            if changes_data or (op.is_view and not is_composite(op) and _is_written(user)):
                return True
    return False


def _is_training(node: torch.fx.Node) -> bool:
    names = [name for name, _, _ in parameters(node.target)]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    if given.get("training") or given.get("use_input_stats"):
        return given.get("running_mean") is not None
    return bool(given.get("train") and (given.get("p") or given.get("dropout"))) or bool(
        given.get("dropout_p")
    )
