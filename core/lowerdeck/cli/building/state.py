"""Remembers what each job was built from, to tell whether it has to be built again."""

import dataclasses
import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from lowerdeck.cli.building.recipes import Recipe
from lowerdeck.util import files

VERSION = 1
# The variables that choose one of our own tools.
_VARIABLES = ("CC", "CMSIS_PATH", "QNN_SDK_ROOT")
_PLUGINS = ("lowerdeck.backends", "lowerdeck.runners")
ABSENT = "absent"
# A path's `status`, and a digest of what it held.
Stamp = tuple[str, str]


@dataclasses.dataclass
class Record:
    """One job that was built. Paths inside its folder are relative, so the folder can move."""

    settings: str
    tools: str
    inputs: dict[str, Stamp]
    outputs: dict[str, Stamp]
    result: dict[str, Any]


class State:
    def __init__(self, path: Path) -> None:
        self._path, self.tools = path, _tools()
        self.records: dict[str, Record] = {}
        try:
            saved = json.loads(path.read_bytes())
            if saved["version"] == VERSION:
                self.records = {name: Record(**each) for name, each in saved["jobs"].items()}
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            pass  # It only saves time, so one that cannot be read counts as none.

    def why_stale(self, recipe: Recipe) -> str | None:
        record = self.records.get(recipe.name)
        if record is None:
            return "it has not been built"
        if record.settings != settings_digest(recipe):
            return "its options changed"
        if record.tools != self.tools:
            return "the installed packages changed"
        for stamps in (record.inputs, record.outputs):
            for name, (seen, digest) in stamps.items():
                if (now := status(recipe.folder / name)) != seen:
                    if _contents(recipe.folder / name) != digest:
                        return f"{name} {'is gone' if now == ABSENT else 'changed'}"
                    stamps[name] = now, digest
        return None

    def save(self) -> None:
        jobs = {name: vars(record) for name, record in self.records.items()}
        self._path.parent.mkdir(exist_ok=True)
        files.write_whole(self._path, json.dumps({"version": VERSION, "jobs": jobs}).encode())


def settings_digest(recipe: Recipe) -> str:
    """The budget is not a part of it, since kept figures can be held to a new one."""
    watched = map(str, listed(recipe.settings.get("watch-env")))
    variables = {name: os.environ.get(name) for name in (*_VARIABLES, *watched)}
    text = json.dumps([sorted(recipe.settings.items()), variables], default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def status(path: Path | str) -> str:
    """While this stays the same, so do the contents, and a large file need not be read."""
    try:
        found = os.stat(path)
    except OSError:
        return ABSENT
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def stamp(path: Path) -> Stamp:
    return status(path), _contents(path)


def _contents(path: Path) -> str:
    """A digest of a file, or of the names in a folder."""
    try:
        if path.is_dir():
            names = sorted(name for name in os.listdir(path) if not is_clutter(name))
            return hashlib.sha256(os.fsencode("/".join(names))).hexdigest()
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ABSENT


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__pycache__"


def own_code() -> list[Path]:
    """Where Lowerdeck's packages are, and its plugins'."""
    modules = [each.module for group in _PLUGINS for each in entry_points(group=group)]
    names = sorted({module.partition(".")[0] for module in ("lowerdeck", *modules)})
    specs = filter(None, map(importlib.util.find_spec, names))
    return [
        Path(place)
        for spec in specs
        for place in spec.submodule_search_locations or [str(spec.origin)]
    ]


def files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        yield from (Path(folder, name) for name in sorted(names) if not is_clutter(name))


def _tools() -> str:
    """Python, each installed package, and our own code, which in a checkout keeps its version."""
    digest = hashlib.sha256(sys.version.encode())
    installed = {found for folder in sys.path for found in Path(folder).glob("*.dist-info")}
    for package in sorted(installed, key=lambda path: (path.name, path)):
        digest.update(os.fsencode(package.name) + _contents(package / "RECORD").encode())
    for root in own_code():
        for path in files_under(root):
            digest.update(os.fsencode(path.relative_to(root)) + _contents(path).encode())
    return digest.hexdigest()
