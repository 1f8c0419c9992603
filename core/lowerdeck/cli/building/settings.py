"""Reads a job's settings as the options of `lowerdeck lower`, of its targets and of its runner."""

from collections.abc import Mapping
from typing import Any

from lowerdeck.cli import loading
from lowerdeck.cli.building.recipes import Recipe, require_known
from lowerdeck.cli.flags import called_with, flag_of, options_of
from lowerdeck.cli.lower import Lowering
from lowerdeck.cli.options import Kind, keep_files, kinds_of
from lowerdeck.errors import InputError

_OWN_KEYS = ("model", "runner-output", "watch", "watch-env", "budget")


def read(recipe: Recipe) -> tuple[Lowering, str, loading.Settings]:
    """A job's lowering, its model's name, and the options of its targets and its runner."""
    given, declared = recipe.settings, options_of(Lowering)
    kinds = {name: Kind.of(each.annotation) for name, each in declared.items()}
    defaults = {name: each.default for name, each in declared.items()}
    lowering = called_with(Lowering, defaults | _values(given, kinds, list))
    owners = loading.owners_of([lowering.target], lowering.flags.fallback, lowering.flags.runner)
    theirs = {name: kinds_of(owner) for name, owner in owners.items()}
    keys = [key for each in (kinds, *theirs.values()) for name in each for key in _keys(name)]
    require_known(given, [*_OWN_KEYS, *dict.fromkeys(keys)], "the job")
    if not isinstance(model := given.get("model"), str):
        raise InputError('the job needs a model, such as "model.pt2" or "file.py:function"')
    settings = {name: _values(given, each, tuple) for name, each in theirs.items()}
    for each in settings.values():
        keep_files(each)
    return lowering, model, settings


def _keys(name: str) -> list[str]:
    return [flag_of(name), name.replace("_", "-")]


def _values(given: Mapping[str, Any], kinds: Mapping[str, Kind], several: type) -> dict[str, Any]:
    found = {}
    for name, key in ((x, key) for x in kinds for key in _keys(x) if key in given):
        kind, value = kinds[name], given[key]
        if isinstance(value, list | dict) and not kind.repeats:
            raise InputError(f"{key} takes one value, not {value!r}")
        if isinstance(value, dict):
            value = [f"{what}={item}" for what, item in value.items()]
        items = [_converted(key, kind, x) for x in (value if isinstance(value, list) else [value])]
        found[name] = several(items) if kind.repeats else items[0]
    return found


def _converted(key: str, kind: Kind, value: Any) -> Any:
    if (kind.type is bool) != isinstance(value, bool):
        wanted = "true or false" if kind.type is bool else "a value"
        raise InputError(f"{key} takes {wanted}, not {value!r}")
    try:
        converted = value if kind.type is bool else kind.convert(str(value))
    except ValueError:
        raise InputError(
            f"{key} takes a number of type {kind.type.__name__}, not {value!r}"
        ) from None
    if kind.choices and converted not in kind.choices:
        raise InputError(f"{key} takes one of {', '.join(map(str, kind.choices))}, not {value!r}")
    return converted
