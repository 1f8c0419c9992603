"""What a runner is: something that builds an executable around a .pte, and runs it."""

import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowerdeck import files
from lowerdeck.pte import Pte

MANIFEST_VERSION = 1
MANIFEST_NAME = "manifest.json"


@dataclass
class Manifest:
    """What one build holds. `sizes` are in bytes, such as "flash" and "ram"."""

    runner: str
    executable: str  # relative to the build's folder
    kernels: list[str]
    delegates: list[str]
    libraries: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {"version": MANIFEST_VERSION, **dataclasses.asdict(self)}

    def save(self, folder: Path) -> None:
        files.write_whole(folder / MANIFEST_NAME, json.dumps(self.to_dict(), indent=2).encode())


@dataclass
class Execution:
    outputs: list[Any]
    figures: dict[str, float] = field(default_factory=dict)  # such as "instructions"


@dataclass(frozen=True)
class Runner(ABC):
    """Subclasses add their options as fields, which become command-line flags."""

    @abstractmethod
    def kernels(self) -> Collection[str]:
        """The kernels that this runner can link. Lowering for it keeps the host to these."""

    @abstractmethod
    def build(self, pte: Pte, artifacts: Mapping[str, bytes], folder: Path) -> Manifest: ...

    @abstractmethod
    def run(
        self, pte: Pte, artifacts: Mapping[str, bytes], method: str, inputs: Sequence[Any]
    ) -> Execution: ...


@dataclass(frozen=True)
class HostLibrary:
    """How a backend joins the host runner."""

    cmake_target: str
    # Folders in which the executable must find the vendor's shared libraries when it runs.
    search_paths: Callable[[], Sequence[Path]] = tuple
