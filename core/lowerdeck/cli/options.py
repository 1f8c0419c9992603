"""The fields of a target or a runner, as command-line flags."""

import argparse
import dataclasses
import re
import types
import typing
from collections import Counter
from collections.abc import Mapping, Sequence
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


def parser_for(owner: Any, name: str) -> argparse.ArgumentParser:
    """A field's `metadata["help"]` describes it. A tuple field's flag can be repeated."""
    parser = _Parser(
        prog=name, add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    hints = typing.get_type_hints(owner) if owner else {}
    for field in dataclasses.fields(owner) if owner else ():
        if field.name == "name":
            continue
        kind, settings = (
            hints[field.name],
            {"help": field.metadata.get("help", "").replace("%", "%%")},
        )
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = typing.get_args(kind)[0]
        if typing.get_origin(kind) is tuple:
            kind, settings["action"] = typing.get_args(kind)[0], "append"
        if typing.get_origin(kind) is typing.Literal:
            settings["choices"] = typing.get_args(kind)
            kind = type(typing.get_args(kind)[0])
        if kind is bool:
            settings["action"] = argparse.BooleanOptionalAction
        else:
            settings["type"] = whole_number if kind is int else kind
        parser.add_argument("--" + field.name.replace("_", "-"), **settings)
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
        values = (x for v in vars(found).values() for x in (v if isinstance(v, list) else [v]))
        files.keep(*(value for value in values if isinstance(value, Path)))
        rest &= Counter(left)
    if unknown := [word for word in rest if word.startswith("-")]:
        raise InputError(f"{' or '.join(owners)} has no option {unknown[0]}")
    return settings, [word for word in left if word in rest]


def only_argument(rest: Sequence[str], what: str) -> str:
    if len(rest) != 1:
        raise InputError(f"expected one {what}, but got {', '.join(rest) or 'none'}")
    return rest[0]
