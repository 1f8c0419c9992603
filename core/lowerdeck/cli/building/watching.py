"""Finds out which files a job reads, whoever reads them. It is for a worker process only."""

import contextlib
import functools
import os
import site
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors

from lowerdeck.cli.building import state

_SYSTEM = ("/dev", "/proc", "/sys")
_CHANGED = ("", "changed while it was read")


class Reads:
    """The files that were read or looked for, and the folders that were listed."""

    def __init__(self) -> None:
        self._seen: dict[str, str] = {}
        self._listed: set[str] = set()
        self._written: set[str] = set()

    def note(self, path: Any, listed: bool = False, written: bool = False) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return  # a descriptor
        name = os.path.abspath(os.fsdecode(path))
        if is_tool(name) or "__pycache__" in name or "\0" in name:
            return
        if listed:
            self._listed.add(name)
        if name in self._seen:
            return
        if written:
            self._written.add(name)
        self._seen[name] = ""  # Asking for its status leads back here.
        self._seen[name] = state.status(name)

    def stamps(self) -> dict[Path, state.Stamp]:
        stamps = {}
        for name, first in self._seen.items():
            path = Path(name)
            is_file = os.path.isfile(name)
            if name in self._written:
                continue
            if is_file or name in self._listed or not os.path.exists(name):
                stamp = state.stamp(path)
                was_edited = is_file and first not in (stamp[0], state.ABSENT)
                stamps[path] = _CHANGED if was_edited else stamp
        return stamps


_watching: list[Reads] = []


@contextlib.contextmanager
def watched() -> Iterator[Reads]:
    _install()
    _watching.append(reads := Reads())
    try:
        yield reads
    finally:
        _watching.clear()


def is_tool(name: str) -> bool:
    """Whether the path is no input of one job: it is installed, the system's, or scratch."""
    return (name + os.sep).startswith(_tool_folders())


@functools.cache
def _tool_folders() -> tuple[str, ...]:
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    # The build gives its workers a temporary folder of their own.
    folders = [*installed, *map(str, state.own_code()), tempfile.gettempdir(), *_SYSTEM]
    spellings = (os.path.abspath, os.path.realpath)
    return tuple({spelt(folder) + os.sep for folder in folders for spelt in spellings})


@functools.cache
def _install() -> None:
    _tool_folders()
    sys.addaudithook(_on_event)
    # Python has no event for asking whether a file exists, nor for what native code opens.
    os.stat = _noting(os.stat)
    safetensors.safe_open = _noting(safetensors.safe_open)  # type: ignore[misc,assignment]


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watching:
        return
    if event == "open":
        _watching[0].note(arguments[0], written=bool(arguments[2] & (os.O_WRONLY | os.O_CREAT)))
    # Each import lists the folders on the path, and depends on just one name in them.
    elif event in ("os.listdir", "os.scandir") and not _is_importing(sys._getframe(1)):
        _watching[0].note(arguments[0] or ".", listed=True)


def _is_importing(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib"))


def _noting(function: Callable[..., Any]) -> Callable[..., Any]:
    def noted(*args: Any, **kwargs: Any) -> Any:
        if _watching and kwargs.get("dir_fd") is None:
            _watching[0].note(args[0] if args else kwargs.get("path", kwargs.get("filename")))
        return function(*args, **kwargs)

    return noted
