"""Writes the files whose names Lowerdeck chooses, and replaces only its own unedited ones."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from lowerdeck.errors import InputError
from lowerdeck.util import files

VERSION = 1
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class OwnFiles:
    """The files that one output has in a folder. A hidden record there holds their digests."""

    folder: Path
    output: str  # names the record
    # Where there is no record, as after an earlier release: whether a file is ours and unedited.
    recognizes: Callable[[Path], bool] = lambda path: False

    def write(
        self,
        contents: Mapping[Path, bytes | None],
        named: Mapping[Path, bytes] | None = None,
        prune: bool = False,
    ) -> None:
        """Write all of the files or none. Unchanged ones keep their dates.

        `None` stands for a file that is made later, and is then given to `note`. `named` are files
        that the user named, which replace what is there. With `prune`, our unedited files that
        are not among these are deleted.
        """
        named = named or {}
        if not contents:
            files.write_together(named)
            return
        present, record = self.require_replaceable(contents), self._read()
        others = (path for path in self.folder.rglob("*") if path not in contents) if prune else ()
        stale = [path for path in others if self._is_own(path, _digest(path), record)]
        for path in stale:
            files.require_no_input(path)
        changed = {}
        for path, data in contents.items():
            digest = present[path] if data is None else hashlib.sha256(data).hexdigest()
            # With both digests, it does not matter where among the renames a crash comes.
            if digest:
                record[self._name(path)] = sorted({digest, present[path]} - {""})
            if data is not None and digest != present[path]:
                changed[path] = data
        files.write_together(
            {self._record: _encoded(record), **changed, **named}, self.folder, like=named
        )
        for path in stale:
            path.unlink()

    def note(self, path: Path) -> None:
        """Record a file that a tool has just made for us."""
        if digest := _digest(path):
            files.write_whole(self._record, _encoded(self._read() | {self._name(path): [digest]}))

    def require_replaceable(self, contents: Mapping[Path, bytes | None]) -> dict[Path, str]:
        """Refuse if writing would lose a file of the user's. Gives the files' present digests."""
        for path in contents:
            files.require_no_input(path)
        record, present = self._read(), {path: _digest(path) for path in contents}
        lost = []
        for path, data in contents.items():
            if not os.path.lexists(path) or self._is_own(path, present[path], record):
                continue
            if data is not None and present[path] == hashlib.sha256(data).hexdigest():
                continue
            if self._name(path) in record:
                lost.append(f"{path} (edited since Lowerdeck wrote it)")
            else:
                lost.append(f"{path} (not Lowerdeck's own for this output, or edited since)")
        if lost:
            more = [f"{len(lost) - _NAMES_SHOWN} more"] * (len(lost) > _NAMES_SHOWN)
            raise InputError(
                f"this would overwrite {', '.join(lost[:_NAMES_SHOWN] + more)}: "
                f"move or delete {'them' if lost[1:] else 'it'}, or choose another output"
            )
        return present

    def _is_own(self, path: Path, digest: str, record: Mapping[str, list[str]]) -> bool:
        if record:
            return digest in record.get(self._name(path), ())
        return bool(digest) and self.recognizes(path)

    @property
    def _record(self) -> Path:
        return self.folder / f"{files.OWN_PREFIX}{self.output}.json"

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _read(self) -> dict[str, list[str]]:
        """The digests that each file may have. A record that is damaged vouches for nothing."""
        try:
            saved = json.loads(self._record.read_bytes())
            entries = saved["files"].items() if saved["version"] == VERSION else ()
            return {
                name: list(digests)
                for name, digests in entries
                if not Path(name).is_absolute() and ".." not in Path(name).parts
                if os.path.lexists(self.folder / name)
            }
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            return {}


def _encoded(record: Mapping[str, list[str]]) -> bytes:
    return json.dumps({"version": VERSION, "files": record}, indent=1, sort_keys=True).encode()


def _digest(path: Path) -> str:
    """Empty for anything but a file."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
