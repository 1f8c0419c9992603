"""Reads a job's settings as `lowerdeck lower` would read the same flags."""

import dataclasses
import typing
from typing import Any

import typer

from lowerdeck import registry
from lowerdeck.cli import requests
from lowerdeck.cli.building.recipes import Recipe, require_known
from lowerdeck.cli.flags import spelt, takes_flags
from lowerdeck.cli.lower import Lowering
from lowerdeck.errors import InputError

_OWN_KEYS = ("model", "runner-output", "watch", "watch-env")


@dataclasses.dataclass(frozen=True)
class _Option:
    flag: str
    repeats: bool
    is_switch: bool
    can_be_off: bool = True

    def words(self, key: str, value: Any) -> list[str]:
        if self.is_switch != isinstance(value, bool):
            kind = "true or false" if self.is_switch else "a value"
            raise InputError(f"{key} takes {kind}, not {value!r}")
        if isinstance(value, list | dict) and not self.repeats:
            raise InputError(f"{key} takes one value, not {value!r}")
        if isinstance(value, dict):
            value = [f"{name}={item}" for name, item in value.items()]
        return spelt(self.flag, value) if value is not False or self.can_be_off else []


def lowering_of(recipe: Recipe) -> Lowering:
    app = typer.Typer(add_completion=False)
    app.command(context_settings={"ignore_unknown_options": True})(_parsed)
    command, settings = typer.main.get_command(app), recipe.settings
    options = _of_command(command)
    options |= {key: each for key, each in _of_targets(settings).items() if key not in options}
    require_known(settings, [*_OWN_KEYS, "budget", *options], "the job")
    if not isinstance(model := settings.get("model"), str):
        raise InputError('the job needs a model, such as "model.pt2" or "file.py:function"')
    given = ((key, value) for key, value in settings.items() if key in options)
    words = [word for key, value in given for word in options[key].words(key, value)]
    try:
        context = command.make_context("lower", [model, *words])
    except typer.BadParameter as error:
        raise InputError(error.format_message()) from None
    return command.invoke(context)


@takes_flags
def _parsed(lowering: Lowering) -> Lowering:
    return lowering


def _of_command(command: Any) -> dict[str, _Option]:
    options: dict[str, _Option] = {}
    for each in command.params:
        if each.param_type_name == "option":
            flag = max(each.opts, key=len).removeprefix("--")
            option = _Option(flag, each.multiple, each.is_flag, bool(each.secondary_opts))
            options |= dict.fromkeys([flag, each.name.replace("_", "-")], option)
    return options


def _of_targets(settings: dict[str, Any]) -> dict[str, _Option]:
    """The options of the job's targets and of its runner, which are their classes' fields."""
    # What is not a name here is refused later, with the other values.
    given = {key: value for key, value in settings.items() if isinstance(value, str)}
    names = requests.target_names([given["target"], given.get("fallback", "")])
    owners = [registry.target_class(name) for name in names if ":" not in name]
    owners += [registry.runner_class(given["runner"])] if "runner" in given else []
    options = {}
    for owner in owners:
        hints = typing.get_type_hints(owner)
        for name in (field.name for field in dataclasses.fields(owner) if field.name != "name"):
            flag, kinds = name.replace("_", "-"), (hints[name], *typing.get_args(hints[name]))
            repeats = any(typing.get_origin(kind) is tuple for kind in kinds)
            options[flag] = _Option(flag, repeats, bool in kinds)
    return options
