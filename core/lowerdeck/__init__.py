"""Lowers PyTorch models to ExecuTorch programs."""

import importlib
from typing import TYPE_CHECKING, Any

from lowerdeck.errors import (
    AccuracyError,
    ExecutionError,
    InputError,
    LowerdeckError,
    LoweringError,
    PassError,
    UnsupportedError,
    VerificationError,
)

if TYPE_CHECKING:
    from lowerdeck import constants, passes
    from lowerdeck.api import lower
    from lowerdeck.lowered import Lowered
    from lowerdeck.passes.managing.public_manager import PassManager
    from lowerdeck.report import Report

__all__ = [
    "AccuracyError",
    "ExecutionError",
    "InputError",
    "LowerdeckError",
    "Lowered",
    "LoweringError",
    "PassError",
    "PassManager",
    "Report",
    "UnsupportedError",
    "VerificationError",
    "constants",
    "lower",
    "passes",
]

# Loaded on first use, so that `lowerdeck --help` does not import torch.
_HOMES = {
    "lower": "api",
    "Lowered": "lowered",
    "PassManager": "passes.managing.public_manager",
    "Report": "report",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"lowerdeck.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"lowerdeck.{name}")
    raise AttributeError(f"module 'lowerdeck' has no attribute {name!r}")
