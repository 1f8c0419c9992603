"""Lowers some ops of someone else's graph to one delegate call, or says which prevent that."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from lowerdeck.adoption.checking import Checking, compiled, placed
from lowerdeck.driver.summary import host_reasons, repairs_of
from lowerdeck.errors import LowerdeckError
from lowerdeck.formats import placement
from lowerdeck.formats.encodings import Encoding
from lowerdeck.formats.targets import Targets
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.extract import extract
from lowerdeck.ir.nodes import arg, dtype_of, is_tensor, shape_of
from lowerdeck.ir.program import results, user_inputs
from lowerdeck.ir.shapes import TensorType, make_fake
from lowerdeck.pipeline.compiling import compile_partition
from lowerdeck.pipeline.host.kernels import Host
from lowerdeck.pipeline.partition import schedule
from lowerdeck.pipeline.plan import Plan
from lowerdeck.rules import Value
from lowerdeck.target import Delegate, Partition, Target

_decomposed = torch.ops.quantized_decomposed
QUANTIZE, DEQUANTIZE = (
    _decomposed.quantize_per_tensor.default,
    _decomposed.dequantize_per_tensor.default,
)


class Unclaimed(LowerdeckError):
    """These nodes, by name, must stay outside the delegate, each for a reason."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons


class _TheirHost(Host):
    """What becomes of an op that we leave is for the rest of their flow to say."""

    def __init__(self) -> None:
        super().__init__(())

    reads_channels_last = True
    takes_new_ops = False

    def refusal(self, node: Node) -> None:
        return None


class Claim:
    """Some nodes of their graph, as a program that has their inputs and outputs in order."""

    def __init__(
        self, whole: Editor, members: Sequence[Node], target: Target, checking: Checking | None
    ) -> None:
        self._targets, self._checking = Targets(target), checking
        self.members, inside = members, set(members)
        read = dict.fromkeys(s for node in members for s in node.all_input_nodes if s not in inside)
        self.inputs = [node for node in read if node not in whole.constants]
        self.outputs = [node for node in members if not inside.issuperset(node.users)]
        self._require_plain_edges(target)
        editor = Editor(extract(whole, self.inputs, self.outputs), like=whole)
        for node, placeholder in zip(self.inputs, user_inputs(editor.program), strict=True):
            # Only the strides of an input of the whole program survive `extract`.
            placeholder.meta["val"] = node.meta["val"]
        self._integer_inputs = _with_float_edges(editor)
        self._method = placed(editor.finish(), self._example(), target, _TheirHost(), self._fit)

    def _require_plain_edges(self, target: Target) -> None:
        sizes = [node for node in (*self.inputs, *self.outputs) if not is_tensor(node)]
        self._leave(self._ends_of(sizes), "it shares a dynamic size with ops outside the delegate")
        strided = [node for node in self.outputs if not _is_laid_out(node, torch.contiguous_format)]
        layouts = [torch.contiguous_format]
        layouts += [torch.channels_last] if target.rules.get(ops.AS_STORED) else []
        strided += [n for n in self.inputs if not any(_is_laid_out(n, f) for f in layouts)]
        self._leave(
            self._ends_of(strided), "a delegate's tensors must be row-major, and its is not"
        )

    def _ends_of(self, edges: Sequence[Node]) -> list[Node]:
        """The members that make or read these."""
        ends = (end for node in edges for end in ([node] if node in self.outputs else node.users))
        return list(filter(set(self.members).__contains__, ends))

    def _leave(self, nodes: Sequence[Node], reason: str) -> None:
        if nodes:
            raise Unclaimed({node.name: reason for node in nodes})

    def _fit(self, editor: Editor) -> None:
        """Makes the integer tensors at its edges integers again, with nothing to convert them."""
        placeholders, returned = user_inputs(editor.program), results(editor.graph)
        for position in self._integer_inputs:
            for user in placeholders[position].users:
                if user.target is ops.FAKE_QUANTIZE:
                    placement.put_on_host(user, "it is outside the delegate")
        for position, node in enumerate(self.outputs):
            if node.target is QUANTIZE and returned[position].target is ops.DEQUANTIZE:
                returned[position] = arg(returned[position])
        editor.graph.output_node().args = (tuple(returned),)
        editor.finish()
        plan = Plan(editor, schedule(editor, self._targets, "forward"), {})
        if reasons := host_reasons(plan):
            raise Unclaimed({origin.name: reason for origin, reason in reasons.items()})
        self._edges_of(plan)

    def _edges_of(self, plan: Plan) -> dict[str, Value]:
        """For each of their tensors that the delegate reads or writes, by name, ours."""
        partitions = [step for step in plan.steps if isinstance(step, Partition)]
        if not partitions:
            self._leave(self.members, "there is no work in it for a delegate")
        values = {v.node: v for part in partitions for v in (*part.inputs, *part.outputs)}
        ours: list[Any] = list(user_inputs(plan.editor.program))
        for position in self._integer_inputs:
            readers = list(ours[position].users)
            ours[position] = readers[0] if len(readers) == 1 else None
        ours += results(plan.editor.graph)
        edges, unfit = {}, []
        for theirs, node in zip((*self.inputs, *self.outputs), ours, strict=True):
            is_converted = any(
                user.target in placement.CONVERSIONS and not placement.on_target(user)
                for user in (node.users if node and node.op == "placeholder" else ())
            )
            value = None if is_converted else values.pop(node, None)
            if value is None or not _is_stored_alike(theirs, value):
                unfit.append(theirs)
            else:
                edges[theirs.name] = value
        self._leave(self._ends_of(unfit), "the target cannot pass its tensor as the model has it")
        if len(partitions) > 1 or values:
            ops_ = [op.origin.name for op in partitions[-1].ops]
            raise Unclaimed({ops_[0]: "the target cannot convert its operand itself"})
        return edges

    def compile(self) -> None:
        self._method, self.checks = compiled(self._method, self._checking)
        self._edges, self.repairs = self._edges_of(self._method.plan), repairs_of(self._method)
        (self._partition, self.delegate), *_ = self._method.plan.compiled()
        if self.delegate.narrows_int64:
            wide = [node for node in self.inputs if dtype_of(node) == torch.int64]
            self._leave(self._ends_of(wide), "the target takes indices as int32, and its are int64")

    def _example(self) -> list[Any] | None:
        """What it is called with on the whole program's example, with integers as real numbers."""
        if not (self._checking and self._checking.values):
            return None
        example = [self._checking.values[node] for node in self.inputs]
        for position in self._integer_inputs:
            reader = next(user for user in self.inputs[position].users if user in self.members)
            example[position] = DEQUANTIZE(example[position], *reader.args[1:])
        return example

    def in_order(self, method: str, inputs: Sequence[str], outputs: Sequence[str]) -> Delegate:
        """The delegate for a call that passes these tensors. The same order needs no new one."""
        first, (ins, outs) = (
            self._partition,
            ([self._edges[n] for n in x] for x in (inputs, outputs)),
        )
        wanted = dataclasses.replace(first, method=method, inputs=ins, outputs=outs)
        orders = [[v.node for v in (*each.inputs, *each.outputs)] for each in (first, wanted)]
        if method == first.method and orders[0] == orders[1]:
            return self.delegate
        return compile_partition(self._method.plan.editor, self._targets, wanted)


def _is_laid_out(node: Node, layout: torch.memory_format) -> bool:
    value = node.meta["val"]
    return (layout is torch.contiguous_format or value.ndim == 4) and value.is_contiguous(
        memory_format=layout
    )


def _is_stored_alike(theirs: Node, ours: Value) -> bool:
    if not isinstance(ours.encoding, Encoding):
        return ours.dtype == dtype_of(theirs)
    converters = [theirs] if theirs.target is QUANTIZE else list(theirs.users)
    grids = {
        (dtype_of(theirs), *n.args[1:3]) for n in converters if n.target in (QUANTIZE, DEQUANTIZE)
    }
    return (ours.encoding.dtype, ours.encoding.scale, ours.encoding.zero_point) in grids


def _with_float_edges(editor: Editor) -> list[int]:
    """The pipeline knows scales only from pairs, so a lone conversion at an edge gets its inverse.

    Returns the positions of the inputs that were integers.
    """
    graph, integers = editor.graph, []
    for position, node in enumerate(user_inputs(editor.program)):
        readers = list(node.users)
        if {(n.target, *n.args[1:]) for n in readers} == {(DEQUANTIZE, *readers[0].args[1:])}:
            stored = TensorType(shape_of(node), dtype_of(node))
            node.meta["val"] = make_fake(editor.fake_mode, stored.shape, torch.float32)
            with graph.inserting_before(min(readers)):
                inverse = editor.call(
                    QUANTIZE, (node, *readers[0].args[1:]), {}, readers[0], stored
                )
            for reader in readers:
                reader.replace_input_with(node, inverse)
            integers.append(position)
    returned = results(graph)
    for position, node in enumerate(returned):
        if node.target is QUANTIZE:
            real = TensorType(shape_of(node), torch.float32)
            with graph.inserting_before(graph.output_node()):
                returned[position] = editor.call(DEQUANTIZE, (node, *node.args[1:]), {}, node, real)
    graph.output_node().args = (tuple(returned),)
    return integers
