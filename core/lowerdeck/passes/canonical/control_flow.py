"""Turns PyTorch's control-flow ops, whose bodies are graphs apart, into regions of one graph."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from lowerdeck.errors import UnsupportedError
from lowerdeck.ir import regions
from lowerdeck.ir.editor import INHERITED
from lowerdeck.ir.loops import TOKEN
from lowerdeck.ir.nodes import aten, is_tensor, leaves, op_name
from lowerdeck.ir.origin import describe
from lowerdeck.ir.program import sync_signature
from lowerdeck.ir.shapes import TensorType, fake_mode_of, make_val, type_of
from lowerdeck.passes.canonical.blocks import inline_idle_blocks

_higher = torch.ops.higher_order


def inline_control_flow(program: ExportedProgram) -> None:
    module = program.graph_module
    if not any(isinstance(each, GraphModule) for each in module.children()):
        return
    while waiting := [node for node in module.graph.nodes if node.target in _WRITERS]:
        for node in waiting:
            with module.graph.inserting_before(node):
                found = _WRITERS[node.target](_Inliner(module, node), *node.args)
            for user in list(node.users):
                user.replace_all_uses_with(found[user.args[1]])
                module.graph.erase_node(user)
            holders = [each for each in node.all_input_nodes if each.op == "get_attr"]
            module.graph.erase_node(node)
            for holder in (each for each in holders if not each.users):
                module.graph.erase_node(holder)
        inline_idle_blocks(module)
    read = {str(node.target) for node in module.graph.find_nodes(op="get_attr")}
    for name in [name for name, x in module.named_children() if isinstance(x, GraphModule)]:
        if name not in read:
            delattr(module, name)
    sync_signature(program)


class _Inliner:
    """Writes the nodes that replace one op, at the graph's insertion point."""

    def __init__(self, module: GraphModule, whole: Node) -> None:
        self._module, self._graph, self._whole = module, module.graph, whole
        self._mode, self._outer = fake_mode_of(module.graph), whole.meta.get(regions.REGION)
        self._region = self._outer
        self._types = [type_of(value) for value in leaves(whole.meta["val"])]

    def cond(self, test: Any, then: Node, otherwise: Node, operands: Sequence[Any]) -> list[Node]:
        arguments, passed = list[Any](), list(filter(is_tensor, operands))
        for taken_if, body in ((True, then), (False, otherwise)):
            token, *inside = self._open(regions.branch, (test, taken_if, passed, False), passed)
            arguments += [token, self._copy(body, _with_numbers(operands, inside))]
        return self._close(regions.merge, arguments)

    def while_loop(self, test: Node, body: Node, first: Any, fixed: Any) -> list[Node]:
        if not all(map(is_tensor, first)):
            raise UnsupportedError(
                f"{describe(self._whole)} carries a number, which has to be a tensor: "
                "use torch.tensor(0)"
            )
        token, inside = self._loop(self._copy(test, [*first, *fixed])[0], first, [], fixed)
        following = self._copy(body, inside)
        (again,) = self._copy(test, [*following, *inside[len(first) :]])
        return self._close(regions.end_loop, (token, again, following, []))

    def scan(self, body: Node, first: Any, rows: Any, fixed: Any) -> list[Node]:
        token, inside = self._loop(None, first, rows, fixed)
        found = self._copy(body, inside)
        arguments = (token, None, found[: len(first)], found[len(first) :])
        return self._close(regions.end_loop, arguments)

    def map_rows(self, body: Node, rows: Any, fixed: Any) -> list[Node]:
        return self.scan(body, [], rows, fixed)

    def associative_scan(self, body: Node, rows: Any, fixed: Any) -> list[Node]:
        """In order, which takes least work. What is made of the first row and itself is dropped."""
        count = len(rows)
        first = [self._call(aten.select.int, (x, 0, 0), _row_of(x)) for x in rows]
        has_begun = self._call(aten.full.default, ([], False), TOKEN, dtype=torch.bool)
        token, inside = self._loop(None, [has_begun, *first], rows, fixed)
        found = self._copy(body, inside[1:])
        following = [
            self._call(aten.where.self, (inside[0], new, row), type_of(row.meta["val"]))
            for new, row in zip(found, inside[1 + count :], strict=False)
        ]
        begun = self._call(aten.full.default, ([], True), TOKEN, dtype=torch.bool)
        self._types = [TOKEN, *map(_row_of, rows), *self._types]
        closed = self._close(regions.end_loop, (token, None, [begun, *following], following))
        return closed[1 + count :]

    def _loop(self, test: Any, first: Any, rows: Any, fixed: Any) -> tuple[Node, list[Any]]:
        passed, count = list(filter(is_tensor, fixed)), len(first) + len(rows)
        likes = [*first, *map(_row_of, rows), *passed]
        token, *inside = self._open(regions.loop, (test, [*first], [*rows], passed), likes)
        return token, [*inside[:count], *_with_numbers(fixed, inside[count:])]

    def _open(self, op: Any, arguments: Any, likes: Sequence[Any]) -> list[Node]:
        types = [type_of(x.meta["val"]) if isinstance(x, Node) else x for x in likes]
        found = self._marker(op, arguments, [TOKEN, *types])
        self._region = found[0].args[0].name  # type: ignore[union-attr]
        return found

    def _close(self, op: Any, arguments: Any) -> list[Node]:
        return self._marker(op, arguments, self._types)

    def _marker(self, op: Any, arguments: Any, types: Sequence[Any]) -> list[Node]:
        self._region = self._outer
        node = self._call(op, arguments, types)
        node.meta["piece_of"] = op_name(op), op_name(self._whole.target)
        return [self._call(operator.getitem, (node, at), each) for at, each in enumerate(types)]

    def _call(self, op: Any, arguments: Any, result: Any, **keywords: Any) -> Node:
        node, like = self._graph.call_function(op, tuple(arguments), keywords), self._whole.meta
        node.meta = {name: like[name] for name in INHERITED if name in like}
        node.meta |= {"val": make_val(self._mode, result), regions.REGION: self._region}
        return node

    def _copy(self, holder: Node, inputs: Sequence[Any]) -> list[Any]:
        """The bodies are shared with the user's program, so they are read and never changed."""
        body = operator.attrgetter(str(holder.target))(self._module)
        values = dict(zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True))
        given, returned = set(values), leaves(self._graph.graph_copy(body.graph, values))
        for inner in (each for each in values if each not in given):
            meta = values[inner].meta
            meta[regions.REGION] = self._region
            # Export does not always say which module a body's op is in.
            meta["nn_module_stack"] = meta.get("nn_module_stack") or self._whole.meta.get(
                "nn_module_stack"
            )
            if inner.op == "get_attr":
                values[inner].target = name = f"{holder.target}_{inner.target}"
                setattr(self._module, name, operator.attrgetter(str(inner.target))(body))
        return returned


def _row_of(node: Node) -> TensorType:
    shape, dtype = type_of(node.meta["val"])
    return TensorType(shape[1:], dtype)


def _with_numbers(operands: Sequence[Any], tensors: Sequence[Node]) -> list[Any]:
    inside = iter(tensors)
    return [next(inside) if is_tensor(each) else each for each in operands]


_WRITERS: dict[Any, Any] = {
    _higher.cond: _Inliner.cond,
    _higher.while_loop: _Inliner.while_loop,
    _higher.scan: _Inliner.scan,
    _higher.map_impl: _Inliner.map_rows,
    _higher.associative_scan: _Inliner.associative_scan,
}
