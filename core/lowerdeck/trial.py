"""Runs a freshly emitted program once, and finds the part at fault if the runtime refuses it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from lowerdeck import execution, exir, placement, runtime
from lowerdeck.errors import ExecutionError, Refusal, UnsupportedError
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.extract import extract
from lowerdeck.ir.nodes import is_tensor, tensor_inputs
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.program import flat_program
from lowerdeck.ir.shapes import TensorType, example_size, make_fake
from lowerdeck.partition import schedule
from lowerdeck.pipeline import Pipeline, Plan
from lowerdeck.quantize.encodings import encoding_of
from lowerdeck.target import Delegate, Partition


def lone_delegate_program(editor: Editor, partition: Partition, delegate: Delegate) -> bytes:
    """A .pte that only calls one delegate, at the example's sizes."""
    inputs, outputs = (
        [TensorType(tuple(map(example_size, v.shape)), v.stored_dtype) for v in values]
        for values in (partition.inputs, partition.outputs)
    )
    root, graph = torch.nn.Module(), Graph()
    root.delegate = exir.lowered_module(exir.ShapeStub(outputs), delegate)
    operands = [graph.placeholder(f"input_{index}") for index in range(len(inputs))]
    call = graph.call_function(exir.CALL_DELEGATE, (graph.get_attr("delegate"), *operands))
    returned = [graph.call_function(operator.getitem, (call, i)) for i in range(len(outputs))]
    for node, kind in zip(operands + returned, inputs + outputs, strict=True):
        node.meta["val"] = make_fake(editor.fake_mode, *kind)
    call.meta["val"] = [node.meta["val"] for node in returned]
    graph.output(tuple(returned))
    return exir.serialize({"forward": flat_program(editor.program, graph, root)})


def prove_delegate(editor: Editor, partition: Partition, delegate: Delegate) -> None:
    inputs = [
        torch.ones([example_size(n) for n in v.shape], dtype=v.stored_dtype)
        for v in partition.inputs
    ]
    try:
        pte = lone_delegate_program(editor, partition, delegate)
        execution.load(pte, [delegate.backend_id], delegate.artifacts).run("forward", inputs)
    except ExecutionError as error:
        raise Refusal(f"the runtime rejects it: {error}") from None


def blame_host_op(pipeline: Pipeline, plan: Plan, inputs: Sequence[Any]) -> None:
    """Run each host op alone on its real operands, and raise for the first whose kernel fails."""
    suspects = [
        step
        for step in plan.steps
        if isinstance(step, Node) and placement.is_op(step) and _stands_alone(step)
    ]
    wanted = {source for node in suspects for source in tensor_inputs(node)}
    values: dict[Node, Any] = {}
    Evaluator(plan.editor.program, lambda n, v: values.update({n: v} if n in wanted else {}))(
        inputs
    )
    for node in suspects:
        operands = [
            s
            for s in tensor_inputs(node)
            if s not in plan.editor.constants and s.target not in placement.ATTACHED
        ]
        try:
            alone = Editor(
                extract(plan.editor, operands, [node] if is_tensor(node) else list(node.users))
            )
            pte = exir.serialize(
                {"forward": pipeline.emit(Plan(alone, schedule(alone, pipeline.target, ""), {}))}
            )
        except Refusal:
            continue  # It needs a dynamic size that none of its operands has.
        try:
            runtime.StockExecutor(pte).run(
                "forward", [values[source].contiguous() for source in operands]
            )
        except ExecutionError as error:
            raise UnsupportedError(
                f"{origin_of(node)} can run neither on {pipeline.target.name} nor on its host: "
                f"{placement.host_reason(node)}, and the host's kernel fails: {error}"
            ) from None


def _stands_alone(node: Node) -> bool:
    if node.target in (*placement.CONVERSIONS, ops.AS_STORED) or not node.users:
        return False
    return not any(encoding_of(source) for source in node.all_input_nodes)
