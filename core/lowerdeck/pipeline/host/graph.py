"""Builds a method's host graph, from which the .pte is written: kernel and delegate calls."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node

from lowerdeck import constants
from lowerdeck.errors import Refusal, UnsupportedError
from lowerdeck.formats import placement
from lowerdeck.formats.encodings import encoding_of
from lowerdeck.forms.elementwise import cast
from lowerdeck.ir import ops
from lowerdeck.ir.draws import GENERATORS, pinned_draw
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, dtype_of, is_tensor, map_nested
from lowerdeck.ir.opsets import SIZE_ASSERTIONS
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.program import (
    inputs_with_specs,
    is_channels_last,
    results,
    with_graph,
)
from lowerdeck.ir.regions import MARKERS
from lowerdeck.ir.shapes import TensorType, make_fake, type_of
from lowerdeck.ir.state import SHARED_STATE, is_shared
from lowerdeck.ir.tracer import Tracer, emit, unfolded
from lowerdeck.pipeline.host import kernels as host
from lowerdeck.pipeline.host.attention import CacheCalls, RoundedRows, stored_type, writes_to
from lowerdeck.pipeline.host.tables import look_up
from lowerdeck.pipeline.partition import Step
from lowerdeck.pte import calls
from lowerdeck.quantize.boundary import Boundary
from lowerdeck.target import Delegate, Partition

# Gives the program that a delegate call stands for, which ExecuTorch's own passes need.
Describe = Callable[[Partition], ExportedProgram]


def call_partition(
    tracer: Tracer,
    partition: Partition,
    delegate: Delegate,
    inputs: Sequence[Any],
    outputs: list[TensorType],
    described: ExportedProgram | None = None,
) -> Sequence[Any]:
    """Record the delegate call, or the kernel calls that stand in its place."""
    with tracer.recording(partition.ops[0].node):
        inputs = list(map(unfolded, inputs))
        if delegate.narrows_int64:
            inputs = [cast(x, torch.int32) if x.dtype == torch.int64 else x for x in inputs]
        if delegate.kernel_calls:
            return delegate.kernel_calls(tracer, inputs)
    handles = sorted({op.origin.handle or 0 for op in partition.ops} - {0})
    parts = delegate.backend_id, delegate.blob, delegate.compile_specs, delegate.named_data
    call = calls.DelegateCall(*parts, delegate.overread, handles, described)
    return tracer.record(calls.call_delegate, (call, *inputs), {}, outputs)


@contextlib.contextmanager
def _named(node: Node) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise UnsupportedError(f"{origin_of(node)} cannot run on the host: {refusal}") from None


class Emitter:
    """Replays a scheduled graph into a new one, in which quantized values are integer tensors."""

    def __init__(self, source: Editor, boundary: Boundary, pins_draws: bool = False) -> None:
        self._source, self._boundary, self._pins_draws = source, boundary, pins_draws
        self._values: dict[Node, Any] = dict(source.constants)
        graph = Graph()
        kept = [
            pair for pair in inputs_with_specs(source.program) if pair[0] not in source.constants
        ]
        copies = [self._copy_input(graph, node) for node, _ in kept]
        specs = [dataclasses.replace(s, arg=dataclasses.replace(s.arg)) for _, s in kept]
        self._output = graph.output(())
        program = with_graph(
            source.program, graph, specs, source.program.graph_signature.output_specs
        )
        for (node, _), copy, spec in zip(kept, copies, specs, strict=True):
            if spec.kind != InputKind.USER_INPUT:
                data = deepcopy(constants.stored_tensor(source.program, spec))
                if node in boundary.held:
                    data = boundary.held[node].quantize(data)
                # Zeros need not be stored where the arenas are cleared, as they are for shared
                # state and by the runner that has the kernels for a cache.
                is_cleared = is_shared(copy) or any(writes_to(n, node) for n in node.users)
                copy.meta[calls.INITIALIZED] = not is_cleared or bool(data.any())
                shape, dtype = stored_type(node)
                is_rounded = dtype is not dtype_of(node)
                data = torch.zeros(shape, dtype=dtype) if is_rounded else data.reshape(shape)
                constants.store_of(program, spec)[spec.target] = data
        self._editor = Editor(program, like=source)
        self._tracer = Tracer(self._editor, host.HOST_FORMS)
        self._cache_calls = CacheCalls(self._tracer)
        for (node, _), copy in zip(kept, copies, strict=True):
            self._values[node] = self._tracer.wrap(copy)

    def _copy_input(self, graph: Graph, node: Node) -> Node:
        copy = graph.placeholder(node.name)
        value = copy.meta["val"] = node.meta.get("val")
        if is_shared(node):
            copy.meta[SHARED_STATE] = node.meta[SHARED_STATE]
        if isinstance(value, torch.Tensor):
            stored = any(user.target is ops.AS_STORED for user in node.users)
            strides = value.stride() if stored and is_channels_last(value) else None
            dtype = self._boundary.held.get(node, stored_type(node)).dtype
            copy.meta["val"] = make_fake(
                self._source.fake_mode, stored_type(node).shape, dtype, strides
            )
        return copy

    def build(
        self,
        steps: Sequence[Step],
        delegates: Mapping[int, Delegate],
        describe: Describe | None = None,
    ) -> ExportedProgram:
        """A flat graph. `delegates` holds each partition's under its position in `steps`."""
        with self._editor.graph.inserting_before(self._output):
            for position, step in enumerate(steps):
                if isinstance(step, Partition):
                    self._call_partition(step, delegates[position], describe)
                else:
                    with self._tracer.recording(step), _named(step):
                        self._values[step] = self._call_host(step, describe is not None)
            returned: list[Any] = []
            in_place = self._buffers_in_place()
            for position, result in enumerate(results(self._source.graph)):
                returned.append(in_place.get(position) or self._result(result, returned))
        self._output.args = (tuple(returned),)
        for node in self._editor.graph.nodes:
            if "origin" in node.meta:
                node.meta["debug_handle"] = node.meta["origin"].handle
            if node.target is aten.view_copy.default and arg(node).target is node.target:
                node.update_arg(0, arg(arg(node)))
        return self._editor.finish()

    def _buffers_in_place(self) -> dict[int, Node]:
        """By position among the results, the buffers that hold their new value already."""
        program = self._source.program
        buffers = {spec.target: node for node, spec in inputs_with_specs(program)}
        pairs = zip(results(program.graph), program.graph_signature.output_specs, strict=True)
        return {
            position: self._values[buffer].node
            for position, (result, spec) in enumerate(pairs)
            if spec.kind == OutputKind.BUFFER_MUTATION
            if result is (buffer := buffers[spec.target]) or writes_to(result, buffer)
        }

    def _result(self, result: Any, earlier: list[Any]) -> Any:
        """Each output needs memory of its own: not an input's, a constant's or another output's."""
        if not is_tensor(result):
            return self._tracer.unwrap(self._read(result))
        with self._tracer.recording(result):
            value = unfolded(self._read(result))
            root = value.node  # type: ignore[attr-defined]
            if root.op == "placeholder" or root in earlier:
                value = emit(aten.clone.default, value)
        return self._tracer.unwrap(value)

    def _read(self, value: Any) -> Any:
        if not isinstance(value, Node):
            return value
        if value not in self._values and value.target is ops.DEQUANTIZE_CONSTANT:
            self._values[value] = host.dequantize_constant(*map_nested(self._read, value.args))
        if value.target is ops.FAKE_QUANTIZE_ROWS:
            return RoundedRows(unfolded(self._read(arg(value))))
        return self._values[value]

    def _call_host(self, node: Node, for_stock_passes: bool) -> Any:
        if node.target is aten.embedding.default and arg(node).target is ops.DEQUANTIZE_CONSTANT:
            return look_up(*map_nested(self._read, (*arg(node).args, arg(node, 1))))
        args, kwargs = map_nested(self._read, (node.args, node.kwargs))
        if node in self._boundary.skipped:
            return args[0]
        if node.target in GENERATORS and self._pins_draws:
            return pinned_draw(node.target, *args, **kwargs)
        if node.target is ops.WRITE_CACHE:
            return self._cache_calls.write(*args)
        if node.target is ops.ATTEND:
            return self._cache_calls.attend(*args)
        if node.target in placement.CONVERSIONS:
            before, after = encoding_of(arg(node)), encoding_of(node)
            value = host.dequantize(args[0], before) if before else args[0]
            return host.quantize(unfolded(value), after) if after else value
        if node.target in MARKERS:
            return self._tracer.record(node.target, args, {}, map_nested(type_of, node.meta["val"]))
        if node.target is aten.linear.default and for_stock_passes:
            # They take a linear layer's weight for untransposed, and look for the permute after it.
            args = (args[0], unfolded(args[1]), args[2])
        if node.target in SIZE_ASSERTIONS:
            return None
        if node.target is aten.sym_size.int:
            return args[0].shape[args[1]]
        if not isinstance(node.target, OpOverload):
            return node.target(*args, **kwargs)  # type: ignore[operator]
        if all(source in self._source.constants for source in node.all_input_nodes):
            # Folding passed this op over: it is random, quantized, or has too large a result.
            if node.target in host.HOST_FORMS:
                return self._tracer.dispatch(node.target, (unfolded(args[0]), *args[1:]), kwargs)
            return self._tracer.record(host.copying(node.target), args, kwargs)
        is_plain = node.target not in host.HOST_FORMS and not host.has_number_for_tensor(node)
        if self._source.dynamic and is_plain:
            # Inferring dynamic sizes is slow, and would give a length from the data a new symbol.
            known = map_nested(type_of, node.meta.get("val"))
            return self._tracer.record(host.copying(node.target), args, kwargs, known)
        return self._tracer.dispatch(node.target, args, kwargs)

    def _call_partition(
        self, partition: Partition, delegate: Delegate, describe: Describe | None
    ) -> None:
        with self._tracer.recording(partition.ops[0].node):
            inputs = [self._read(value.node) for value in partition.inputs]
        types = [TensorType(value.shape, value.stored_dtype) for value in partition.outputs]
        described = describe(partition) if describe and not delegate.kernel_calls else None
        outputs = call_partition(self._tracer, partition, delegate, inputs, types, described)
        self._values.update(zip((value.node for value in partition.outputs), outputs, strict=True))
