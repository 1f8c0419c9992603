"""Reads files, and writes them so that a failure leaves what was there."""

import contextlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from lowerdeck.errors import InputError
from lowerdeck.util import limits


def write_whole(path: str | os.PathLike[str], data: bytes) -> None:
    write_together({Path(path): data})


def write_together(contents: Mapping[Path, bytes], within: Path | None = None) -> None:
    """Write each file beside its destination, and rename them only once all are written.

    Missing folders are made if they are `within` that one, and are removed again on a failure.
    """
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


def require_writable(path: Path) -> None:
    """Refuse a hopeless destination before the work, and not after it."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.resolve().parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
