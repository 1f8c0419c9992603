"""A suite flow whose programs run as firmware, in an emulator."""

import functools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lowerdeck
from lowerdeck import registry
from lowerdeck.pte import Pte
from lowerdeck.suite import ExpectedFailure, Outcome
from lowerdeck.suite.cases import Sample
from lowerdeck.suite.flows import MissingKernels, TargetFlow

_REFUSED = {
    "the firmware has no float64 arithmetic": [f"wheel/mean/mean_output_dtype/{n}" for n in (1, 2)],
    "the firmware's tensors have fixed sizes": [
        "field/detector_with_nms",
        "field/repeated_by_duration",
        "block/moe_token_dispatch",
    ],
    "the firmware draws no random numbers": [
        "block/sampling_head",
        "block/snake_decoder_with_noise",
    ],
}
BEYOND_THE_FIRMWARE = tuple(
    ExpectedFailure(case, Outcome.REFUSED, reason)
    for reason, cases in _REFUSED.items()
    for case in cases
)


@functools.cache
def _project(runner: str) -> tempfile.TemporaryDirectory[str]:
    """One folder serves all cases, so that each kernel is compiled once."""
    return tempfile.TemporaryDirectory(prefix="lowerdeck-")


@dataclass(frozen=True, kw_only=True)
class FirmwareFlow(TargetFlow):
    """Its name is the runner's."""

    expected_failures: Sequence[ExpectedFailure] = BEYOND_THE_FIRMWARE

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
