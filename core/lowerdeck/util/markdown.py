"""Markdown tables for CI's summaries, in which names and messages stay text."""

import re
from collections.abc import Sequence

_MOST_CHARACTERS = 300
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_MARKUP = re.compile(
    r"[\\`*\[\]<>|&~$!#@]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|:(?=//|\w+:)|(?<=www)\."
)


def printable(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)


def cell(value: object) -> str:
    text = " ".join(printable(str(value)).split())
    text = text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "..."
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", text)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    lines = ["| " + " | ".join(map(cell, row)) + " |" for row in (header, *rows)]
    return [lines[0], "|" + "---|" * len(header), *lines[1:]]
