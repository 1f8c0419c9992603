"""Core ML's part in the host runner."""

import sys
from collections.abc import Sequence
from pathlib import Path

from lowerdeck.errors import LoweringError
from lowerdeck.runners import HostLibrary


def _vendor_libraries() -> Sequence[Path]:
    """Core ML is a system framework, so there is nothing to link by path, if this system has it."""
    if sys.platform != "darwin":
        raise LoweringError(
            "the host runner links Core ML on macOS only; "
            "here, `lowerdeck run` without --runner evaluates the program",
            "build",
        )
    return ()


HOST_LIBRARY = HostLibrary("executorch::backend_coreml", _vendor_libraries)
