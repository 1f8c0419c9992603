"""Turns the `target` and `fallback` arguments into each method's targets."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lowerdeck import registry
from lowerdeck.errors import InputError
from lowerdeck.formats.targets import Targets
from lowerdeck.target import Target


def as_target(given: Any, option: str = "target") -> Target:
    target = registry.make_target(given) if isinstance(given, str) else given
    if not isinstance(target, Target):
        raise InputError(f"{option} must be a name or a target object, not {given!r}")
    if target.max_sram is not None and not (type(target.max_sram) is int and target.max_sram > 0):
        raise InputError(f"max_sram must be a positive number of bytes, not {target.max_sram!r}")
    return target


def targets_by_method(methods: Sequence[str], target: Any, fallback: Any) -> dict[str, Targets]:
    mains, spares = _by_method(methods, target, "target"), _by_method(methods, fallback, "fallback")
    if missing := [name for name in methods if name not in mains]:
        raise InputError(f"target names none for the method {missing[0]}")
    found = {name: Targets(mains[name], spares.get(name)) for name in methods}
    for each in found.values():
        if each.main == each.fallback:
            raise InputError(f"{each.main.name} cannot be its own fallback")
    _require_mixable([target for each in found.values() for target in each])
    return found


def sharing_weights(targets: Targets) -> Targets:
    """With the options that store weights once, as far as the user has left those open."""

    def sharing(target: Target) -> Target:
        for name, value in target.options_to_share_weights.items():
            with contextlib.suppress(InputError):  # The user's other options may rule it out.
                target = (
                    replace(target, **{name: value}) if getattr(target, name) is None else target
                )
        return target

    return Targets(*map(sharing, targets))


def _by_method(methods: Sequence[str], given: Any, option: str) -> dict[str, Target]:
    if given is None and option == "fallback":
        return {}
    if not isinstance(given, Mapping):
        return dict.fromkeys(methods, as_target(given, option))
    if unknown := [name for name in given if name not in methods]:
        raise InputError(f"{option} names {unknown[0]!r}, and the methods are {', '.join(methods)}")
    return {name: as_target(each, option) for name, each in given.items() if each is not None}


def _require_mixable(targets: Sequence[Target]) -> None:
    """One program has one executor here, which can have the stock runtime's delegates beside it."""
    for first in targets:
        for second in (each for each in targets if each != first):
            if not first.mixes:
                raise InputError(f"{first.name} cannot share a program with another target")
            if type(first) is not type(second) and not _run_together(first, second):
                raise InputError(f"nothing can run {first.name} and {second.name} in one program")


def _run_together(first: Target, second: Target) -> bool:
    for one, other in ((first, second), (second, first)):
        if one.partners is not None:
            return other.executor in one.partners
    return Target.executor in (first.executor, second.executor)
