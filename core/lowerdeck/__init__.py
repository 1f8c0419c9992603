"""Lowers PyTorch models to ExecuTorch programs."""

import importlib
from typing import TYPE_CHECKING, Any

from lowerdeck.errors import (
    ExecutionError,
    InputError,
    LowerdeckError,
    LoweringError,
    PassError,
    UnsupportedError,
    VerificationError,
)
from lowerdeck.util.moved import keep_old_names

if TYPE_CHECKING:
    from lowerdeck import constants, passes
    from lowerdeck.api import lower
    from lowerdeck.lowered import Lowered
    from lowerdeck.passes.public_manager import PassManager
    from lowerdeck.report import Report

__all__ = [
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

keep_old_names(
    __name__,
    {
        "compare": "lowerdeck.util.compare",
        "compiling": "lowerdeck.pipeline.compiling",
        "execution": "lowerdeck.execute.loading",
        "exir": "lowerdeck.pte.exir",
        "files": "lowerdeck.util.files",
        "hybrid": "lowerdeck.execute.hybrid",
        "limits": "lowerdeck.util.limits",
        "manifest": "lowerdeck.pte.manifest",
        "pass_manager": "lowerdeck.passes.public_manager",
        "placement": "lowerdeck.formats.placement",
        "progress": "lowerdeck.util.progress",
        "quantize.encodings": "lowerdeck.formats.encodings",
        "quantize.half": "lowerdeck.formats.half",
        "quantize.schemes": "lowerdeck.formats.schemes",
        "runtime": "lowerdeck.execute.stock",
        "signature": "lowerdeck.ir.signature",
        "support": "lowerdeck.suite.support_tables",
        "tensor_files": "lowerdeck.execute.tensor_files",
        "weights_file": "lowerdeck.pte.weights_file",
        "worth": "lowerdeck.passes.lone_movement",
    },
)

# Loaded on first use, so that `lowerdeck --help` does not import torch.
_HOMES = {
    "lower": "api",
    "Lowered": "lowered",
    "PassManager": "passes.public_manager",
    "Report": "report",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"lowerdeck.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"lowerdeck.{name}")
    raise AttributeError(f"module 'lowerdeck' has no attribute {name!r}")
