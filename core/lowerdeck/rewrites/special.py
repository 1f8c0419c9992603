"""Special functions and operations on a float's sign and exponent, in elementary ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.tracer import result_of
from lowerdeck.rewrites.table import REWRITES

# B(2), B(4) and so on, for Stirling's series. It is accurate from `_SHIFT` on.
_BERNOULLI, _SHIFT = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66), 8


def _real(x: Tensor) -> Tensor:
    require(not x.is_complex(), "it is complex")
    return x if x.is_floating_point() else x.float()


def _in_double(*ops: Any) -> Any:
    """For a function of one tensor whose terms cancel too much for float32."""

    def register(function: Any) -> Any:
        def rewrite(x: Tensor) -> Tensor:
            return function(_real(x).double()).to(_real(x).dtype)

        rewrite.__name__ = function.__name__
        REWRITES.add(*ops, for_host=True)(rewrite)
        return function

    return register


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term is first."""
    total = x * coefficients[-1]
    for each in reversed(coefficients[1:-1]):
        total = (total + each) * x
    return total + coefficients[0]


@REWRITES.add(aten.signbit.default, for_host=True)
def sign_bit_by_division(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@REWRITES.add(aten.copysign.Tensor, aten.copysign.Scalar, for_host=True)
def copysign_by_choice(x: Tensor, sign: Any) -> Tensor:
    sign = sign if isinstance(sign, Tensor) else torch.tensor(sign)
    size = x.to(result_of(aten.copysign.Tensor, x, sign).dtype)
    return torch.where(sign_bit_by_division(size) != sign_bit_by_division(sign), -size, size)


@REWRITES.add(aten.hypot.default, for_host=True)
def hypot_without_overflow(a: Tensor, b: Tensor) -> Tensor:
    large, small = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    length = large * (torch.where(small == large, 1, small / large).square() + 1).sqrt()
    return torch.where(a.isinf() | b.isinf(), math.inf, length)


@REWRITES.add(aten.fmax.default, aten.fmin.default, for_host=True)
def extreme_without_nans(op: Any, a: Tensor, b: Tensor) -> Tensor:
    return torch.where((b != b) | (a > b if op is aten.fmax.default else a < b), a, b)


@REWRITES.add(aten.angle.default, for_host=True)
def angle_of_real(x: Tensor) -> Tensor:
    return torch.where(x != x, _real(x), (x < 0).to(_real(x).dtype) * math.pi)


@REWRITES.add(aten.frexp.Tensor, for_host=True)
def frexp_by_logarithm(x: Tensor) -> list[Tensor]:
    """The logarithm may be off by one at a power of two, which the quotient then shows."""
    require(x.dtype is not torch.float64, "it is of float64")
    wide, is_plain = x.double(), (x != 0) & x.isfinite()
    power = torch.where(is_plain, wide.abs(), 0.5).log2().floor()
    power = power + (is_plain & (wide.abs() / 2**power >= 1)) + ~is_plain
    return [(wide / 2**power).to(x.dtype), power.int()]


def _shifted(x: Tensor) -> tuple[Tensor, Tensor]:
    """A positive operand, by reflection, and the `_SHIFT` numbers that count up from it."""
    positive = torch.where(x > 0, x, 1 - x)
    return positive + _SHIFT, positive.unsqueeze(-1) + torch.arange(_SHIFT, dtype=x.dtype)


@_in_double(aten.lgamma.default)
def log_gamma_by_stirling(x: Tensor) -> Tensor:
    far, steps = _shifted(x)
    terms = [each / (2 * n * (2 * n - 1)) for n, each in enumerate(_BERNOULLI, 1)]
    found = (far - 0.5) * far.log() - far + _polynomial(1 / (far * far), terms) / far
    found = found + math.log(2 * math.pi) / 2 - steps.log().sum(-1)
    reflected = math.log(math.pi) - ((x - x.round()) * math.pi).sin().abs().log() - found
    return torch.where(x.isinf(), math.inf, torch.where(x > 0, found, reflected))


@_in_double(aten.digamma.default)
def digamma_by_stirling(x: Tensor) -> Tensor:
    far, steps = _shifted(x)
    terms = [0, *(each / (2 * n) for n, each in enumerate(_BERNOULLI, 1))]
    found = far.log() - 0.5 / far - _polynomial(1 / (far * far), terms) - (1 / steps).sum(-1)
    reflected = torch.where(x == x.round(), torch.nan, found - math.pi / (x * math.pi).tan())
    return torch.where(x > 0, found, torch.where(x == 0, -1 / x, reflected))


@REWRITES.add(aten.polygamma.default, for_host=True)
def polygamma_by_stirling(order: int, x: Tensor) -> Tensor:
    if order == 0:
        return x.digamma()
    wide = _real(x).double()
    far, steps = _shifted(wide)
    terms = [x * math.perm(2 * n + order - 1, order - 1) for n, x in enumerate(_BERNOULLI, 1)]
    found = _polynomial(1 / (far * far), [math.factorial(order - 1), *terms]) / far**order
    nearer = 0.5 / far ** (order + 1) + (1 / steps ** (order + 1)).sum(-1)
    found = found + math.factorial(order) * nearer
    # Each derivative of the cotangent is a polynomial in it.
    slope = np.polynomial.Polynomial([0, 1])
    for _ in range(order):
        slope = slope.deriv() * [-math.pi, 0, -math.pi]
    reflected = -found - math.pi * _polynomial(1 / (wide * math.pi).tan(), slope.coef.tolist())
    return torch.where(wide > 0, found * (-1) ** (order + 1), reflected).to(_real(x).dtype)


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x * x) * erfc(x), for x from 0 on. Far out, a continued fraction gives it."""
    near, fraction = x.clamp(max=3), x
    for depth in range(12, 0, -1):
        fraction = x + depth / 2 / fraction
    return torch.where(
        x < 3, (near * near).exp() * (1 - near.erf()), 1 / math.sqrt(math.pi) / fraction
    )


@_in_double(aten.special_erfcx.default)
def erfcx_by_fraction(x: Tensor) -> Tensor:
    tail = _scaled_tail(x.abs())
    return torch.where(x < 0, 2 * (x * x).exp() - tail, tail)


@_in_double(aten.erfc.default)
def erfc_by_fraction(x: Tensor) -> Tensor:
    return torch.where(x < 3, 1 - x.erf(), _scaled_tail(x.abs()) * (-x * x).exp())


def _inverse_tail(tail: Tensor) -> Tensor:
    """The y from 0 on whose erfc is `tail`, by Newton's method on its logarithm."""
    goal = tail.log()
    y = (-goal).sqrt() * 0.9
    for _ in range(4):
        scaled = _scaled_tail(y.abs())
        y = y + (scaled.log() - y * y - goal) * scaled * (math.sqrt(math.pi) / 2)
    return torch.where(tail == 0, math.inf, y)


@_in_double(aten.erfinv.default)
def erfinv_by_newton(x: Tensor) -> Tensor:
    is_tiny = x.abs() < 1e-4
    return torch.where(is_tiny, x * (math.sqrt(math.pi) / 2), _inverse_tail(1 - x.abs()) * x.sign())


@_in_double(aten.special_ndtri.default)
def normal_quantile_by_newton(x: Tensor) -> Tensor:
    return _inverse_tail(2 * torch.minimum(x, 1 - x)) * (x - 0.5).sign() * math.sqrt(2)


def _scaled_bessel(x: Tensor, order: int) -> Tensor:
    """exp(-|x|) * I(x): the mean of a periodic function, or far out an asymptotic series."""
    angles, size = (torch.arange(24, dtype=x.dtype) + 0.5) * (math.pi / 24), x.abs()
    mean = ((size.unsqueeze(-1) * (angles.cos() - 1)).exp() * (order * angles).cos()).mean(-1)
    terms = [1.0]
    for n in range(1, 6):
        terms.append(terms[-1] * ((2 * n - 1) ** 2 - 4 * order**2) / (8 * n))
    far = _polynomial(1 / size, terms) / (2 * math.pi * size).sqrt()
    found = torch.where(size < 30, mean, far)
    return torch.where(size < 1e-4, x / 2 * (-size).exp(), found * x.sign()) if order else found


@_in_double(aten.special_i0e.default)
def scaled_bessel_0(x: Tensor) -> Tensor:
    return _scaled_bessel(x, 0)


@_in_double(aten.special_i1e.default)
def scaled_bessel_1(x: Tensor) -> Tensor:
    return _scaled_bessel(x, 1)


@_in_double(aten.i0.default, aten.special_modified_bessel_i0.default)
def bessel_0(x: Tensor) -> Tensor:
    return _scaled_bessel(x, 0) * x.abs().exp()


@_in_double(aten.special_i1.default, aten.special_modified_bessel_i1.default)
def bessel_1(x: Tensor) -> Tensor:
    return _scaled_bessel(x, 1) * x.abs().exp()
