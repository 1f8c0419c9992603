"""Writes the header through which firmware calls a model."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from lowerdeck.errors import InputError
from lowerdeck_runners.baremetal import syntax
from lowerdeck_runners.baremetal.methods import Method, Port

PROJECT = Path(__file__).with_name("project")
DEFAULT_NAME = "model"
# The project's own files and targets, CMake's, and the headers that a model's would hide.
_TAKEN = (
    *("board", "firmware", "ld", "main", "native", "startup", "stream", "tensor", "ethosu", "m"),
    *("all", "clean", "help", "install", "test", "assert", "float", "limits", "math", "string"),
    *("stddef", "stdint", "stdio", "stdlib"),
)


def require_usable(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise InputError(f"a model's name must be a C identifier, such as wake_word, not {name!r}")
    if name.lower() in _TAKEN:
        raise InputError(f"{name!r} cannot name a model: C or the CMake project already uses it")


def template(file: str, name: str) -> str:
    """One of the project's files, for a model of this name."""
    text = (PROJECT / file).read_text()
    return text.replace("@model@", name).replace("@MODEL@", name.upper())


def harness(name: str = DEFAULT_NAME) -> dict[str, bytes]:
    """The files that make a model into an image which serves the host."""
    files = {file: template(f"{file}.in", name).encode() for file in ("CMakeLists.txt", "main.c")}
    return files | {"board.h": (PROJECT / "board.h").read_bytes()}


def header(
    name: str, methods: Sequence[Method], arena_bytes: int, has_self_test: bool
) -> list[str]:
    prefix, names = name.upper(), list[str]()
    for number, method in enumerate(methods):
        own = syntax.identifier(method.name).upper()
        names.append(f"{own}__{number}" if own in (*names, "COUNT") else own)
    guard = f"{prefix}_H"
    lines = [f"#ifndef {guard}", f"#define {guard}", "", '#include "kernels/tensor.h"', ""]
    lines += [f"#define {prefix}_ARENA_BYTES {arena_bytes}"]
    lines += [f"#define {prefix}_HAS_SELF_TEST {int(has_self_test)}", "", "enum {"]
    lines += [f"  {prefix}_METHOD_{own}," for own in names]
    lines += [f"  {prefix}_METHOD_COUNT", "};"]
    for own, method in zip(names, methods, strict=True):
        for side, ports in zip(("INPUT", "OUTPUT"), method.ports, strict=True):
            for index, port in enumerate(ports):
                lines += ["", syntax.comment(f"{method.name}: {port.tensor}")]
                lines += [f"#define {prefix}_{own}_{side}_{index}_{x}" for x in _facts(port)]
    return [*lines, "", template("model.h.in", name), "#endif"]


def _facts(port: Port) -> Iterator[str]:
    yield f"BYTES {port.tensor.nbytes}"
    yield f"RANK {port.tensor.ndim}"
    if port.tensor.ndim:
        yield f"SHAPE {syntax.literal(port.tensor.shape)}"
    if port.scale:
        yield f"SCALE {port.scale!r}f"
        yield f"ZERO_POINT ({port.zero_point})"
