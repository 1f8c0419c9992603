"""Writes files so that a failure leaves what was there."""

import os
import secrets
from pathlib import Path

from lowerdeck.errors import InputError


def write_whole(path: str | os.PathLike[str], data: bytes) -> None:
    """Write beside the destination, then rename, which is atomic."""
    destination = Path(path).resolve()
    if destination.exists() and not destination.is_file():
        destination.write_bytes(data)  # A device or a pipe must not be replaced.
        return
    partial = destination.with_name(f".lowerdeck-{secrets.token_hex(4)}")
    try:
        partial.write_bytes(data)
        partial.replace(destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def require_writable(path: Path) -> None:
    """Refuse a hopeless destination before the work, and not after it."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.resolve().parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
