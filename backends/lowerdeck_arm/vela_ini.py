"""Rewrites a user's Vela configuration so that both of Vela's readers take it in the same way.

Vela documents the format as ConfigParser's, and checks the file with that. Its compiler then reads
it again, and stops in silence at a `#` comment or a `:`, and skips a key in another letter case.
"""

import configparser
import functools
import re

from lowerdeck.errors import InputError

_MEMORIES = {name.lower(): name for name in ("Sram", "Dram", "OnChipFlash", "OffChipFlash")}


@functools.lru_cache(16)
def normalized(text: str, source: str) -> str:
    """Only sections and `key=value` lines, with all that a section inherits written out."""
    parser = configparser.ConfigParser(inline_comment_prefixes=("#", ";"))
    lines = []
    try:
        parser.read_string(text.replace("\r\n", "\n").replace("\r", "\n"), source)
        for section in parser.sections():
            lines.append(f"[{section}]")
            for key, value in _settings(parser, [section]).items():
                _require_readable(key, value, section)
                lines.append(f"{re.sub('^[a-z]+', _as_memory, key)}={value}")
    except configparser.Error as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{source} is not a Vela configuration: {cause}") from None
    return "".join(f"{line}\n" for line in lines)


def _settings(parser: configparser.ConfigParser, chain: list[str]) -> dict[str, str]:
    """Those of the last section in a chain of inheritance, over those of its ancestors."""
    own = dict(parser.items(chain[-1]))
    parent = own.pop("inherit", None)
    if parent in chain:
        raise configparser.Error(f"[{parent}] inherits from itself")
    return own if parent is None else _settings(parser, [*chain, parent]) | own


def _require_readable(key: str, value: str, section: str) -> None:
    """For an unknown memory or port, Vela's own message is just the value."""
    if "\n" in value:
        raise configparser.Error(f"the line after {key} in [{section}] is indented")
    for ending, choices in (("_port", _MEMORIES.values()), ("_mem_area", ("Axi0", "Axi1"))):
        if key.endswith(ending) and value not in choices:
            raise configparser.Error(
                f"{key} in [{section}] is {value!r}, and not one of {', '.join(choices)}"
            )


def _as_memory(word: re.Match[str]) -> str:
    return _MEMORIES.get(word[0], word[0])
