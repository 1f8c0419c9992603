"""Turns the nodes of a host graph into instructions: calls, arithmetic on sizes, and jumps."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from lowerdeck.errors import LoweringError
from lowerdeck.ir.nodes import arg, aten, is_size, is_tensor, map_nested, op_name, rank_of
from lowerdeck.ir.program import placeholders, results
from lowerdeck.ir.shapes import is_static
from lowerdeck.pte import calls
from lowerdeck.pte.assembler import Assembler, Ref
from lowerdeck.pte.strips import StripWriter

_higher = torch.ops.higher_order
_INTS, _SLICE = torch.ListType.ofInts(), aten.slice_copy.Tensor


class DebugInfo(NamedTuple):
    """What a call was made for, which profiles need and the file does not hold."""

    handles: list[int]  # the debug handles of the model's ops
    backend_id: str | None = None  # of a delegate
    output_count: int = 1


class GraphWriter:
    """Writes one graph: a method's, or the body of a control-flow op, in line."""

    def __init__(self, code: Assembler, module: GraphModule, debug: dict[int, DebugInfo]) -> None:
        """`debug` gets an entry for each call, by its position."""
        self._code, self._module, self._debug = code, module, debug
        self.values: dict[Node, Any] = {}
        # The nodes whose result has to be a tensor that exists already.
        self._destinations: dict[Node, Ref] = {}
        # The inputs whose memory is the method's to use as it likes.
        self.own_inputs: Collection[Node] = ()
        # The reshapes that must copy, since they are returned.
        self.copied = {node for node in results(module.graph) if isinstance(node, Node)}

    def read(self, arguments: Any) -> Any:
        return map_nested(lambda x: self.values[x] if isinstance(x, Node) else x, arguments)

    def is_view(self, node: Node) -> bool:
        return node.target is aten.view_copy.default and node not in self.copied

    def write(self, node: Node) -> None:
        if node.op == "get_attr":
            self.values[node] = operator.attrgetter(str(node.target))(self._module)
        elif node.op == "call_function":
            self.values[node] = self._call(node, *self.read((node.args, node.kwargs)))

    def _call(self, node: Node, args: Any, kwargs: Mapping[str, Any]) -> Any:
        code, target = self._code, node.target
        if target is operator.getitem:
            return args[0][args[1]]
        if self.is_view(node):
            return code.view(args[0], node.meta["val"], args[1])
        if target is calls.part:
            return code.part(args[0], args[1], node.meta["val"])
        if is_size(node):
            is_aten = isinstance(target, OpOverload)
            return code.compute(target.name() if is_aten else op_name(target), *args)  # type: ignore[union-attr]
        if target is calls.in_strips:
            return StripWriter(code, args[0], args[1:], self._call_kernel).write(node.meta["val"])
        out = self._results(node)
        if target in _CONTROL_FLOW:
            _CONTROL_FLOW[target](self, out, *args)
        elif target is calls.call_delegate:
            self._debug[code.position] = DebugInfo(args[0].handles, args[0].backend_id, len(out))
            code.call_delegate(args[0], [*args[1:], *out])
        elif target is not calls.scratch:
            if node not in self._destinations:
                self._offer_memory(node, args, kwargs, out)
            self._call_kernel(target, args, kwargs, out, node.meta.get("debug_handle"))
        return out

    def _offer_memory(self, node: Node, args: Any, kwargs: Mapping[str, Any], out: Any) -> None:
        code, target = self._code, node.target
        if not (node.meta.get(calls.IN_PLACE) or target in (_SLICE, aten.cat.default)):
            return
        lasting = [self.values[x] for x in node.all_input_nodes if self._is_written_once(x)]
        if target is aten.cat.default:
            code.may_join(out, args[0], kwargs.get("dim", [*args, 0][1]) % rank_of(node), lasting)
        elif target is not _SLICE:
            for operand in lasting:
                code.may_overwrite(out, operand)
        elif lasting and not kwargs and len(node.all_input_nodes) == 1:
            given: Any = (*args, *(None, 0, 0, None, 1)[len(args) :])
            _, axis, start, _, step = given
            if step == 1 and (start or 0) >= 0:
                code.may_slice(out, args[0], axis % rank_of(node), start or 0)

    def _is_written_once(self, node: Node) -> bool:
        while self.is_view(node):
            node = arg(node)
        is_result = node.op == "call_function" and node.target is not calls.part
        is_own = (is_result and node not in self._destinations) or node in self.own_inputs
        return is_own and is_tensor(node)

    def _results(self, node: Node) -> Any:
        """New values for what the node gives, unless they have a destination."""

        def value(like: Any, holder: Node | None) -> Ref | None:
            if holder in self._destinations:
                return self._destinations[holder]
            if isinstance(like, torch.Tensor):
                return self._code.tensor(like)
            return None if like is None else self._code.variable()

        if is_tensor(node):
            return value(node.meta["val"], node)
        picks = {arg(user, 1): user for user in node.users}
        return [value(like, picks.get(index)) for index, like in enumerate(node.meta["val"])]

    def _call_kernel(
        self, op: Any, args: Any, kwargs: Mapping[str, Any], out: Any, handle: int | None = None
    ) -> None:
        code = self._code
        if handle:
            self._debug[code.position] = DebugInfo([handle])
        if op is calls.row_major:
            order = code.literal([0, 1, 2, 3], _INTS)
            return code.call(calls.ROW_MAJOR_KERNEL, args[0], False, order, out, out)
        if (kernel := calls.kernel_of(op)) is None:
            raise LoweringError(f"{op_name(op)} has no out variant for a kernel to run", "emit")
        formals = calls.out_variant(op).arguments
        outs = [formal.name for formal in formals if formal.is_out]
        given = dict(zip((formal.name for formal in formals), args, strict=False)) | dict(kwargs)
        given |= zip(outs, [out] if len(outs) == 1 else out, strict=True)
        refs = [code.literal(given.get(f.name, f.default_value), f.type) for f in formals]
        several = len(outs) > 1 and code.literal(refs[-len(outs) :], torch.ListType.ofTensors())
        return code.call(kernel, *refs, several or refs[-1])

    def _inline(self, body: GraphModule, inputs: Sequence[Any], out: Sequence[Ref] = ()) -> Any:
        """Write a body, and return its results. With `out`, they end up in those values."""
        inner, returned = GraphWriter(self._code, body, self._debug), results(body.graph)
        inner.values.update(zip(placeholders(body.graph), inputs, strict=True))
        inner._destinations = {
            n: ref for n, ref in zip(returned, out, strict=False) if is_tensor(n)
        }
        for node in body.graph.nodes:
            inner.write(node)
        found = inner.read(returned)
        for value, ref in zip(found, out, strict=False):
            if value is not ref:
                self._code.copy(value, ref)
        return found

    def _cond(self, out: list[Ref], test: Any, then: Any, otherwise: Any, operands: Any) -> None:
        """Both branches write the same results, so neither has to copy."""
        to_otherwise = self._code.jump(unless=test)
        self._inline(then, operands, out)
        to_end = self._code.jump()
        self._code.land(to_otherwise)
        self._inline(otherwise, operands, out)
        self._code.land(to_end)

    def _while_loop(self, out: list[Ref], test: Any, body: Any, first: Any, fixed: Any) -> None:
        """The loop's results hold the carried values, which each round copies its own into."""
        self._carry(first, out)
        with self._code.loop() as start:
            leave = self._code.jump(unless=self._inline(test, [*out, *fixed])[0])
            self._carry(self._inline(body, [*out, *fixed]), out)
            self._code.jump(start)
        self._code.land(leave)

    def _scan(self, out: list[Ref], body: Any, first: Any, sources: Any, fixed: Any) -> None:
        """The results are the carried values, and then a stack of each other result of the body."""
        code, carried, stacks = self._code, out[: len(first)], out[len(first) :]
        count, index = code.size(sources[0], 0), code.variable()
        code.copy(0, index)
        self._carry(first, carried)
        code.keep(stacks, code.position - 1)  # They hold the rows of earlier rounds.
        with code.loop() as start:
            holders = placeholders(body.graph)[len(first) :][: len(sources)]
            rows = [code.tensor(node.meta["val"]) for node in holders]
            for source, row in zip(sources, rows, strict=True):
                code.call("aten::select_copy.int_out", source, 0, index, row, row)
            found = self._inline(body, [*carried, *rows, *fixed])
            likes = (node.meta["val"] for node in results(body.graph)[len(first) :])
            for stack, row, like in zip(stacks, found[len(first) :], likes, strict=True):
                code.make_resizable(stack)
                if not is_static(like.shape):
                    # The kernel grows only the first dimension, and this one keeps the data.
                    sizes = [count, *(code.size(row, dim) for dim in range(like.ndim))]
                    code.call("aten::empty.out", code.literal(sizes, _INTS), None, stack, stack)
                code.call("executorch_prim::et_copy_index.tensor", stack, row, index)
            self._carry(found[: len(first)], carried)
            code.call("executorch_prim::add.Scalar", index, 1, index)
            code.jump(start, unless=code.compute("eq", index, count))

    def _map(self, out: list[Ref], body: Any, sources: Any, fixed: Any) -> None:
        self._scan(out, body, [], sources, fixed)

    def _carry(self, values: Sequence[Any], slots: Sequence[Ref]) -> None:
        for value, slot in zip(values, slots, strict=True):
            self._code.copy(value, slot)


_CONTROL_FLOW: dict[Any, Any] = {
    _higher.cond: GraphWriter._cond,
    _higher.while_loop: GraphWriter._while_loop,
    _higher.scan: GraphWriter._scan,
    _higher.map_impl: GraphWriter._map,
}
