"""Carries programs between ATen ops, which our passes edit, and ExecuTorch's edge ops."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from lowerdeck.errors import InputError, PassError, Refusal
from lowerdeck.forms.elementwise import cast
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import aten, find_op, is_composite, op_name, rank_of
from lowerdeck.ir.program import copy_program, inputs_with_specs
from lowerdeck.ir.tracer import Function, Tracer, emit, from_pytorch

Edit = Callable[[ExportedProgram], ExportedProgram]
# The edge dialect has ops of its own, in `dim_order_ops`, for those that take a memory format.
_WITH_DIM_ORDER = {
    aten._to_copy.default: "_to_dim_order_copy",
    aten.clone.default: "_clone_dim_order",
    aten.empty.memory_format: "_empty_dim_order",
}
_WITH_MEMORY_FORMAT = {f"dim_order_ops.{edge}.default": op for op, edge in _WITH_DIM_ORDER.items()}
_MODEL_OP = "lowerdeck_model_op"


def graph_modules(module: GraphModule) -> list[GraphModule]:
    """The module, and the bodies of its control flow."""
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def _calls(program: ExportedProgram) -> Iterator[Node]:
    for module in graph_modules(program.graph_module):
        yield from (node for node in module.graph.nodes if node.op == "call_function")


def _aten_op(target: Any) -> Any:
    return target._op if type(target).__name__ == "EdgeOpOverload" else target


def is_edge(program: ExportedProgram) -> bool:
    return program.dialect == "EDGE" or any(
        _aten_op(node.target) is not node.target for node in _calls(program)
    )


def edge_copy(program: ExportedProgram) -> ExportedProgram:
    """What a pass is given in ExecuTorch's own flow. `from_edge_copy` is the way back."""
    from executorch.exir import EdgeCompileConfig, to_edge

    copy = copy_program(program)
    for node in copy.graph.nodes:
        # Each piece of a decomposed op inherits this field.
        node.meta["custom"] = {**node.meta.get("custom", {}), _MODEL_OP: op_name(node.target)}
    with warnings.catch_warnings(action="ignore"):
        config = EdgeCompileConfig(_check_ir_validity=False)
        edge = to_edge(copy, compile_config=config).exported_program()
    for node in edge.graph.nodes:
        custom = node.meta["custom"] = dict(node.meta.get("custom", {}))
        if whole := custom.pop(_MODEL_OP, None):
            op = _aten_op(node.target)
            node.meta["piece_of"] = op_name(_WITH_MEMORY_FORMAT.get(op_name(op), op)), whole
    return edge


def from_edge_copy(edge: ExportedProgram) -> ExportedProgram:
    _to_aten_ops(edge, keep_dim_orders=False)
    return edge


def aten_copy(program: ExportedProgram) -> ExportedProgram:
    """A copy in ATen ops of a program in either dialect, which is left as it is."""
    copy = copy_program(program)
    for name, body in list(copy.graph_module.named_children()):
        if isinstance(body, GraphModule):
            setattr(copy.graph_module, name, deepcopy(body))
    return from_edge_copy(copy)


def _to_aten_ops(program: ExportedProgram, keep_dim_orders: bool) -> None:
    """With `keep_dim_orders`, an op that reads or gives another order than the plain one stays."""
    for node in _calls(program):
        node.target = _aten_op(node.target)
        if plain := _WITH_MEMORY_FORMAT.get(op_name(node.target)):
            order: Any = node.kwargs.get("dim_order") or []
            gives_plain = list(order) == sorted(order)
            values = [each.meta.get("val") for each in node.all_input_nodes]
            reads_plain = all(v.is_contiguous() for v in values if isinstance(v, Tensor))
            if (gives_plain and reads_plain) or not keep_dim_orders:
                node.target = plain
                options = {k: v for k, v in node.kwargs.items() if k != "dim_order"}
                if node.target is aten.clone.default:
                    options.pop("non_blocking", None)
                layout = torch.contiguous_format if gives_plain else torch.channels_last
                node.kwargs = options | {"memory_format": layout}


def keeps_dialect(edit: Edit) -> Edit:
    """Lets a pass for ATen ops take an edge program, and leave it a valid one."""

    @functools.wraps(edit)
    def in_either_dialect(program: ExportedProgram) -> ExportedProgram:
        if not isinstance(program, ExportedProgram):
            raise InputError(
                f"{edit.__name__} takes an ExportedProgram, not {type(program).__name__}; "
                "in ExecuTorch's `transform`, put it in a lowerdeck.PassManager"
            )
        if not is_edge(program):
            return edit(program)
        present = {_aten_op(node.target) for node in _calls(program)}
        _to_aten_ops(program, keep_dim_orders=True)
        try:
            return edit(program)
        finally:
            _to_edge_ops(program, present)

    return in_either_dialect


class _CoreForms(dict):
    """Tracer forms for the ops that the edge dialect lacks. Those `present` before are fine too."""

    def __init__(self, present: Collection[Any]) -> None:
        self._present = present

    def get(self, op: Any, default: Any = None) -> Function | None:
        if op in _CORE_FORMS:
            return None if op in self._present else _CORE_FORMS[op]
        if op.is_view:
            name = f"{op.overloadpacket.__name__}_copy"
            if copying := find_op(op.namespace, name, op._overloadname):
                return functools.partial(emit, copying)
        if op in self._present or op.namespace != "aten" or _is_core(op):
            return functools.partial(_with_tensor_operands, op)
        decomposition = _decompositions().get(op) or (op.decompose if is_composite(op) else None)
        return from_pytorch(decomposition) if decomposition else functools.partial(emit, op)

    def lacks(self, op: Any) -> bool:
        if not isinstance(op, OpOverload) or op.namespace != "aten" or op in self._present:
            return False
        return op.is_view or not _is_core(op)


def _is_core(op: OpOverload) -> bool:
    return torch.Tag.core in op.tags or torch.Tag.view_copy in op.tags


@functools.cache
def _decompositions() -> dict[Any, Function]:
    return dict(core_aten_decompositions().materialize())


def _with_tensor_operands(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """An edge op takes no number in a tensor's place."""
    tensor = next((each for each in args if isinstance(each, Tensor)), torch.empty(0))
    operands = [
        cast(value, torch.result_type(tensor, value))
        if isinstance(formal.type, torch.TensorType) and isinstance(value, int | float)
        else value
        for formal, value in zip(op._schema.arguments, args, strict=False)
    ]
    return emit(op, *operands, **kwargs)


def _view(x: Tensor, shape: list[Any]) -> Tensor:
    return emit(aten.view_copy.default, x, shape)


def _batch_norm(x: Tensor, w: Any, b: Any, mean: Any, var: Any, training: bool, *rest: Any) -> Any:
    """The canonical one never trains."""
    return aten._native_batch_norm_legit_no_training.default(x, w, b, mean, var, *rest[:2])[0]


_CORE_FORMS: dict[Any, Function] = {
    aten.reshape.default: _view,
    aten._unsafe_view.default: _view,
    aten.batch_norm.default: _batch_norm,
}


def _to_edge_ops(program: ExportedProgram, present: Collection[Any]) -> None:
    """Node by node, since a retrace would lose delegates, tags and the ops that were preserved."""
    from executorch.exir.passes.replace_aten_with_edge_pass import (
        aten_to_edge,
        should_lower_to_edge,
    )

    editor, forms = Editor(program), _CoreForms(present)
    tracer = Tracer(editor, forms)
    for node in [node for node in editor.graph.nodes if forms.lacks(node.target)]:
        try:
            result, _ = tracer.expand(node, forms.get(node.target), fold=False)  # type: ignore[arg-type]
        except Refusal as refusal:
            raise PassError(f"{op_name(node.target)} has no edge form: {refusal}") from None
        editor.replace(node, result)
    editor.finish()
    for node, spec in inputs_with_specs(program):
        data = program.constants.get(spec.target)
        if isinstance(data, Tensor) and node.meta["val"].is_contiguous():
            program.constants[spec.target] = data.contiguous()
    uses_dim_order = getattr(program.verifier(), "use_dim_order", False)
    for node in _calls(program):
        if uses_dim_order and node.target in _WITH_DIM_ORDER:
            options = {k: v for k, v in node.kwargs.items() if k != "memory_format"}
            node.target = getattr(torch.ops.dim_order_ops, _WITH_DIM_ORDER[node.target]).default
            node.kwargs = options | {"dim_order": list(range(rank_of(node)))}
        if should_lower_to_edge(node.target):
            node.target = aten_to_edge(node.target)
    for module in graph_modules(program.graph_module):
        module.recompile()
