"""Finds and loads Qualcomm's libraries. Nothing here imports torch or downloads anything."""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path

from lowerdeck.errors import InputError
from lowerdeck.registry import Requirement

BACKEND_ID = "QnnBackend"
NAMES = ("libQnnHtp.so", "libQnnSystem.so")


def sdk_root() -> Path | None:
    root = os.environ.get("QNN_SDK_ROOT")
    return Path(root).absolute() if root else None


@functools.cache
def _wheel_folder() -> Path | None:
    spec = importlib.util.find_spec("onnxruntime_qnn")
    return Path(spec.origin).parent if spec and spec.origin else None


LIBRARIES = Requirement(
    "Qualcomm's QNN libraries",
    'pip install ".[qnn]" (in Lowerdeck\'s checkout), or set QNN_SDK_ROOT',
    lambda: sdk_root() or _wheel_folder(),
)


def library_folder() -> Path:
    """Where the x86 libraries are: in the SDK at QNN_SDK_ROOT, or else in the `qnn` extra."""
    root = sdk_root()
    folder = root / "lib" / "x86_64-linux-clang" if root else _wheel_folder()
    if folder is None:
        raise InputError(f"{LIBRARIES.name} are missing: {LIBRARIES.install}")
    for name in NAMES:
        if not (folder / name).is_file():
            hint = "correct QNN_SDK_ROOT or unset it" if root else "QNN needs x86-64 Linux"
            raise InputError(f"{folder} has no {name}: {hint}")
    return folder


@functools.cache
def load_libraries(folder: Path) -> None:
    """ExecuTorch opens them by bare name, which finds a library that is already loaded.

    Load ExecuTorch's native code first: it must not bind to the C++ runtime that these bring.
    """
    for name in NAMES:
        try:
            ctypes.CDLL(str(folder / name))
        except OSError as error:
            raise InputError(f"cannot load {folder / name}: {error}") from None
