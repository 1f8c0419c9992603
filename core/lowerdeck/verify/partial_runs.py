"""Runs a plan in PyTorch, with only some of its compiled partitions on the device."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.regions import CLOSERS, OPENERS, Region, Regions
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
        self.regions = regions = Regions(self.graph)
        self._steps = defaultdict[Region, list[Node]](list)
        for step in plan.steps:
            for head in [op.node for op in step.ops] if isinstance(step, Partition) else [step]:
                self._steps[regions.of(head)] += [head] * (head.target not in OPENERS)
        self._ending_with = {part.partition.ops[-1].node: part for part in parts}

    def run_region(self, region: Region) -> None:
        """In the plan's order: the graph's may read a part's output before one of its inputs."""
        for node in region.nodes:
            self.env.pop(node, None)  # of a loop's round before
        for node in (each for each in region.nodes if each.op == "placeholder"):
            self._value(node)
        for head in self._steps[region]:
            for member in placement.with_fused(head):
                self._value(member)
            if part := self._ending_with.get(head):
                outputs = (value.node for value in part.partition.outputs)
                self.env.update(zip(outputs, part.run(self.env), strict=True))
        for node in region.nodes:
            self._value(node)

    def _value(self, node: Node) -> Any:
        if node not in self.env:
            for source in self.regions.reads(node):  # type: ignore[union-attr]
                self._value(source)
            self.env[node] = self.close(node) if node.target in CLOSERS else self.run_node(node)
        return self.env[node]
