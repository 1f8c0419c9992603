"""The fields of a target or a runner, as command-line flags."""

import argparse
import dataclasses
import re
import types
import typing
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from lowerdeck.errors import InputError
from lowerdeck.util import files

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{self.prog}: {message}")


def whole_number(text: str) -> int:
    """An integer, or a size such as 512K or 2MiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmg])(?:i?b)?", text.lower())
    return int(float(match[1]) * _UNITS[match[2]]) if match else int(text)


@dataclasses.dataclass(frozen=True)
class Kind:
    """What an option takes, as its annotation says."""

    type: Any
    repeats: bool
    choices: tuple[Any, ...] | None

    @classmethod
    def of(cls, hint: Any) -> "Kind":
        for wrappers in ((typing.Annotated,), (types.UnionType, typing.Union), (tuple, list)):
            if is_wrapped := typing.get_origin(hint) in wrappers:
                hint = typing.get_args(hint)[0]
        choices = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else None
        return cls(type(choices[0]) if choices else hint, is_wrapped, choices)

    @property
    def convert(self) -> Callable[[str], Any]:
        return whole_number if self.type is int else self.type


def kinds_of(owner: Any) -> dict[str, Kind]:
    """The options of a target's or a runner's class, which are its fields."""
    hints, fields = (typing.get_type_hints(owner), dataclasses.fields(owner)) if owner else ({}, ())
    return {field.name: Kind.of(hints[field.name]) for field in fields if field.name != "name"}


def parser_for(owner: Any, name: str) -> argparse.ArgumentParser:
    """A field's `metadata["help"]` describes it. A tuple field's flag can be repeated."""
    parser = _Parser(
        prog=name, add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    for key, kind in kinds_of(owner).items():
        text = owner.__dataclass_fields__[key].metadata.get("help", "").replace("%", "%%")
        settings: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if kind.type is not bool:
            action = "append" if kind.repeats else "store"
            settings = {"action": action, "type": kind.convert, "choices": kind.choices}
        parser.add_argument("--" + key.replace("_", "-"), help=text, **settings)
    return parser


def parse(owner: Any, name: str, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Split `arguments` into the owner's options and the positional rest."""
    settings, rest = parse_for_each({name: owner}, arguments)
    return settings[name], rest


def parse_for_each(
    owners: Mapping[str, Any], arguments: Sequence[str]
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Each owner's options by its name, and the words that no owner takes."""
    settings, rest = {}, Counter(arguments)
    for name, owner in owners.items():
        found, left = parser_for(owner, name).parse_known_args(arguments)
        settings[name] = {k: tuple(v) if isinstance(v, list) else v for k, v in vars(found).items()}
        keep_files(settings[name])
        rest &= Counter(left)
    if unknown := [word for word in rest if word.startswith("-")]:
        raise InputError(f"{' or '.join(owners)} has no option {unknown[0]}")
    return settings, [word for word in left if word in rest]


def keep_files(settings: Mapping[str, Any]) -> None:
    """Notes the files that these options name as inputs, which no output may replace."""
    values = (x for each in settings.values() for x in (each if type(each) is tuple else [each]))
    files.keep(*(value for value in values if isinstance(value, Path)))


def only_argument(rest: Sequence[str], what: str) -> str:
    if len(rest) != 1:
        raise InputError(f"expected one {what}, but got {', '.join(rest) or 'none'}")
    return rest[0]
