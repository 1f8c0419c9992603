"""Has a model of bf16, fp16 or float64 compute in fp32, from which every target's formats start.

Inputs and outputs keep their types, with a cast at each. Weights and buffers become fp32.
"""

import operator
from collections.abc import Collection
from typing import Any

import torch
from networkx.utils import UnionFind
from torch import Tensor
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from lowerdeck import constants
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, dtype_of, is_random, is_tensor, leaves, map_nested
from lowerdeck.ir.origin import Origin, origin_of
from lowerdeck.ir.program import inputs_with_specs, results
from lowerdeck.ir.shapes import make_fake
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.passes.canonical.folding import fold_node

HALVES = (torch.float16, torch.bfloat16)
_CASTS = ("to", "_to_copy", "type_as")
_PRODUCTS = ("conv", "linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot")
_RECURRENT = ("lstm", "gru", "rnn_")
# What these give depends on the bits or the range of their operands' type.
_BOUND_TO_TYPE = (
    aten.view.dtype,
    aten.nextafter.default,
    aten.frexp.Tensor,
    aten.nan_to_num.default,
)
_NAMESPACES = ("aten", "prims", "torchao", "quantized_decomposed", "torchvision")


def has_other_floats(program: ExportedProgram, types: Collection[torch.dtype]) -> bool:
    return any(_types(node) & set(types) for node in program.graph.nodes)


def compute_in_fp32(editor: Editor, types: Collection[torch.dtype]) -> None:
    # Tables that a model makes for itself are to have the values that it was trained with.
    for node in list(editor.graph.nodes):
        if not node._erased:
            fold_node(editor, node)
        if not node._erased and node.target is aten._assert_tensor_metadata.default:
            editor.graph.erase_node(node)
    editor.remove_dead_code()
    _Retyping(editor, _chosen(editor, set(types))).run()


def _chosen(editor: Editor, types: set[torch.dtype]) -> set[Node]:
    """The values to retype. Those of one type that meet in an op go together, or not at all."""
    groups = UnionFind()
    for node in editor.graph.nodes:
        members = [each for each in (node, *node.all_input_nodes) if _types(each) & types]
        if members and node.op != "output" and not _is_cast(node):
            groups.union(*members)
        elif node in members:
            groups.union(node)
    return {node for group in groups.to_sets() if _gains(editor, group) for node in group}


def _gains(editor: Editor, group: set[Node]) -> bool:
    readers = {user for node in group for user in node.users}
    if all(user.op == "output" or _is_cast(user) for user in readers):
        return False  # Nothing computes with it: it is rounded on purpose.
    if not any(torch.float64 in _types(node) for node in group):
        return True
    # A stretch of float64 without a layer is there for its precision, and the host keeps that.
    ops = [node for node in readers if node.op == "call_function"]
    has_layer = any(_name(node).startswith(_PRODUCTS + _RECURRENT) for node in ops)
    data = (editor.constants[node] for node in group if node in editor.constants)
    return (
        has_layer and not any(treatment_of(n).keep_on_host for n in ops) and all(map(_fits, data))
    )


def _fits(data: Tensor) -> bool:
    size, limits = data.abs().nan_to_num(0, 0, 0), torch.finfo(torch.float32)
    return not size.any() or limits.tiny <= size.max().item() <= limits.max


class _Retyping:
    def __init__(self, editor: Editor, chosen: set[Node]) -> None:
        self._editor, self._chosen = editor, chosen
        self._was: dict[Node, torch.dtype] = {}  # the type that each fp32 value had
        self._casts: dict[tuple[Node, torch.dtype], Node] = {}

    def run(self) -> None:
        editor = self._editor
        for node, spec in inputs_with_specs(editor.program):
            if node in self._chosen and spec.kind != InputKind.USER_INPUT and node.users:
                self._store_wide(node, spec)
        for node in list(editor.graph.nodes):
            if node.op == "output":
                self._restore_results(node)
            elif node.op == "call_function" and _is_bound_to_type(node, self._chosen, self._was):
                for source in filter(self._was.__contains__, node.all_input_nodes):
                    node.replace_input_with(source, self._cast(source, self._was[source], node))
            elif node.op == "call_function":
                self._retype(node)

    def _store_wide(self, node: Node, spec: Any) -> None:
        editor = self._editor
        data = constants.stored_tensor(editor.program, spec).detach().float()
        if node in editor.constants:
            wide = editor.constant(data)
            node.replace_all_uses_with(wide)
            self._was[wide] = dtype_of(node)
        else:
            constants.store_of(editor.program, spec)[spec.target] = data
            self._set_type(node)

    def _retype(self, node: Node) -> None:
        for source in node.all_input_nodes:
            is_narrow = source in self._chosen and source not in self._was
            if is_narrow and is_tensor(source) and not _is_cast(node):
                node.replace_input_with(source, self._cast(source, torch.float32, node))
        if node in self._chosen:
            own = _types(node) & {*HALVES, torch.float64}
            node.args, node.kwargs = map_nested(
                lambda v: torch.float32 if isinstance(v, torch.dtype) and v in own else v,
                (node.args, node.kwargs),
            )
            self._set_type(node)
        if _is_cast(node):
            self._pin_cast(node)

    def _pin_cast(self, node: Node) -> None:
        """`type_as` would follow its other operand's type, which may have changed by itself."""
        if _name(node) == "type_as":
            node.target, node.args, node.kwargs = aten.to.dtype, (arg(node), dtype_of(node)), {}

    def _set_type(self, node: Node) -> None:
        def wide(value: Any) -> Any:
            if not isinstance(value, Tensor) or value.dtype not in (*HALVES, torch.float64):
                return value
            self._was[node] = value.dtype
            return make_fake(self._editor.fake_mode, value.shape, torch.float32, value.stride())

        node.meta["val"] = map_nested(wide, node.meta["val"])
        node.meta.pop("tensor_meta", None)

    def _restore_results(self, output: Node) -> None:
        program = self._editor.program
        state = {spec.target: node for node, spec in inputs_with_specs(program)}
        returned = results(program.graph)
        for index, spec in enumerate(program.graph_signature.output_specs):
            value = returned[index]
            if spec.kind == OutputKind.BUFFER_MUTATION:
                returned[index] = self._cast(value, dtype_of(state[spec.target]), output)
            elif isinstance(value, Node) and value in self._was:
                returned[index] = self._cast(value, self._was[value], output)
        output.args = (tuple(returned),)

    def _cast(self, source: Node, dtype: torch.dtype, user: Node) -> Node:
        if dtype_of(source) == dtype:
            return source
        if (source, dtype) not in self._casts:
            editor, value = self._editor, source.meta["val"]
            with editor.graph.inserting_before(user):
                node = editor.graph.call_function(
                    aten._to_copy.default, (source,), {"dtype": dtype}
                )
            node.meta["val"] = make_fake(editor.fake_mode, value.shape, dtype, _dense(value))
            like = origin_of(source if user.op == "output" else user)
            node.meta["origin"] = Origin(node.name, str(node.target), like.stack_trace)
            self._casts[source, dtype] = node
        return self._casts[source, dtype]


def _dense(value: Tensor) -> Any:
    """The strides that a cast gives its result."""
    return torch.empty_like(value).stride()


def _is_bound_to_type(node: Node, chosen: set[Node], retyped: Collection[Node]) -> bool:
    if node.target is operator.getitem:
        return arg(node) in chosen and arg(node) not in retyped
    op, near = node.target, (node, *node.all_input_nodes)
    if not isinstance(op, OpOverload) or op.namespace not in _NAMESPACES or op in _BOUND_TO_TYPE:
        return True
    is_dice_roll = is_random(op) and not _name(node).startswith(("scaled_dot", "drop", *_RECURRENT))
    return is_dice_roll or any(dtype.is_complex for each in near for dtype in _types(each))


def _is_cast(node: Node) -> bool:
    return _name(node) in _CASTS


def _name(node: Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def _types(node: Node) -> set[torch.dtype]:
    return {value.dtype for value in leaves(node.meta.get("val")) if isinstance(value, Tensor)}
