"""Runs the pipeline's passes on the pass manager, with the clock and any numeric check."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch.export import ExportedProgram

from lowerdeck.ir.editor import Editor
from lowerdeck.passes.managing.checks import Numerics
from lowerdeck.passes.managing.dumps import AfterPass
from lowerdeck.passes.managing.manager import OwnPass, PassRunner
from lowerdeck.util.stopwatch import Stopwatch


@dataclass(frozen=True)
class StageRunner:
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    numerics: Numerics | None = None
    after_pass: AfterPass | None = None

    def run(self, stage: str, passes: Sequence[OwnPass], subject: ExportedProgram | Editor) -> None:
        with self.stopwatch.stage(stage):
            for record in PassRunner(passes)._drive(subject, self.numerics, self.after_pass):
                self.stopwatch.count_pass(record.name, record.seconds)
