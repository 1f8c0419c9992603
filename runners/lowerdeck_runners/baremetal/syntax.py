"""C literals. Whatever text a program holds stays text in them."""

import math
import re
from collections.abc import Sequence
from typing import Any

_ESCAPES = [
    chr(code) if 32 <= code < 127 and chr(code) not in '"\\?' else f"\\{code:03o}"
    for code in range(256)
]
_BYTES_PER_LINE = 64


def string(data: bytes) -> str:
    """Compilers read a string many times faster than a list of numbers."""
    text = data.decode("latin-1")
    starts = range(0, max(len(text), 1), _BYTES_PER_LINE)
    return "\n    ".join(f'"{text[i : i + _BYTES_PER_LINE].translate(_ESCAPES)}"' for i in starts)


def literal(value: Any) -> str:
    """A number, or an initializer from nested sequences. A `str` is C already."""
    if isinstance(value, str):
        return value
    if value is None:
        return "NULL"
    if isinstance(value, Sequence):
        return "{" + ", ".join(map(literal, value)) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    if isinstance(value, float):
        return repr(value)
    return "INT64_MIN" if value == -(2**63) else str(int(value))


def identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text)


def comment(text: str) -> str:
    return "/* " + re.sub(r"[^\w ,.:()\[\]=+>-]", "_", text, flags=re.ASCII) + " */"
