"""Finds out which files and variables a job reads, whoever reads them. It is for a worker only."""

import contextlib
import functools
import importlib.machinery
import os
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import safetensors

from lowerdeck.cli.building import state
from lowerdeck.util import files

_SYSTEM, _SHARED_MEMORY = ("/dev", "/proc", "/sys"), "/dev/shm/"
_CHANGED = ("", "changed while it was read")
_STARTS_PROGRAM = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn")
_MODULE_ENDINGS = ("", "/__init__.py", *importlib.machinery.all_suffixes())


class Reads:
    """The files that were read or looked for, the folders that were listed, and the variables."""

    def __init__(self) -> None:
        self._seen: dict[str, str] = {}
        self._listed: dict[str, set[str]] = {}
        self._written: set[str] = set()  # before any look at them
        self._made: set[str] = set()  # or removed, at any time
        self.own_variables: set[str] = set()
        self.unseen: str | None = None

    def note(self, path: Any, listed: bool = False, written: bool = False) -> None:
        if not (name := _input_name(path)):
            return
        if written:
            self._made.add(name)
        if name not in self._seen:
            if written:
                self._written.add(name)
            self._seen[name] = ""  # Asking for its status leads back here.
            self._seen[name] = state.status(name)
        if listed and name not in self._listed:
            self._listed[name] = set()
            self._listed[name] = state.names_in(name)

    def variables(self) -> list[str]:
        return sorted(self.own_variables | _library_variables)

    def stamps(self) -> dict[Path, state.Stamp]:
        stamps = {path: state.stamp(path) for path in _library_sources()}
        for name, first in self._seen.items():
            path = Path(name)
            if name in self._written:
                continue
            if not path.is_dir():
                stamp = state.stamp(path)
                is_as_read = stamp[0] == first or (first == state.ABSENT and name in self._made)
                stamps[path] = stamp if is_as_read else _CHANGED
            elif name in self._listed:
                differing = state.names_in(name) ^ self._listed[name]
                is_as_read = all(os.path.join(name, each) in self._made for each in differing)
                stamps[path] = state.stamp(path) if is_as_read else _CHANGED
            elif not Path.cwd().is_relative_to(path):
                stamps[path] = state.folder_stamp(path)
        return stamps


_watching: list[Reads] = []
_trusted_packages: set[str] = set()
# A library is imported once in a worker, so what it asked for then counts for each later job too.
_library_variables: set[str] = set()
_library_imports: set[str] = set()
_copying_lines: set[tuple[str, int]] = set()  # those that go through the whole environment


@contextlib.contextmanager
def watched() -> Iterator[Reads]:
    _install()
    _watching.append(reads := Reads())
    try:
        yield reads
    finally:
        for name in list(_library_imports):
            _note_module(name, state.shared_import_folders())
        _watching.clear()


def trust_loaded_packages() -> None:
    """From now on, the packages that every job needs count only by their versions."""
    _trusted_packages.update(name.partition(".")[0] for name in sys.modules)
    _library_imports.clear()
    _library_variables.clear()


def note_options(runner: Any) -> None:
    """Note the files and folders that a runner's options name, since CMake reads them unseen."""
    for value in vars(runner).values():
        for path in files.files_under(value) if isinstance(value, Path) else ():
            _watching[0].note(path)


def note_unseen(what: str) -> None:
    _watching[0].unseen = what


def is_tool(name: str) -> bool:
    """Whether the path is no input of one job: it is installed, the system's, or scratch."""
    folder = name + os.sep
    is_system = folder.startswith(_spellings(*_SYSTEM)) and not name.startswith(_SHARED_MEMORY)
    return is_system or folder.startswith(_tool_folders())


def _input_name(path: Any) -> str | None:
    if not isinstance(path, str | bytes | os.PathLike):
        return None  # a descriptor
    # Unlike `abspath`, this keeps "..", which after a link leads somewhere else.
    name = str(Path(os.getcwd(), os.fsdecode(path)))
    is_ours = os.path.basename(name).startswith(files.OWN_PREFIX)
    is_other = is_ours or "__pycache__" in name or "\0" in name or is_tool(os.path.normpath(name))
    return None if is_other else name


def _library_sources() -> Iterator[Path]:
    """The imported files of other installed packages, which people do edit where they lie."""
    for name, module in list(sys.modules.items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        is_source = file.endswith(".py") and _is_installed(file)
        if is_source and name.partition(".")[0] not in _trusted_packages:
            yield Path(file)


def _is_installed(file: str) -> bool:
    return file.startswith(_spellings(*state.package_folders()))


@functools.cache
def _tool_folders() -> tuple[str, ...]:
    installed = [sysconfig.get_path("stdlib"), *state.package_folders()]
    # The build gives its workers a temporary folder of their own.
    return _spellings(*installed, *map(str, state.own_code()), tempfile.gettempdir())


@functools.cache
def _spellings(*folders: str) -> tuple[str, ...]:
    ways = (os.path.abspath, os.path.realpath)
    return tuple({spelt(folder) + os.sep for folder in folders for spelt in ways})


@functools.cache
def _install() -> None:
    for name in ("", os.sep):  # Finding the folders must not itself be watched.
        is_tool(name), _is_installed(name), _is_pythons(name)
    sys.addaudithook(_on_event)
    sys.meta_path.insert(0, _ImportWatcher())
    # Python has no event for asking about a file or a variable, nor for what native code opens.
    for name in ("stat", "lstat", "access", "readlink"):
        setattr(os, name, _noting(getattr(os, name)))
    safetensors.safe_open = _noting(safetensors.safe_open)  # type: ignore[misc,assignment]
    os.environ.__class__ = os.environb.__class__ = _WatchedEnvironment


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watching:
        return
    reads = _watching[0]
    if event == "open":
        written = bool(arguments[2] & (os.O_WRONLY | os.O_CREAT))
        if not written and _is_users_bytecode(arguments[0]):
            # Python trusts it while the source has the same size and second, and now compiles anew.
            raise FileNotFoundError(arguments[0])
        reads.note(arguments[0], written=written)
    elif event in ("os.rename", "os.link", "os.symlink"):
        reads.note(arguments[1], written=True)
    elif event == "os.mkdir":
        reads.note(arguments[0], written=not os.path.exists(arguments[0]))
    # Each import lists the folders on the path, and depends on just one name in them.
    elif event in ("os.listdir", "os.scandir") and not _is_importing(sys._getframe(1)):
        reads.note(arguments[0] or ".", listed=True)
    elif event in ("sqlite3.connect", "ctypes.dlopen") and arguments[0]:
        reads.note(arguments[0])
    elif event in _STARTS_PROGRAM and _is_users_call():
        reads.unseen = os.path.basename(os.fsdecode(arguments[event == "os.spawn"]).split()[0])


def _is_users_bytecode(path: Any) -> bool:
    is_bytecode = isinstance(path, str) and path.endswith(".pyc") and "__pycache__" in path
    return is_bytecode and not is_tool(os.path.abspath(path))


def _is_importing(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib"))


def _caller() -> tuple[str, int]:
    """The file and line of the innermost code that is not Python's own."""
    frame: FrameType | None = sys._getframe()
    while frame and _is_pythons(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else (__file__, 0)


def _is_users_call() -> bool:
    return not is_tool(_caller()[0])


def _is_pythons(file: str) -> bool:
    is_standard = file.startswith(_standard_library()) and not _is_installed(file)
    return is_standard or file.startswith("<") or file == __file__


@functools.cache
def _standard_library() -> tuple[str, ...]:
    return _spellings(sysconfig.get_path("stdlib"))


def _noting(function: Callable[..., Any]) -> Callable[..., Any]:
    def noted(*args: Any, **kwargs: Any) -> Any:
        if _watching and kwargs.get("dir_fd") is None:
            _watching[0].note(args[0] if args else kwargs.get("path", kwargs.get("filename")))
        return function(*args, **kwargs)

    # Libraries look a function up in these sets to learn what it takes.
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        supported.update([noted] * (function in supported))
    return noted


class _ImportWatcher:
    """Notes each place where a new file would satisfy an import, or hide the module found."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        if _watching:
            _note_module(name.rpartition(".")[2], sys.path if path is None else path)
            if path is None and not _is_users_call():
                _library_imports.add(name)


def _note_module(name: str, folders: Sequence[str]) -> None:
    for folder in folders:
        if _input_name(folder) and os.path.isdir(folder or os.curdir):
            for ending in _MODULE_ENDINGS:
                _watching[0].note(os.path.join(folder, name + ending))


class _WatchedEnvironment(type(os.environ)):  # type: ignore[misc]
    def __getitem__(self, name: Any) -> Any:
        if _watching and isinstance(name, str | bytes):
            _note_variable(os.fsdecode(name))
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[Any]:
        # Libraries go through all of them to start a process, and the user's code to find its own.
        if _watching:
            _copying_lines.add(_caller())
            if _is_users_call():
                _watching[0].own_variables.add(state.ALL_VARIABLES)
        return super().__iter__()


def _note_variable(name: str) -> None:
    if _caller() in _copying_lines:
        return
    if _is_users_call():
        _watching[0].own_variables.add(name)
    elif not state.is_incidental(name):
        _library_variables.add(name)
