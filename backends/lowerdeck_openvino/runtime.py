"""Tells ExecuTorch's delegate where OpenVINO's library is, here and in the host runner."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path

from lowerdeck.execute.stock import StockExecutor
from lowerdeck.pte import Pte
from lowerdeck.runners import HostLibrary

_VARIABLE = "OPENVINO_LIB_PATH"


def _environment() -> dict[str, str]:
    """The package is found and not imported, since importing it reports to Intel."""
    spec = importlib.util.find_spec("openvino")
    folders = spec.submodule_search_locations or () if spec else ()
    found = (path for folder in folders for path in Path(folder, "libs").glob("libopenvino_c.so*"))
    return dict(zip([_VARIABLE], map(str, found), strict=False))


def find_library() -> None:
    """The delegate looks only once in a process. A library of the user's own choice stays."""
    os.environ.update(_environment() | {k: v for k, v in os.environ.items() if k == _VARIABLE})


def load(pte: Pte, artifacts: Mapping[str, bytes]) -> StockExecutor:
    find_library()
    return StockExecutor(pte.data)


HOST_LIBRARY = HostLibrary("executorch::backend_openvino", environment=_environment)
