"""Quantization and dequantization, per tensor and per channel."""

import functools
from typing import Any

import torch

from lowerdeck.errors import require
from lowerdeck_runners.baremetal.code import Code
from lowerdeck_runners.baremetal.kernels.table import LIBRARY, float_type
from lowerdeck_runners.baremetal.tensors import Tensor, dtype_name

_SUFFIXES = {
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.uint16: "u16",
    torch.int32: "i32",
}


def convert(
    code: Code, name: str, x: Tensor, out: Tensor, encoding: tuple[Any, ...], *per_channel: Tensor
) -> None:
    """`name` is such as "quantize_per_tensor". `encoding` is the scale, zero point and bounds."""
    quantizes = name.startswith("quantize")
    real, stored = (x.dtype, out.dtype) if quantizes else (out.dtype, x.dtype)
    require(stored in _SUFFIXES, f"it does not take {dtype_name(stored)}")
    dtype, options = float_type(real), code.declare("ld_encoding", [encoding])
    source = code.typed(x, dtype) if quantizes else x
    with code.result(out, stored if quantizes else dtype) as result:
        code.walk(f"ld_{name}_{_SUFFIXES[stored]}", result, source, *per_channel, options=options)


def _per_tensor(name: str, code: Code, x: Tensor, *rest: Any) -> None:
    convert(code, name, x, rest[-1], rest[:4])


def _per_channel(name: str, code: Code, x: Tensor, scales: Tensor, zeros: Any, *rest: Any) -> None:
    axis, low, high = rest[:3]
    vectors = code.typed(scales, torch.float32), code.typed(zeros or 0, torch.int32)
    spread = [vector.along(axis, x.ndim) if x.ndim else vector.reshape([]) for vector in vectors]
    convert(code, name, x, rest[-1], (0, 0, low, high), *spread)


def _by_tensors(name: str, code: Code, x: Tensor, scale: Tensor, zero: Tensor, *rest: Any) -> None:
    """A scale that is itself a tensor is one channel that spans everything."""
    _per_channel(name, code, x, scale, zero, 0, *rest)


for _verb in ("quantize", "dequantize"):
    for _kernel, _function, _emit in (
        ("per_tensor.out", "per_tensor", _per_tensor),
        ("per_tensor.Tensor_out", "per_channel", _by_tensors),
        ("per_channel.out", "per_channel", _per_channel),
    ):
        LIBRARY.add(
            f"quantized_decomposed::{_verb}_{_kernel}", functions=f"ld_{_verb}_{_function}_*"
        )(functools.partial(_emit, f"{_verb}_{_function}"))
