"""Remembers what each job was built from, to tell whether it has to be built again."""

import dataclasses
import functools
import hashlib
import importlib.util
import json
import os
import re
import site
import sys
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from lowerdeck.cli.building.budgets import firmware_figures
from lowerdeck.cli.building.recipes import Recipe
from lowerdeck.util import files

VERSION = 1
# The variables that choose one of our own tools.
_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS", "CMSIS_PATH", "QNN_SDK_ROOT")
# Those of the shell, the terminal and the session, which libraries read for no result of theirs.
_INCIDENTAL = re.compile(
    r"_|(OLD)?PWD|SHLVL|SHELL|(LOG|USER)NAME|L?USER|LNAME|PATH|PYTHON.*|PYTEST_.*|TE?MP(DIR)?|.*TERM.*"
    r"|COLUMNS|LINES|.*COLOR|LANG.*|LC_.*|CI|GITHUB_.*|SSH_.*|XDG_.*|.*_NUM_THREADS"
    r"|LOWERDECK_VERBOSE|TORCHINDUCTOR_.*"
)
ALL_VARIABLES = "*"
_PLUGINS = ("lowerdeck.backends", "lowerdeck.runners")
ABSENT, _FOLDER = "absent", "a folder"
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
    variables: dict[str, str] = dataclasses.field(default_factory=dict)  # digests, never values
    unseen: str | None = None  # a program that it ran, whose reads are not known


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
        for name, digest in variable_digests(record.variables, recipe.folder).items():
            if digest != record.variables[name]:
                return f"{'the environment' if name == ALL_VARIABLES else name} changed"
        if record.unseen and "watch" not in recipe.settings:
            return f"it runs {record.unseen}, and has no `watch` to say what that reads"
        for stamps in (record.inputs, record.outputs):
            for name, (seen, digest) in stamps.items():
                if seen == _FOLDER:
                    if folder_stamp(recipe.folder / name) != (seen, digest):
                        return f"{name} changed"
                elif (now := status(recipe.folder / name)) != seen:
                    if _contents(recipe.folder / name) != digest:
                        return f"{name} {'is gone' if now == ABSENT else 'changed'}"
                    stamps[name] = now, digest
        return None

    def save(self) -> None:
        jobs = {name: vars(record) for name, record in self.records.items()}
        self._path.parent.mkdir(exist_ok=True)
        files.write_whole(self._path, json.dumps({"version": VERSION, "jobs": jobs}).encode())


def settings_digest(recipe: Recipe) -> str:
    """The budget is not a part of it, since kept figures can be held to a new one.

    Only the names of those that are measured on request are.
    """
    watched = map(str, listed(recipe.settings.get("watch-env")))
    variables = {name: os.environ.get(name) for name in (*_VARIABLES, *watched)}
    on_request = firmware_figures(recipe.budget)
    text = json.dumps([sorted(recipe.settings.items()), variables, on_request], default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def variable_digests(names: Iterable[str], project: Path) -> dict[str, str]:
    """Every job depends on PYTHONPATH. It counts by the folders that it names, from the project."""
    values: dict[str, Any] = {name: os.environ.get(name) for name in names}
    if ALL_VARIABLES in values:
        values[ALL_VARIABLES] = sorted(x for x in os.environ.items() if not is_incidental(x[0]))
    paths = map(Path, shared_import_folders())
    values["PYTHONPATH"] = [
        p.relative_to(project) if p.is_relative_to(project) else p for p in paths
    ]
    return {
        name: ABSENT if value is None else hashlib.sha256(ascii(value).encode()).hexdigest()
        for name, value in values.items()
    }


def is_incidental(variable: str) -> bool:
    return bool(_INCIDENTAL.fullmatch(variable))


def shared_import_folders() -> list[str]:
    text = os.environ.get("PYTHONPATH")
    return list(map(os.path.abspath, text.split(os.pathsep))) if text else []


@functools.cache
def package_folders() -> tuple[str, ...]:
    return (*site.getsitepackages(), site.getusersitepackages())


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def status(path: Path | str) -> str:
    """While this stays the same, so do the contents, and a large file need not be read."""
    try:
        found = os.stat(path)
    except OSError:
        return ABSENT
    times = f"{found.st_mtime_ns} {found.st_ctime_ns}"
    return f"{found.st_dev} {found.st_ino} {found.st_size} {times}{_link(path)}"


def stamp(path: Path) -> Stamp:
    return status(path), _contents(path)


def folder_stamp(path: Path) -> Stamp:
    """For a folder that a job asked for and did not list, so that what it holds does not count."""
    return _FOLDER, _link(path) if os.path.isdir(path) else ABSENT


def _contents(path: Path) -> str:
    """A digest of a file, or of the names in a folder."""
    try:
        if path.is_dir():
            digest = hashlib.sha256(os.fsencode("/".join(sorted(names_in(path)))))
        elif path.is_file():
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
        else:
            return ABSENT
    except OSError:
        return ABSENT
    return digest.hexdigest() + _link(path)


def _link(path: Path | str) -> str:
    """Where a link points counts too, since code finds a file's neighbours by its real place."""
    try:
        return f" -> {os.readlink(path)}"
    except OSError:
        return ""


def names_in(folder: Path | str) -> set[str]:
    try:
        return {name for name in os.listdir(folder) if not files.is_clutter(name)}
    except OSError:
        return set()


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


def _tools() -> str:
    """Python, each installed package, and our own code, which in a checkout keeps its version."""
    digest = hashlib.sha256(sys.version.encode())
    installed = {found for folder in sys.path for found in Path(folder).glob("*.dist-info")}
    for package in sorted(installed, key=lambda path: (path.name, path)):
        digest.update(os.fsencode(package.name) + _contents(package / "RECORD").encode())
    for folder in package_folders():  # A module can be put there by hand, or reached by a .pth.
        digest.update(_contents(Path(folder)).encode())
        for path in sorted(Path(folder).glob("*.pth")):
            digest.update(_contents(path).encode())
    for root in own_code():
        for path in files.files_under(root):
            digest.update(os.fsencode(path.relative_to(root)) + _contents(path).encode())
    return digest.hexdigest()
