"""Delegates that the program calls in another form than they were first compiled in."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from torch.fx import Node

from lowerdeck.formats.placement import with_fused
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.program import copy_program, results
from lowerdeck.pipeline.partition import Step
from lowerdeck.pipeline.planning import Plan
from lowerdeck.target import Delegate, Partition


@dataclass
class Linkable(Delegate):
    """`Target.link` may give it a twin that shares weights, or that holds mutable buffers itself.

    The program calls the twin. Checks that run one partition on given values use this one.
    """

    twin: Delegate | None = field(default=None, kw_only=True)
    # The buffers that the twin holds, each with the position of its new value among the results.
    holds: Mapping[Node, int] = field(default_factory=dict, kw_only=True)


def without_state(partition: Partition, held: Mapping[Node, int]) -> Partition:
    """The partition as a delegate that holds these buffers is called."""
    if not held:
        return partition
    graph = partition.ops[0].node.graph
    inside = {node for op in partition.ops for node in with_fused(op.node)}
    returned = [node for at, node in enumerate(results(graph)) if at not in held.values()]

    def is_needed(node: Node) -> bool:
        return node in returned or any(u.op != "output" and u not in inside for u in node.users)

    return replace(
        partition,
        inputs=[value for value in partition.inputs if value.node not in held],
        outputs=[value for value in partition.outputs if is_needed(value.node)],
    )


def as_linked(plan: Plan) -> Plan:
    """The plan to emit: twins are in their places, and the buffers that they hold are gone."""
    steps, delegates, held = list(plan.steps), dict(plan.delegates), dict[Node, int]()
    for at, delegate in plan.delegates.items():
        step = steps[at]
        if isinstance(delegate, Linkable) and delegate.twin and isinstance(step, Partition):
            steps[at], delegates[at] = without_state(step, delegate.holds), delegate.twin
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
