"""Kernels that the user wrote in C."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lowerdeck.errors import InputError
from lowerdeck.util import files
from lowerdeck_runners.baremetal import syntax
from lowerdeck_runners.baremetal.code import Code, KernelSet
from lowerdeck_runners.baremetal.generate import describe
from lowerdeck_runners.baremetal.tensors import Tensor


def custom_kernels(options: Sequence[str]) -> KernelSet:
    """Each is NAME=FILE. For my::op.out, the file defines the `ld_custom_kernel` my_op_out."""
    functions_by_source: dict[bytes, list[str]] = {}
    result = KernelSet()
    for option in options:
        name, _, path = option.partition("=")
        function = syntax.identifier(name)
        if "::" not in name or not path or not function.isidentifier():
            raise InputError(f"a custom kernel is NAME=FILE, as in my::op.out=op.c, not {option!r}")
        source = files.read_bytes(Path(path))
        if function.encode() not in source:
            raise InputError(f"{path} must define the function {function}, for {name}")
        functions_by_source.setdefault(source, []).append(function)
        result.add(name, functions=function)(functools.partial(_call, function))
    for source, functions in functions_by_source.items():
        declared = [
            f"ld_status {name}(const ld_value *arguments, int count);" for name in functions
        ]
        stem = f"custom_{functions[0]}"
        result.files[f"{stem}.h"] = "\n".join(['#include "tensor.h"', *declared, ""]).encode()
        result.files[f"{stem}.c"] = source
    return result


def _call(function: str, code: Code, *arguments: Any) -> None:
    code.call(function, *_values(code, arguments))


def _values(code: Code, items: Sequence[Any]) -> tuple[str | None, int]:
    described = [_value(code, item) for item in items]
    return code.declare("ld_value", described) if items else None, len(items)


def _value(code: Code, value: Any) -> str:
    content: Any
    if isinstance(value, Tensor):
        member, content = "tensor", describe(code, value)
    elif isinstance(value, str):
        member, content = "text", syntax.string(value.encode())
    elif isinstance(value, list):
        member, content = "list", _values(code, value)
    elif value is None:
        return "{.kind = LD_NONE}"
    else:
        member, content = "real" if isinstance(value, float) else "integer", value
    return f"{{.kind = LD_{member.upper()}, .{member} = {code.expression(content)}}}"
