"""Runs one partition, or one host op, as a program of its own."""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import Graph, Node

from lowerdeck.execute import loading
from lowerdeck.execute.stock import Executor, StockExecutor
from lowerdeck.formats import placement
from lowerdeck.formats.encodings import Encoding, encoding_of
from lowerdeck.ir import ops
from lowerdeck.ir.buckets import method_of
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.extract import extract
from lowerdeck.ir.nodes import arg, is_tensor, tensor_inputs
from lowerdeck.ir.program import flat_program
from lowerdeck.ir.regions import MARKERS
from lowerdeck.ir.shapes import TensorType, make_fake
from lowerdeck.ir.tracer import Tracer
from lowerdeck.pipeline.compiling import try_to_compile
from lowerdeck.pipeline.host import kernels as host
from lowerdeck.pipeline.host.graph import call_partition
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.partition import Step, schedule
from lowerdeck.pipeline.plan import Plan
from lowerdeck.pte.emitter import emit_program
from lowerdeck.target import Delegate, Partition

# These only change how a value is stored, so running one alone says nothing.
EDGE_OPS = (*placement.CONVERSIONS, ops.AS_STORED)
# What loads the small programs here in place of `loading.load`, while a device is being checked.
LOADER: ContextVar[Callable[..., Executor] | None] = ContextVar("loader", default=None)


class CompiledPart:
    """A compiled partition, which runs as a program of its own."""

    def __init__(self, source: Editor, partition: Partition, delegate: Delegate) -> None:
        self._source, self.partition, self.delegate = source, partition, delegate
        self._sizes: list[torch.Size] | None = None

    def stored_inputs(self, values: Mapping[Node, Any]) -> list[torch.Tensor]:
        """Its inputs among these real values, as the delegate takes them."""
        pairs = ((value.encoding, values[value.node]) for value in self.partition.inputs)
        return [grid.quantize(x) if isinstance(grid, Encoding) else x for grid, x in pairs]

    def run_stored(self, inputs: Sequence[torch.Tensor], shapes: Sequence[Any]) -> list[Any]:
        """Takes and gives tensors as the delegate does. `shapes` are those of the outputs."""
        part = self.partition
        if (sizes := [value.shape for value in inputs]) != self._sizes:
            self._executor = _load_partition(self._source, part, self.delegate, inputs, shapes)
            self._sizes = sizes
        return self._executor.run(method_of(part.method), _laid_out(part, inputs))

    def run(self, values: Mapping[Node, Any]) -> list[torch.Tensor]:
        """Takes and gives real numbers. `values` also has its outputs, for their shapes."""
        outputs = self.partition.outputs
        found = self.run_stored(self.stored_inputs(values), [values[v.node].shape for v in outputs])
        return [
            v.encoding.dequantize(result) if isinstance(v.encoding, Encoding) else result
            for v, result in zip(outputs, found, strict=True)
        ]


def compiled_part(method: LoweredMethod, partition: Partition) -> CompiledPart | None:
    """Some of a method's ops as one partition, if the vendor takes them by themselves."""
    delegate = try_to_compile(method.pipeline.targets, partition)
    return CompiledPart(method.plan.editor, partition, delegate) if delegate else None


def was_reached(step: Step, values: Container[Node]) -> bool:
    """A branch that was not taken has no values, if it cannot be run on what it would get."""
    nodes = (
        [value.node for value in step.outputs] if isinstance(step, Partition) else outputs_of(step)
    )
    return all(node in values for node in nodes)


def _laid_out(partition: Partition, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A partition may read a channels-last input of the model as it lies in memory."""
    stored = {arg(op.node) for op in partition.ops if op.target is ops.AS_STORED}
    return [
        x.contiguous(memory_format=torch.channels_last) if value.node in stored else x.contiguous()
        for value, x in zip(partition.inputs, inputs, strict=True)
    ]


def _load_partition(
    source: Editor,
    partition: Partition,
    delegate: Delegate,
    inputs: Sequence[torch.Tensor],
    shapes: Sequence[Sequence[int]],
) -> Executor:
    graph = Graph()
    operands = [graph.placeholder(f"input_{index}") for index in range(len(inputs))]
    for node, value in zip(operands, _laid_out(partition, inputs), strict=True):
        strides = None if value.is_contiguous() else value.stride()
        node.meta["val"] = make_fake(source.fake_mode, value.shape, value.dtype, strides)
    # The signature is made from these stand-ins, and follows when they are replaced.
    output = graph.output(tuple(operands[0] for _ in shapes))
    editor = Editor(flat_program(source.program, graph, torch.nn.Module()))
    tracer = Tracer(editor, host.HOST_FORMS)
    types = [
        TensorType(tuple(shape), value.stored_dtype)
        for shape, value in zip(shapes, partition.outputs, strict=True)
    ]
    with graph.inserting_before(output):
        traced = list(map(tracer.wrap, operands))
        returned = call_partition(tracer, partition, delegate, traced, types)
    output.args = (tuple(map(tracer.unwrap, returned)),)
    # A delegate may look its graph up by the method's name.
    pte = emit_program({method_of(partition.method): editor.finish()}).to_bytes()
    return (LOADER.get() or loading.load)(pte, [delegate.backend_id], delegate.artifacts)


def host_ops(plan: Plan) -> list[Node]:
    """Those of the host's ops that `run_host_op` can take."""
    return [
        step
        for step in plan.steps
        if isinstance(step, Node)
        and placement.is_op(step)
        and step.users
        and step.target not in (*EDGE_OPS, *MARKERS)
        and not any(
            encoding_of(x) or x.target is ops.FAKE_QUANTIZE_ROWS for x in step.all_input_nodes
        )
    ]


def outputs_of(node: Node) -> list[Node]:
    return [node] if is_tensor(node) else list(node.users)


def run_host_op(method: LoweredMethod, node: Node, values: Mapping[Node, Any]) -> list[Any]:
    """Runs one host op on these values. Raises `Refusal` if no operand has a size that it needs."""
    source, pipeline = method.plan.editor, method.pipeline
    operands = [
        each
        for each in tensor_inputs(node)
        if each not in source.constants and each.target not in placement.ATTACHED
    ]
    editor = Editor(extract(source, operands, outputs_of(node)))
    emitted = pipeline.emit(Plan(editor, schedule(editor, pipeline.targets, ""), {}))
    executor = (LOADER.get() or StockExecutor)(emit_program({"forward": emitted}).to_bytes())
    return executor.run("forward", [values[each].contiguous() for each in operands])


def reference_values(
    plan: Plan,
    inputs: Sequence[Any],
    wanted: Collection[Node] | None = None,
    evaluator: type[Evaluator] = Evaluator,
) -> dict[Node, Any]:
    """What PyTorch computes for the final graph's nodes: in a loop's last round, in any branch."""
    values: dict[Node, Any] = {}

    def keep(node: Node, value: Any) -> None:
        if wanted is None or node in wanted:
            values[node] = value

    run = evaluator(plan.editor.program, keep)
    run.runs_skipped = lambda opener: True
    run(inputs)
    return values
