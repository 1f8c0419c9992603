"""A suite flow whose programs run in the host runner's aarch64 build, under QEMU."""

import functools
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lowerdeck
from lowerdeck import registry
from lowerdeck.pte import Pte
from lowerdeck.suite.cases import Sample
from lowerdeck.suite.flows import TargetFlow
from lowerdeck_runners.host.build import HostRunner
from lowerdeck_runners.host.server import Server

_RUNNER = HostRunner(arch="aarch64")


@functools.cache
def _server(delegate: str) -> Server:
    """One build with all the kernels, and one start of QEMU, serve every case."""
    registry.require_tools("host")
    command, folder = _RUNNER.command(), tempfile.TemporaryDirectory(prefix="lowerdeck-")
    _RUNNER.build_with(_RUNNER.kernels(), [delegate], Path(folder.name))
    server = Server(command, Path(folder.name))
    weakref.finalize(server, folder.cleanup)
    return server


@dataclass(frozen=True, kw_only=True)
class Aarch64Flow(TargetFlow):
    delegate: str  # the id of the target's delegate

    @classmethod
    def like(cls, flow: TargetFlow, delegate: str) -> "Aarch64Flow":
        """With that flow's target and tolerances."""
        own = {"name": f"{flow.name}-aarch64", "target": flow._target, "delegate": delegate}
        fields: dict[str, Any] = vars(flow) | own
        return cls(**fields)

    def load(self) -> str:
        _server(self.delegate)
        return f"the aarch64 runtime in QEMU ({_RUNNER.cpu})"

    def execute(self, lowered: "lowerdeck.Lowered", sample: Sample) -> list[Any]:
        load = functools.partial(_server(self.delegate).loaded, Pte(lowered.buffer))
        native = lowered._running_on(load)
        native.verify()
        return super().execute(native, sample)
