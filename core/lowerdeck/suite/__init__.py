"""The conformance suite: what works on a target, case by case."""

import importlib
from typing import TYPE_CHECKING, Any

from lowerdeck.suite.results import ExpectedFailure, Outcome

if TYPE_CHECKING:
    from lowerdeck.suite.cases import Case
    from lowerdeck.suite.flows import Flow, PartitionerFlow, TargetFlow, Trial

__all__ = ["Case", "ExpectedFailure", "Flow", "Outcome", "PartitionerFlow", "TargetFlow", "Trial"]


def __getattr__(name: str) -> Any:
    """Every pytest run imports this package, so torch waits until it is needed."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(
        importlib.import_module(f"{__name__}.{'cases' if name == 'Case' else 'flows'}"), name
    )
