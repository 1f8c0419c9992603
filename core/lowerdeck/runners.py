"""What a runner is: something that builds an executable around a .pte, and runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowerdeck.errors import LoweringError
from lowerdeck.pte import Pte
from lowerdeck.pte.manifest import Manifest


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

    def check_program(self, pte: Pte) -> None:  # noqa: B027
        """Raise if a program that has only this runner's kernels still cannot be built."""

    def check_delegates(self, pte: Pte) -> None:  # noqa: B027
        """Raise `LoweringError` for a delegate that it cannot run. Lowering for it asks this."""

    @abstractmethod
    def build(self, pte: Pte, artifacts: Mapping[str, bytes], folder: Path) -> Manifest: ...

    @abstractmethod
    def run(
        self, pte: Pte, artifacts: Mapping[str, bytes], method: str, inputs: Sequence[Any]
    ) -> Execution: ...

    def instructions_by_call(
        self, pte: Pte, artifacts: Mapping[str, bytes], method: str, inputs: Sequence[Any]
    ) -> dict[int, int]:
        """For `explain`: what each of the method's calls executes, by its position, if counted."""
        return {}


def require_delegates(pte: Pte, runner: str, available: Collection[str]) -> None:
    if lacking := [name for name in pte.delegates if name not in available]:
        raise LoweringError(
            f"the {runner} runner has no delegate {', '.join(lacking)}; it has "
            f"{', '.join(sorted(available)) or 'none'}: choose another target or runner",
            "build",
        )


@dataclass(frozen=True)
class HostLibrary:
    """How a backend joins the host runner."""

    cmake_target: str
    # Shared libraries that the backend opens by bare name. Linking them is what lets it find them.
    vendor_libraries: Callable[[], Sequence[Path]] = tuple
    # The variables that the backend reads. The runner sets those that its user has not.
    environment: Callable[[], Mapping[str, str]] = dict
