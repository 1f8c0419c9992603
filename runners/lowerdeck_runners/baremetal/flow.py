"""A suite flow whose programs run as firmware, in an emulator."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lowerdeck
from lowerdeck import registry
from lowerdeck.pte import Pte
from lowerdeck.suite.cases import Sample
from lowerdeck.suite.flows import MissingKernels, TargetFlow


@functools.cache
def _project(runner: str) -> tempfile.TemporaryDirectory[str]:
    """One folder serves all cases, so that each kernel is compiled once."""
    return tempfile.TemporaryDirectory(prefix="lowerdeck-")


@dataclass(frozen=True, kw_only=True)
class FirmwareFlow(TargetFlow):
    """Its name is the runner's."""

    def __post_init__(self) -> None:
        self.options["runner"] = self.name

    def load(self) -> str:
        registry.require_tools(self.name)
        return f"{self.name} firmware in QEMU"

    def execute(self, lowered: "lowerdeck.Lowered", sample: Sample) -> list[Any]:
        runner, pte = registry.runner_class(self.name)(), Pte(lowered.buffer)
        if missing := sorted(set(pte.kernels) - set(runner.kernels())):
            raise MissingKernels(missing)
        with runner.boot(pte, lowered.artifacts, Path(_project(self.name).name)) as session:
            on_board = lowered._running_on(session.restarted)
            on_board.verify()
            return on_board.run(*sample.inputs)
