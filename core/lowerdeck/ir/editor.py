"""Edits a program's graph in place, in time that does not grow with the graph."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

from lowerdeck import constants
from lowerdeck.ir.nodes import aten, dtype_of, leaves, map_nested, shape_of
from lowerdeck.ir.origin import key_of, origin_of
from lowerdeck.ir.program import inputs_with_specs, sync_signature
from lowerdeck.ir.regions import REGION
from lowerdeck.ir.shapes import Shape, TensorType, fake_mode_of, is_static, make_val
from lowerdeck.ir.sizes import size_node
from lowerdeck.ir.type_memo import TypeMemo

INHERITED = ("stack_trace", "nn_module_stack", "torch_fn", "source_fn_stack", "custom", REGION)


class Editor:
    """Adds and replaces the nodes of a program without mutation. Call `finish` after editing."""

    def __init__(self, program: ExportedProgram, like: "Editor | None" = None) -> None:
        """`like` is the editor whose values are to be rebuilt in this program."""
        self.program, self.graph = program, program.graph
        self.fake_mode: FakeTensorMode = like.fake_mode if like else fake_mode_of(self.graph)
        written = constants.mutated_targets(program)
        self.constants: dict[Node, torch.Tensor] = {
            node: constants.stored_tensor(program, spec).detach()
            for node, spec in inputs_with_specs(program)
            if spec.kind in constants.CONSTANT_KINDS and spec.target not in written
        }
        self._holders = {id(data): node for node, data in self.constants.items()}
        self._scalars: dict[Any, Node] = {}
        self.types = TypeMemo(self.fake_mode)
        self.dynamic: bool = (
            like.dynamic
            if like
            else any(
                isinstance(value, torch.types.py_sym_types)
                or (isinstance(value, torch.Tensor) and not is_static(value.shape))
                for node in self.graph.nodes
                if node not in self.constants
                for value in leaves(node.meta.get("val"))
            )
        )

    def constant(self, data: torch.Tensor) -> Node:
        """The placeholder that holds `data`, made if there is none."""
        if id(data) in self._holders:
            return self._holders[id(data)]
        scalar = (data.shape, data.dtype, repr(data.item())) if data.numel() == 1 else None
        if scalar in self._scalars:
            return self._scalars[scalar]
        with self.graph.inserting_before(None):
            node = self.graph.placeholder("c_lowered")
        target = node.name
        while target in self.program.constants or target in self.program.state_dict:
            target += "_"
        node.meta["val"] = make_val(self.fake_mode, TensorType(tuple(data.shape), data.dtype))
        spec = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(""), target)
        constants.register(self.program, node, spec, data, 0)
        self.constants[node], self._holders[id(data)] = data, node
        if scalar:
            self._scalars[scalar] = node
        return node

    def call(self, op: Any, args: Any, kwargs: Any, like: Node, result: Any = None) -> Node:
        """A node at the insertion point that stands for a part of `like`.

        Tensors among the arguments become constants. `result` saves inferring the node's type.
        """
        if result is None:
            values = map_nested(
                lambda v: v.meta["val"] if isinstance(v, Node) else v, (args, kwargs)
            )
            result = self.types.infer(op, *values)
        args, kwargs = map_nested(self.operand, (tuple(args), kwargs))
        node = self.graph.create_node("call_function", op, args, kwargs, name=_stem(op))
        node.meta = {name: like.meta[name] for name in INHERITED if name in like.meta}
        node.meta["origin"] = origin_of(like)
        node.meta["val"] = self.types.val_for(result)
        return node

    def operand(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.constant(value)
        if isinstance(value, torch.types.py_sym_types):
            return size_node(self.graph, value)
        return value

    def permute(self, source: Node, order: Sequence[int], like: Node) -> Node:
        if list(order) == sorted(order):
            return source
        shape = shape_of(source)
        result = TensorType(tuple(shape[axis] for axis in order), dtype_of(source))
        return self.call(aten.permute.default, (source, list(order)), {}, like, result)

    def reshape(self, source: Node, shape: Shape, like: Node) -> Node:
        if is_static(shape) and tuple(shape) == tuple(map(_static_or_none, shape_of(source))):
            return source
        result = TensorType(tuple(shape), dtype_of(source))
        return self.call(aten.reshape.default, (source, list(shape)), {}, like, result)

    def retype(self, node: Node, shape: Shape) -> None:
        node.meta["val"] = self.types.val_for(TensorType(tuple(shape), dtype_of(node)))
        node.meta.pop("tensor_meta", None)

    def replace(self, node: Node, result: Any) -> None:
        """Give the users of `node` another value, or one value for each output, and erase it."""
        if isinstance(result, list | tuple):
            for user in list(node.users):
                assert user.target is operator.getitem
                self.replace(user, result[user.args[1]])  # type: ignore[index]
        elif isinstance(result, Node):
            result.meta.setdefault("key", key_of(node))
            node.replace_all_uses_with(result)
        else:
            for user in list(node.users):
                user.args, user.kwargs = map_nested(
                    lambda value: result if value is node else value, (user.args, user.kwargs)
                )
        self.graph.erase_node(node)

    def erase_unused(self, node: Node) -> None:
        """Erase `node` if nothing uses it, and then whatever only it used."""
        stack = [node]
        while stack:
            top = stack.pop()
            if top.op == "call_function" and not top.users and not top._erased:
                stack += top.all_input_nodes
                self.graph.erase_node(top)

    def remove_dead_code(self) -> None:
        for node in reversed(self.graph.nodes):
            if node.op in ("call_function", "get_attr") and not node.users:
                schema = getattr(node.target, "_schema", None)
                # An op that returns nothing is there for its effect.
                if schema is None or (schema.returns and not schema.is_mutable):
                    self.graph.erase_node(node)

    def set_operand(self, node: Node, position: int, data: torch.Tensor) -> None:
        """Give a node another constant. The old one's memory is free at once, if it is unused."""
        old = node.args[position]
        node.update_arg(position, self.constant(data))
        if isinstance(old, Node) and old in self.constants and not old.users:
            self._release([old])

    def _release(self, unused: list[Node]) -> None:
        constants.unregister(self.program, {node.name for node in unused})
        for node in unused:
            self._holders.pop(id(self.constants.pop(node)), None)
            self.graph.erase_node(node)
        self._scalars = {key: node for key, node in self._scalars.items() if not node._erased}

    def finish(self) -> ExportedProgram:
        """Drop what is no longer used, and bring the signature and the code up to date."""
        self.remove_dead_code()
        self._release([node for node in self.constants if not node.users])
        sync_signature(self.program)
        self.program.graph_module.recompile()
        return self.program


def _stem(op: Any) -> str:
    return op.__name__.split(".")[0].strip("_")


def _static_or_none(size: Any) -> int | None:
    return size if isinstance(size, int) else None
