"""Every error that Lowerdeck raises on purpose."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowerdeck.report import Report


class LowerdeckError(Exception):
    """The base of all Lowerdeck's errors."""


class InputError(LowerdeckError, ValueError):
    """A model, file, option or tensor that the caller gave is not usable."""


class UnsupportedError(LowerdeckError):
    """An op can run neither on the target nor on its host."""


class LoweringError(LowerdeckError):
    """A stage of the pipeline, or a tool that it calls, failed."""

    def __init__(self, message: str, stage: str = "lower") -> None:
        super().__init__(message)
        self.stage = stage


class PassError(LowerdeckError):
    """A pass, a check or the order of the passes is at fault."""


class ExecutionError(LowerdeckError):
    """A program did not load or run. `phase` is "load" or "run"."""

    def __init__(self, message: str, phase: str = "run") -> None:
        super().__init__(message)
        self.phase = phase


class MissingExecutor(ExecutionError):
    """This machine lacks what it takes to run a program, which may well be right."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "load")


class VerificationError(LowerdeckError):
    """The emitted program disagrees with PyTorch. `report` describes it, if there is one."""

    def __init__(self, message: str, report: "Report | None" = None) -> None:
        super().__init__(message)
        self.report = report


class AccuracyError(VerificationError, LoweringError):
    """The program is right, but its number formats lose too much for it to be of use."""

    def __init__(self, message: str, report: "Report | None" = None) -> None:
        LoweringError.__init__(self, message, "accuracy")
        self.report = report


class Revise(LowerdeckError):
    """An attempt at lowering has learned something, and asks the loop for another.

    `methods` has, by name, each method whose decisions have changed.
    """

    def __init__(self, methods: Mapping[str, Any]) -> None:
        super().__init__(", ".join(methods))
        self.methods = methods


class Refusal(Exception):
    """A rule, rewrite or vendor tool declines an op. The sentence becomes the report's reason."""


def require(condition: object, reason: str) -> None:
    """Refuse the op at hand, with `reason`, unless `condition` holds."""
    if not condition:
        raise Refusal(reason)


def first_line(error: BaseException) -> str:
    """The one line of someone else's exception that is worth showing."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
