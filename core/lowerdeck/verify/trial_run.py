"""Finds the part at fault when the runtime refuses a freshly emitted program."""

from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.errors import ExecutionError, Refusal, UnsupportedError
from lowerdeck.formats import placement
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import tensor_inputs
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.shapes import example_size
from lowerdeck.pipeline.planning import Pipeline, Plan
from lowerdeck.target import Delegate, Partition
from lowerdeck.verify import isolation


def prove_delegate(editor: Editor, partition: Partition, delegate: Delegate) -> None:
    inputs = [
        torch.ones([example_size(n) for n in value.shape], dtype=value.stored_dtype)
        for value in partition.inputs
    ]
    shapes = [[example_size(n) for n in value.shape] for value in partition.outputs]
    try:
        isolation.run_partition(editor, partition, delegate, inputs, shapes)
    except ExecutionError as error:
        raise Refusal(f"the runtime rejects it: {error}") from None


def blame_host_op(pipeline: Pipeline, plan: Plan, inputs: Sequence[Any]) -> None:
    """Run each host op alone on its real operands, and raise for the first whose kernel fails."""
    suspects = isolation.host_ops(plan)
    wanted = {source for node in suspects for source in tensor_inputs(node)}
    values = isolation.reference_values(plan, inputs, wanted)
    for node in suspects:
        try:
            isolation.host_op_alone(pipeline, plan, node)(values)
        except Refusal:
            continue
        except ExecutionError as error:
            raise UnsupportedError(
                f"{origin_of(node)} can run neither on {pipeline.targets} nor on its host: "
                f"{placement.host_reason(node)}, and the host's kernel fails: {error}"
            ) from None
