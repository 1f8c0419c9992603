"""Reads and writes files. A failure leaves what was there, and no output replaces an input."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

from lowerdeck.errors import InputError
from lowerdeck.util import limits

# By device and inode, which see through links and through a file system that ignores case.
_inputs: ContextVar[dict[tuple[int, int], Path] | None] = ContextVar("inputs", default=None)


@contextlib.contextmanager
def keeping_inputs() -> Iterator[None]:
    """Within this, a file that was read here or given to `keep` cannot be written."""
    token = _inputs.set({})
    try:
        yield
    finally:
        _inputs.reset(token)


def keep(*paths: Path) -> None:
    """Mark inputs that something other than this module reads."""
    if (inputs := _inputs.get()) is not None:
        inputs.update({_identity(path): path for path in paths if os.path.isfile(path)})


def require_no_input(path: Path) -> None:
    """Refuse to replace a file that is an input, or a folder that holds one."""
    inputs = _inputs.get()
    if not inputs or not os.path.exists(path):
        return
    if same := inputs.get(_identity(path)):
        raise InputError(f"cannot write {path}: that would overwrite the input {same}")
    for held in inputs.values() if path.is_dir() else ():
        if held.resolve().is_relative_to(path.resolve()):
            raise InputError(f"cannot replace {path}: it holds the input {held}")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def write_whole(path: str | os.PathLike[str], data: bytes) -> None:
    write_together({Path(path): data})


def write_together(contents: Mapping[Path, bytes], within: Path | None = None) -> None:
    """Write each file beside its destination, and rename them only once all are written.

    Missing folders are made if they are `within` that one, and are removed again on a failure.
    """
    for path in contents:
        require_no_input(path)
    with contextlib.ExitStack() as undo:
        renames = {}
        for path, data in contents.items():
            try:
                for folder in reversed(path.parents):
                    if within and folder.is_relative_to(within) and not folder.is_dir():
                        folder.mkdir(exist_ok=True)
                        undo.callback(_remove_if_empty, folder)
                if path.exists() and not path.is_file():
                    path.write_bytes(data)  # A device or a pipe must not be replaced.
                    continue
                partial = path.resolve().with_name(f".lowerdeck-{secrets.token_hex(4)}")
                undo.callback(partial.unlink, missing_ok=True)
                partial.write_bytes(data)
                renames[partial] = path.resolve()
            except OSError as error:
                raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        for partial, destination in renames.items():
            partial.replace(destination)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def read_bytes(path: Path) -> bytes:
    keep(path)
    try:
        limits.require_size(path, path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None


def require_writable(*paths: Path | None) -> None:
    """Refuse hopeless destinations before the work, and not after it."""
    taken = set()
    for path in filter(None, paths):
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if not path.resolve().parent.is_dir():
            raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
        require_no_input(path)
        if path.resolve() in taken and not path.is_char_device():
            raise InputError(f"cannot write {path}: two of the outputs have that name")
        taken.add(path.resolve())
