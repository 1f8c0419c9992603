"""A method's final graph, scheduled as host ops and compiled partitions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lowerdeck.ir.editor import Editor
from lowerdeck.pipeline.partition import Step
from lowerdeck.quantize.boundary import Boundary
from lowerdeck.rules import Op
from lowerdeck.target import Delegate, Partition


@dataclass(frozen=True)
class Plan:
    editor: Editor
    steps: list[Step]
    delegates: dict[int, Delegate]  # by position in `steps`
    boundary: Boundary = field(default_factory=Boundary)

    def compiled(self) -> list[tuple[Partition, Delegate]]:
        steps = enumerate(self.steps)
        return [(step, self.delegates[at]) for at, step in steps if isinstance(step, Partition)]

    @property
    def ops(self) -> list[Op]:
        """The ops that run on a target."""
        return [op for step in self.steps if isinstance(step, Partition) for op in step.ops]

    def replacing(self, whole: Partition, parts: Sequence[tuple[Partition, Delegate]]) -> "Plan":
        """A copy in which these compiled parts do the work of one of its partitions."""
        steps = [
            pair
            for at, step in enumerate(self.steps)
            for pair in (parts if step is whole else [(step, self.delegates.get(at))])
        ]
        delegates = {at: delegate for at, (_, delegate) in enumerate(steps) if delegate}
        return replace(self, steps=[step for step, _ in steps], delegates=delegates)
