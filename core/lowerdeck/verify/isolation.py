"""Runs one partition, or one host op, as a program of its own."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from lowerdeck.execute import loading
from lowerdeck.execute.stock import Executor, StockExecutor
from lowerdeck.formats import placement
from lowerdeck.formats.encodings import Encoding, encoding_of
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.extract import extract
from lowerdeck.ir.nodes import arg, is_tensor, tensor_inputs
from lowerdeck.ir.program import flat_program
from lowerdeck.ir.shapes import TensorType, make_fake
from lowerdeck.ir.tracer import Tracer
from lowerdeck.pipeline import host
from lowerdeck.pipeline.emit import call_partition
from lowerdeck.pipeline.partition import schedule
from lowerdeck.pipeline.planning import Pipeline, Plan
from lowerdeck.pte.emitter import emit_program
from lowerdeck.target import Delegate, Partition

# These only change how a value is stored, so running one alone says nothing.
EDGE_OPS = (*placement.CONVERSIONS, ops.AS_STORED)


def run_partition(
    source: Editor,
    partition: Partition,
    delegate: Delegate,
    inputs: Sequence[torch.Tensor],
    shapes: Sequence[Sequence[int]],
) -> list[Any]:
    """`inputs` are as the partition stores them, and `shapes` are those of its outputs."""
    executor = _load_partition(source, partition, delegate, inputs, shapes)
    return executor.run(partition.method, _laid_out(partition, inputs))


class CompiledPart:
    """A compiled partition that reads and gives real numbers, as its nodes do in PyTorch."""

    def __init__(self, source: Editor, partition: Partition, delegate: Delegate) -> None:
        self._source, self.partition, self.delegate = source, partition, delegate
        self._sizes: list[torch.Size] | None = None

    def run(self, values: Mapping[Node, Any]) -> list[torch.Tensor]:
        """`values` holds the partition's inputs, and its outputs for the sake of their shapes."""
        part = self.partition
        inputs = [
            v.encoding.quantize(values[v.node])
            if isinstance(v.encoding, Encoding)
            else values[v.node]
            for v in part.inputs
        ]
        if (sizes := [value.shape for value in inputs]) != self._sizes:
            shapes = [values[value.node].shape for value in part.outputs]
            self._executor = _load_partition(self._source, part, self.delegate, inputs, shapes)
            self._sizes = sizes
        results = self._executor.run(part.method, _laid_out(part, inputs))
        return [
            v.encoding.dequantize(result) if isinstance(v.encoding, Encoding) else result
            for v, result in zip(part.outputs, results, strict=True)
        ]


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
    pte = emit_program({partition.method: editor.finish()}).to_bytes()
    return loading.load(pte, [delegate.backend_id], delegate.artifacts)


def host_ops(plan: Plan) -> list[Node]:
    """Those of the host's ops that `host_op_alone` can take."""
    return [
        step
        for step in plan.steps
        if isinstance(step, Node)
        and placement.is_op(step)
        and step.users
        and step.target not in EDGE_OPS
        and not any(map(encoding_of, step.all_input_nodes))
    ]


def outputs_of(node: Node) -> list[Node]:
    return [node] if is_tensor(node) else list(node.users)


def host_op_alone(
    pipeline: Pipeline, plan: Plan, node: Node
) -> Callable[[dict[Node, Any]], list[Any]]:
    """A function of the graph's values. Raises `Refusal` if no operand has a size that it needs."""
    operands = [
        source
        for source in tensor_inputs(node)
        if source not in plan.editor.constants and source.target not in placement.ATTACHED
    ]
    editor = Editor(extract(plan.editor, operands, outputs_of(node)))
    emitted = pipeline.emit(Plan(editor, schedule(editor, pipeline.targets, ""), {}))
    pte = emit_program({"forward": emitted}).to_bytes()
    return lambda values: StockExecutor(pte).run(
        "forward", [values[source].contiguous() for source in operands]
    )


def reference_values(
    plan: Plan,
    inputs: Sequence[Any],
    wanted: Collection[Node] | None = None,
    evaluator: type[Evaluator] = Evaluator,
) -> dict[Node, Any]:
    """What PyTorch computes for the final graph's nodes."""
    values: dict[Node, Any] = {}

    def keep(node: Node, value: Any) -> None:
        if wanted is None or node in wanted:
            values[node] = value

    evaluator(plan.editor.program, keep)(inputs)
    return values
