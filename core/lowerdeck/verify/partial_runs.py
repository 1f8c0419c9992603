"""Runs a plan in PyTorch, with only some of its compiled partitions on the device."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.pipeline.plan import Plan
from lowerdeck.target import Partition
from lowerdeck.verify.isolation import CompiledPart
from lowerdeck.verify.references import Chain, Subject
from lowerdeck.verify.verifier import Run


def compiled_parts(subjects: Iterable[Subject]) -> list[CompiledPart]:
    plans = (subject.method.plan for subject in subjects)
    return [CompiledPart(plan.editor, *each) for plan in plans for each in plan.compiled()]


def partly_on_device(parts: Sequence[CompiledPart]) -> Run:
    """The parts may be of several methods. State is carried from call to call."""
    return Chain(lambda subject: _PartlyOnDevice(subject.method.plan, parts))


class _PartlyOnDevice(Evaluator):
    def __init__(self, plan: Plan, parts: Sequence[CompiledPart]) -> None:
        super().__init__(plan.editor.program)
        self._steps = plan.steps
        self._ending_with = {part.partition.ops[-1].node: part for part in parts}

    def run(self, *flat: Any, **_: Any) -> Any:
        """In the plan's order: the graph's may read a part's output before one of its inputs."""
        self.env = dict(zip(self.graph.find_nodes(op="placeholder"), flat, strict=True))
        for step in self._steps:
            for head in [op.node for op in step.ops] if isinstance(step, Partition) else [step]:
                self._value(placement.last_fused(head))
                if part := self._ending_with.get(head):
                    outputs = (value.node for value in part.partition.outputs)
                    self.env.update(zip(outputs, part.run(self.env), strict=True))
        return self._value(self.graph.output_node())

    def _value(self, node: Node) -> Any:
        if node not in self.env:
            for source in node.all_input_nodes:
                self._value(source)
            self.env[node] = self.run_node(node)
        return self.env[node]
