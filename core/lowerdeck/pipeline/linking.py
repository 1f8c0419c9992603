"""Delegates that the program calls in another form than they were first compiled in."""

from collections.abc import Collection
from dataclasses import replace

from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.program import copy_program, results
from lowerdeck.pipeline.partition import Step
from lowerdeck.pipeline.plan import Plan
from lowerdeck.target import Partition


def as_linked(plan: Plan) -> Plan:
    """The plan to emit, with its linked delegates, and without the buffers that they hold."""
    steps, delegates, held = list(plan.steps), dict(plan.delegates), dict[Node, int]()
    for at, delegate in plan.delegates.items():
        step = steps[at]
        if delegate.linked and isinstance(step, Partition):
            steps[at], delegates[at] = step.without_state(delegate.holds), delegate.linked
            held |= delegate.holds
    plan = replace(plan, steps=steps, delegates=delegates)
    return _without_writes(plan, held.values()) if held else plan


def _without_writes(plan: Plan, positions: Collection[int]) -> Plan:
    """A buffer that is not written is a constant, and one that no step reads is not stored."""
    program = copy_program(plan.editor.program)
    copies = dict(zip(plan.editor.graph.nodes, program.graph.nodes, strict=True))
    returned, specs = results(program.graph), program.graph_signature.output_specs
    for position in sorted(positions, reverse=True):
        del returned[position], specs[position]
    program.graph.output_node().args = (tuple(returned),)

    def copied(step: Step) -> Step:
        if isinstance(step, Node):
            return copies[step]
        inputs, outputs = (
            [replace(value, node=copies[value.node]) for value in values]
            for values in (step.inputs, step.outputs)
        )
        return replace(step, inputs=inputs, outputs=outputs)

    boundary = replace(
        plan.boundary,
        skipped={copies[node] for node in plan.boundary.skipped},
        held={copies[node]: grid for node, grid in plan.boundary.held.items()},
    )
    editor = Editor(program, like=plan.editor)
    return replace(plan, editor=editor, steps=list(map(copied, plan.steps)), boundary=boundary)
