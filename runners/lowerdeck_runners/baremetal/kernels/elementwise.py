"""Arithmetic, activations, comparisons and where."""

import functools
import math
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from lowerdeck.errors import require
from lowerdeck_runners.baremetal.code import Code
from lowerdeck_runners.baremetal.kernels.table import SUFFIXES, aten, working_type
from lowerdeck_runners.baremetal.tensors import Tensor

Operand = Tensor | float


def apply(code: Code, name: str, out: Tensor, *operands: Operand, options: Any = None) -> None:
    """out = name(operands), in the working type of `out`."""
    bitwise = out.dtype == torch.bool and code.has(f"ld_{name}_u8")
    dtype = torch.bool if bitwise else working_type(out.dtype)
    inputs = [code.typed(operand, dtype) for operand in operands]
    settings = code.declare("float", options) if options else None
    with code.result(out, dtype) as result:
        code.walk(f"ld_{name}_{SUFFIXES[dtype]}", result, *inputs, options=settings)


def _plain(name: str, code: Code, *arguments: Any) -> None:
    apply(code, name, arguments[-1], *arguments[:-1])


def _register(function: Any, name: str, *kernels: str) -> None:
    aten(*kernels, functions=f"ld_{name}_??? ld_{name}_u8")(functools.partial(function, name))


for _name in (
    *("abs", "neg", "sign", "sqrt", "rsqrt", "reciprocal", "sigmoid", "erf"),
    *("exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "maximum", "minimum", "atan2"),
):
    _register(_plain, _name, f"{_name}.out")
for _name in ("mul", "div"):
    _register(_plain, _name, f"{_name}.out", f"{_name}.Scalar_out")
for _name in ("remainder", "fmod"):
    _register(_plain, _name, f"{_name}.Tensor_out", f"{_name}.Scalar_out")
for _name in ("and", "or", "xor"):
    _register(_plain, _name, f"bitwise_{_name}.Tensor_out", f"bitwise_{_name}.Scalar_out")
for _name in ("left_shift", "right_shift"):
    _register(_plain, _name, f"bitwise_{_name}.Tensor_out", f"bitwise_{_name}.Tensor_Scalar_out")
_register(_plain, "div_floor", "floor_divide.out")


def _rounding(name: str, code: Code, x: Tensor, out: Tensor) -> None:
    if x.dtype.is_floating_point:
        apply(code, name, out, x)
    else:
        code.copy(out, x)


for _name in ("floor", "ceil", "round", "trunc"):
    _register(_rounding, _name, f"{_name}.out")


def _with_alpha(name: str, code: Code, a: Operand, b: Operand, alpha: float, out: Tensor) -> None:
    if alpha != 1 and isinstance(b, Tensor):
        scaled = code.scratch(b.shape, working_type(out.dtype))
        apply(code, "mul", scaled, b, alpha)
        b = scaled
    apply(code, name, out, a, b if isinstance(b, Tensor) else b * alpha)


for _name in ("add", "sub"):
    _register(_with_alpha, _name, f"{_name}.out", f"{_name}.Scalar_out")


@aten("rsub.Scalar_out", functions="ld_sub_*")
def rsub(code: Code, a: Tensor, b: float, alpha: float, out: Tensor) -> None:
    _with_alpha("sub", code, b, a, alpha, out)


@aten("div.out_mode", "div.Scalar_mode_out", functions="ld_div_*")
def divide(code: Code, a: Tensor, b: Operand, mode: str | None, out: Tensor) -> None:
    apply(code, f"div_{mode}" if mode else "div", out, a, b)


@aten("pow.Tensor_Scalar_out", "pow.Tensor_Tensor_out", "pow.Scalar_out", functions="ld_pow_*")
def power(code: Code, a: Operand, b: Operand, out: Tensor) -> None:
    if b == 2:
        apply(code, "mul", out, a, a)
    elif b in (0.5, -0.5):
        apply(code, "sqrt" if b == 0.5 else "rsqrt", out, a)
    else:
        apply(code, "pow", out, a, b)


@aten("clamp.out", "clamp.Tensor_out", "hardtanh.out", functions="ld_maximum_* ld_minimum_*")
def clamp(code: Code, x: Tensor, low: Operand | None, high: Operand | None, out: Tensor) -> None:
    with code.result(out, working_type(out.dtype)) as result:
        for name, bound in (("maximum", low), ("minimum", high)):
            if bound is not None:
                apply(code, name, result, x, bound)
                x = result


@aten("relu.out", functions="ld_maximum_*")
def relu(code: Code, x: Tensor, out: Tensor) -> None:
    apply(code, "maximum", out, x, 0)


@aten("leaky_relu.out", functions="ld_leaky_relu_f32")
def leaky_relu(code: Code, x: Tensor, slope: float, out: Tensor) -> None:
    apply(code, "leaky_relu", out, x, options=[slope])


@aten("elu.out", functions="ld_elu_f32")
def elu(code: Code, x: Tensor, alpha: float, scale: float, inner: float, out: Tensor) -> None:
    apply(code, "elu", out, x, options=[alpha, scale, inner])


@aten("gelu.out", functions="ld_gelu_*")
def gelu(code: Code, x: Tensor, approximate: str, out: Tensor) -> None:
    apply(code, "gelu_tanh" if approximate == "tanh" else "gelu", out, x)


@aten("glu.out", functions="ld_sigmoid_f32 ld_mul_f32")
def glu(code: Code, x: Tensor, dim: int, out: Tensor) -> None:
    half = out.shape[dim]
    with code.result(out, working_type(out.dtype)) as result:
        apply(code, "sigmoid", result, x.narrow(dim, half, half))
        apply(code, "mul", result, result, x.narrow(dim, 0, half))


def compare(name: str, code: Code, a: Operand, b: Operand, out: Tensor) -> None:
    """A number is first rounded to the tensor's type, as PyTorch does."""
    examples = [x.meta() if isinstance(x, Tensor) else x for x in (a, b)]
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    common = elementwise_dtypes(*examples, type_promotion_kind=kind)[1]
    dtype = working_type(common)
    inputs = [code.typed(code.typed(x, common), dtype) for x in (a, b)]
    with code.result(out, torch.bool) as result:
        code.walk(f"ld_{name}_{SUFFIXES[dtype]}", result, *inputs)


def _mirrored(name: str, code: Code, a: Operand, b: Operand, out: Tensor) -> None:
    compare(name, code, b, a, out)


for _name in ("eq", "ne", "lt", "le"):
    _register(compare, _name, f"{_name}.Tensor_out", f"{_name}.Scalar_out")
_register(_mirrored, "lt", "gt.Tensor_out", "gt.Scalar_out")
_register(_mirrored, "le", "ge.Tensor_out", "ge.Scalar_out")


@aten("isnan.out", functions="ld_ne_*")
def isnan(code: Code, x: Tensor, out: Tensor) -> None:
    compare("ne", code, x, x, out)


@aten("isinf.out", functions="ld_abs_f32 ld_eq_f32")
def isinf(code: Code, x: Tensor, out: Tensor) -> None:
    working_type(x.dtype)
    magnitude = code.scratch(x.shape, torch.float32)
    apply(code, "abs", magnitude, x)
    compare("eq", code, magnitude, math.inf, out)


def _logical(name: str, code: Code, a: Tensor, b: Operand, out: Tensor) -> None:
    with code.result(out, torch.bool) as result:
        apply(code, name, result, a, b)


for _name in ("and", "or", "xor"):
    _register(_logical, _name, f"logical_{_name}.out")


@aten("logical_not.out", functions="ld_xor_u8")
def logical_not(code: Code, x: Tensor, out: Tensor) -> None:
    _logical("xor", code, x, True, out)


@aten("bitwise_not.out", functions="ld_xor_*")
def bitwise_not(code: Code, x: Tensor, out: Tensor) -> None:
    require(not x.dtype.is_floating_point, "it takes integers")
    apply(code, "xor", out, x, -1)


@aten("where.self_out", functions="ld_where_*")
def where(code: Code, condition: Tensor, a: Operand, b: Operand, out: Tensor) -> None:
    choices = [code.typed(x, out.dtype) for x in (a, b)]
    code.walk(f"ld_where_{out.dtype.itemsize}", out, code.typed(condition, torch.bool), *choices)


@aten("masked_fill.Scalar_out", functions="ld_where_*")
def masked_fill(code: Code, x: Tensor, mask: Tensor, value: float, out: Tensor) -> None:
    where(code, mask, value, x, out)
