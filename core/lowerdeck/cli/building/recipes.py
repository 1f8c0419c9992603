"""Reads the jobs of a build from `lowerdeck.toml`, or from `[tool.lowerdeck]`."""

import dataclasses
import difflib
import fnmatch
import re
import tomllib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from lowerdeck.errors import InputError
from lowerdeck.util import files

VERSION = 1
_OWN_FILE, _PROJECT_FILE = "lowerdeck.toml", "pyproject.toml"
_DESTINATIONS = ("output", "etrecord", "save-precision", "runner-output")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """One model for one target. Paths in its settings start from `folder`."""

    name: str
    folder: Path
    settings: dict[str, Any]
    budget: dict[str, Any]


def find_config() -> Path:
    """The nearest file with jobs, in this folder or above it."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (own := folder / _OWN_FILE).is_file():
            return own
        if (project := folder / _PROJECT_FILE).is_file() and _section(project) is not None:
            return project
    raise InputError(f"there is no {_OWN_FILE} here, and no {_PROJECT_FILE} with [tool.lowerdeck]")


def read(path: Path) -> list[Recipe]:
    section = _table(_section(path) or {}, str(path))
    require_known(section, ("version", "defaults", "jobs"), str(path))
    if section.get("version", VERSION) != VERSION:
        raise InputError(f"{path} has version {section['version']!r}, and this reads {VERSION}")
    defaults = _keyed(section.get("defaults", {}), "defaults")
    recipes = [
        recipe
        for name, job in _table(section.get("jobs", {}), "jobs").items()
        for recipe in _for_each_target(name, defaults, _keyed(job, f"jobs.{name}"), path)
    ]
    if not recipes:
        raise InputError(f"{path} has no jobs: add a table such as [jobs.my-model]")
    _require_apart(recipes)
    return recipes


def chosen(recipes: Sequence[Recipe], patterns: Sequence[str]) -> list[Recipe]:
    names = [recipe.name for recipe in recipes]
    matches = {each: [each] if each in names else fnmatch.filter(names, each) for each in patterns}
    if missing := [pattern for pattern, found in matches.items() if not found]:
        raise InputError(f"there is no job {missing[0]!r}; the jobs are {', '.join(names)}")
    wanted = set().union(*matches.values()) or names
    return [recipe for recipe in recipes if recipe.name in wanted]


def require_known(keys: Collection[str], known: Collection[str], where: str) -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            raise InputError(f"{where} has an unknown key {key!r}; {hint}")


def _section(path: Path) -> Any:
    try:
        document = tomllib.loads(files.read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    if path.name == _PROJECT_FILE or "tool" in document:
        return _table(document.get("tool", {}), "tool").get("lowerdeck")
    return document


def _table(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{where} must be a table, not a {type(value).__name__}")
    return value


def _keyed(value: Any, where: str) -> dict[str, Any]:
    """Keys are spelt as flags are, and may have underscores as Python's arguments do."""
    table: dict[str, Any] = {}
    for key, item in _table(value, where).items():
        if (flag := key.replace("_", "-")) in table:
            raise InputError(f"{where} has {flag} twice")
        table[flag] = _keyed(item, f"{where}.budget") if key == "budget" else item
    return table


def _for_each_target(
    name: str, defaults: dict[str, Any], job: dict[str, Any], path: Path
) -> Iterator[Recipe]:
    settings = {"target": "xnnpack-fp32", "output": "build/{job}.pte"} | defaults | job
    budget = defaults.get("budget", {}) | job.get("budget", {})
    settings.pop("budget", None)
    several = isinstance(given := settings["target"], list)
    targets = given if several else [given]
    if not targets or not all(isinstance(target, str) for target in targets):
        raise InputError(f"jobs.{name}: target must be a name or a list of names, not {given!r}")
    for target in targets:
        label = re.sub(r"[^\w.]+", "-", target)
        whole = f"{name}-{label}" if several else name
        filled = _filled(settings | {"target": target}, {"job": whole, "target": label})
        yield Recipe(whole, path.resolve().parent, filled, budget)


def _filled(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, names) for item in value]
    if isinstance(value, str):
        return re.sub(r"\{(job|target)\}", lambda match: names[match[1]], value)
    return value


def _require_apart(recipes: Sequence[Recipe]) -> None:
    names: set[str] = set()
    writers: dict[Path, str] = {}
    for recipe in recipes:
        if recipe.name in names:
            raise InputError(f"two jobs have the name {recipe.name}")
        names.add(recipe.name)
        for path in map(recipe.settings.get, _DESTINATIONS):
            if isinstance(path, str):
                first = writers.setdefault((recipe.folder / path).resolve(), recipe.name)
                if first != recipe.name:
                    raise InputError(
                        f"the jobs {first} and {recipe.name} both write {path}: "
                        "put {job} or {target} in its name"
                    )
