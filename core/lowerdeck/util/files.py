"""Reads and writes files. A failure leaves what was there, and no output replaces an input."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

from lowerdeck.errors import InputError
from lowerdeck.util import limits

# How the names of our hidden files start.
OWN_PREFIX = ".lowerdeck-"
# By device and inode, which see through links and through a file system that ignores case.
_inputs: ContextVar[dict[tuple[int, int], Path] | None] = ContextVar("inputs", default=None)


@contextlib.contextmanager
def keeping_inputs(*paths: Path) -> Iterator[None]:
    """Within this, a file that was read here or given to `keep` cannot be written."""
    token = _inputs.set({})
    try:
        keep(*paths)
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


def beside(program: Path, ending: str) -> Path:
    """A name for what goes with a program. Only .pte is dropped, so net.v1 and net.v2 differ."""
    return program.with_name(
        (program.stem if program.suffix.lower() == ".pte" else program.name) + ending
    )


def found_beside(program: Path, suffix: str) -> Path:
    """Where a saved program's file is. Earlier releases dropped any suffix from its name."""
    path = beside(program, suffix)
    earlier = program.with_suffix(suffix)
    return earlier if earlier != program and earlier.exists() and not path.exists() else path


def with_label(given: Path) -> tuple[str | None, Path]:
    """Splits NAME=FILE, unless a file has that very name."""
    label, equals, path = str(given).partition("=")
    is_labelled = equals and label.isidentifier() and not given.exists()
    return (label, Path(path)) if is_labelled else (None, given)


def write_whole(path: str | os.PathLike[str], data: bytes) -> None:
    write_together({Path(path): data})


def write_together(
    contents: Mapping[Path, bytes], within: Path | None = None, like: Iterable[Path] = ()
) -> None:
    """Write each file beside its destination, and rename them only once all are written.

    Missing folders are made if they are `within` that one, and are removed again on a failure.
    Links are followed, and files keep their permissions. A new one is as private as those `like`.
    """
    new_mode = 0o666
    for path in filter(os.path.isfile, like):
        new_mode &= path.stat().st_mode | 0o600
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
                partial = path.resolve().with_name(OWN_PREFIX + secrets.token_hex(4))
                undo.callback(partial.unlink, missing_ok=True)
                partial.touch(0o600 if path.exists() else new_mode, exist_ok=False)
                partial.write_bytes(data)
                if path.exists():
                    _copy_permissions(path, partial)
                renames[partial] = path.resolve()
            except OSError as error:
                raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        for partial, destination in renames.items():
            partial.replace(destination)


def _copy_permissions(source: Path, copy: Path) -> None:
    """Only root can keep another's file as theirs, and some file systems have no permissions."""
    status = source.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(copy, owner, group)
    with contextlib.suppress(PermissionError):
        shutil.copystat(source, copy)  # with any access control list
        if copy.stat().st_gid != status.st_gid:  # What one group may do is not for another.
            copy.chmod(status.st_mode & ~0o070 | (status.st_mode & 0o007) << 3)
    os.utime(copy)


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


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__pycache__", "__MACOSX")


def files_under(path: Path) -> Iterator[Path]:
    """The file itself, or those of a folder all the way down, through links too."""
    if not path.is_dir():
        yield path
    seen = set()
    for folder, folders, names in os.walk(path, followlinks=True):
        seen.add(os.path.realpath(folder))
        new = (name for name in folders if os.path.realpath(Path(folder, name)) not in seen)
        folders[:] = sorted(name for name in new if not is_clutter(name))
        yield from (Path(folder, name) for name in sorted(names) if not is_clutter(name))
