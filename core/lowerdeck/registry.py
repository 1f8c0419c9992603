"""Finds backends and runners through entry points. Nothing here imports torch."""

import difflib
import functools
import importlib.util
import pkgutil
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from lowerdeck.errors import InputError, first_line

if TYPE_CHECKING:
    from lowerdeck.target import Target


@dataclass(frozen=True)
class Requirement:
    """Something that has to be installed, and the command that installs it."""

    name: str
    install: str
    is_present: Callable[[], object]


def python_package(module: str, extra: str | None = None) -> Requirement:
    command = f'pip install ".[{extra}]"' if extra else "pip install ."
    return Requirement(
        module, f"{command} (in Lowerdeck's checkout)", lambda: importlib.util.find_spec(module)
    )


def debian_program(name: str, package: str) -> Requirement:
    return Requirement(name, f"apt-get install {package}", lambda: shutil.which(name))


@dataclass(frozen=True)
class Backend:
    """What a backend's package exports. Heavy parts are named as "module:attribute"."""

    name: str
    targets: Mapping[str, str]  # each target's name, and a line about it
    # Called with a target's name, and its options by keyword.
    target_class: str
    requirements: Sequence[Requirement] = ()
    # By delegate id or kernel namespace: what runs such a program, as `execute.loading.load` says.
    loaders: Mapping[str, str] = field(default_factory=dict)
    # By delegate id: the `lowerdeck.runners.HostLibrary` that the host runner links.
    host_libraries: Mapping[str, str] = field(default_factory=dict)
    # By delegate id: a function that counts the ops in a `DelegateSite`'s blob, for `inspect`.
    blob_readers: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    # The module whose `FLOWS` the conformance suite runs.
    flows: str | None = None
    # What only some of its targets need, by target.
    target_requirements: Mapping[str, Sequence[Requirement]] = field(default_factory=dict)
    # What a target lowers without, but needs in order to run on its usual executor.
    executor_requirements: Mapping[str, Sequence[Requirement]] = field(default_factory=dict)

    @property
    def missing(self) -> list[Requirement]:
        return [requirement for requirement in self.requirements if not requirement.is_present()]

    def missing_for(self, target: str) -> list[Requirement]:
        own = self.target_requirements.get(target, ())
        return [each for each in (*own, *self.requirements) if not each.is_present()]

    def exported(self, name: str) -> Any:
        """As a package's `__getattr__`, it gives the target class and the `Partitioner` lazily."""
        if name == "Partitioner":
            return pkgutil.resolve_name("lowerdeck.partitioner:partitioner_of")(self.target_class)
        if name != self.target_class.partition(":")[2]:
            raise AttributeError(f"the {self.name} backend has no attribute {name!r}")
        return pkgutil.resolve_name(self.target_class)

    def require_target(self, name: str) -> None:
        if name not in self.targets:
            raise InputError(f"{name!r} is not one of {', '.join(self.targets)}")


@dataclass(frozen=True)
class RunnerEntry:
    """What a runner's package exports, through the `lowerdeck.runners` entry point."""

    name: str
    runner_class: str  # a `lowerdeck.runners.Runner`, as "module:attribute"
    requirements: Sequence[Requirement] = ()


@functools.cache
def _discover(group: str) -> tuple[dict[str, Any], dict[str, str]]:
    found, broken = {}, {}
    for entry in sorted(entry_points(group=f"lowerdeck.{group}"), key=lambda entry: entry.name):
        try:
            found[entry.name] = entry.load()
        except Exception as error:
            broken[entry.name] = first_line(error)
    return found, broken


def backends() -> list[Backend]:
    return list(_discover("backends")[0].values())


def runners() -> list[RunnerEntry]:
    return list(_discover("runners")[0].values())


def broken_plugins() -> dict[str, str]:
    """The plugins that failed to import, with why. One of them must not take the others down."""
    return _discover("backends")[1] | _discover("runners")[1]


def backend_of(target: str) -> Backend:
    known = {name: backend for backend in backends() for name in backend.targets}
    if target not in known:
        close = difflib.get_close_matches(target, known, n=1)
        hint = f"did you mean {close[0]}? " if close else ""
        raise InputError(f"unknown target {target!r}; {hint}the targets are {', '.join(known)}")
    if missing := known[target].missing_for(target):
        raise InputError(f"{target} needs {missing[0].name}: {missing[0].install}")
    return known[target]


def target_class(name: str) -> Any:
    return pkgutil.resolve_name(backend_of(name).target_class)


def make_target(name: str, **options: Any) -> "Target":
    return target_class(name)(name, **options)


def runner_entry(name: str) -> RunnerEntry:
    known = {entry.name: entry for entry in runners()}
    if name not in known:
        raise InputError(f"unknown runner {name!r}; the runners are {', '.join(known)}")
    return known[name]


def runner_class(name: str) -> Any:
    return pkgutil.resolve_name(runner_entry(name).runner_class)


def require_tools(runner: str) -> None:
    for requirement in runner_entry(runner).requirements:
        if not requirement.is_present():
            raise InputError(f"the {runner} runner needs {requirement.name}: {requirement.install}")
