"""What it means for outputs to be right. Every tolerance is relative to the signal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

FP32_DB, FP16_DB = 60.0, 35.0
# How much further from float than the quantized reference an emitted program may be.
QUANTIZED_SLACK_DB = 3.0
# An all-zero output has no signal to compare the noise with, so this stands for its level.
SILENCE = 1e-4
_VALUES_AT_ONCE = 2**20


def snr_db(actual: Tensor, expected: Tensor) -> float:
    """Signal-to-noise ratio. Infinities and NaNs must match, and then are left out."""
    actual, expected = (
        torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in (actual, expected)
    )
    noise = signal = count = 0.0
    pieces = (x.reshape(-1).split(_VALUES_AT_ONCE) for x in (actual, expected))
    for pair in zip(*pieces, strict=True):
        ours, theirs = (x.double() for x in pair)
        finite = theirs.isfinite()
        if not finite.all():
            if not torch.allclose(ours[~finite], theirs[~finite], equal_nan=True):
                return -math.inf
            ours, theirs = ours[finite], theirs[finite]
        noise += (ours - theirs).square().sum().item()
        signal, count = signal + theirs.square().sum().item(), count + len(theirs)
    if not math.isfinite(noise):
        return -math.inf
    signal = signal or SILENCE**2 * count
    return 10 * math.log10(signal / noise) if noise else math.inf


def slice_levels(x: Tensor, least: int = 4) -> dict[int, Tensor]:
    """The RMS of each slice, for each axis along which slices have at least that many values."""
    axes = [axis for axis, size in enumerate(x.shape) if size > 1 and x.numel() >= least * size]
    power = x.square()
    return {a: power.mean([other for other in range(x.ndim) if other != a]).sqrt() for a in axes}


def local_level(x: Tensor) -> Tensor:
    """For each value, the RMS of the quietest row or channel that it is in, for broadcasting."""
    level = x.square().mean().sqrt()
    for position, (axis, each) in enumerate(slice_levels(x).items()):
        each = each.reshape(-1, *[1] * (x.ndim - axis - 1))
        level = level.minimum(each) if position else each
    return level


@dataclass(frozen=True)
class Verdict:
    """How one output compares. `problem` is None when it is right."""

    problem: str | None
    snr_db: float | None = None
    reference_snr_db: float | None = None
    unverified: str | None = None  # why a wrong output might have passed too


def _is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def form_problem(actual: Any, expected: Any) -> str | None:
    if not isinstance(expected, Tensor):
        alike = actual == expected or (
            isinstance(expected, float) and math.isclose(actual, expected, rel_tol=1e-3)
        )
        return None if alike else f"is {actual!r}, but PyTorch gives {expected!r}"
    if not isinstance(actual, Tensor):
        return f"is {actual!r}, but PyTorch gives a tensor"
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        mine, theirs = (f"{x.dtype}{list(x.shape)}" for x in (actual, expected))
        return f"is {mine}, but PyTorch gives {theirs}"
    return None


def judge_float(actual: Any, expected: Any, needed_db: float) -> Verdict:
    problem = form_problem(actual, expected)
    if problem or not isinstance(expected, Tensor):
        return Verdict(problem)
    if not _is_inexact(expected):
        wrong = int((actual != expected).sum())
        return Verdict(
            f"differs from PyTorch in {wrong} of {expected.numel()} values" if wrong else None
        )
    ratio = snr_db(actual, expected)
    problem = f"matches PyTorch to {ratio:.1f} dB, and needs {needed_db:.0f} dB"
    return Verdict(None if ratio >= needed_db else problem, ratio)


def judge_quantized(
    actual: Any, expected: Any, references: Sequence[Any], step: float | None, float_db: float
) -> Verdict:
    """Rounding differences grow with depth, so program and reference are each compared to float."""
    problem = form_problem(actual, expected)
    if problem or not isinstance(expected, Tensor):
        return Verdict(problem)
    if not _is_inexact(expected):
        wrong = int(((actual != expected) & (actual != references[0])).sum())
        allowed = max(int((reference != expected).sum()) for reference in references)
        return Verdict(
            f"differs from float and from the quantized reference in {wrong} values"
            if wrong > allowed
            else None
        )
    ratio, bar = snr_db(actual, expected), min(snr_db(r, expected) for r in references)
    if math.isfinite(bar) or bar > 0:
        right = ratio >= min(bar - QUANTIZED_SLACK_DB, float_db)
    else:
        # Integers cannot hold the float model's infinities or NaNs, so compare the rest.
        finite = expected.isfinite() & references[0].isfinite()
        if not finite.all():
            rest = [reference[finite].nan_to_num() for reference in references]
            verdict = judge_quantized(actual[finite], expected[finite], rest, step, float_db)
            # Those that rounding itself made are its cost, and the figures must show it.
            is_spoilt = not torch.equal(finite, expected.isfinite())
            return Verdict(verdict.problem, ratio, bar) if is_spoilt else verdict
        right = False
    if not right and step is not None:
        right = bool(((actual - references[0]).abs() <= step * 1.001).all())
    problem = f"matches float to {ratio:.1f} dB, but the quantized reference does to {bar:.1f} dB"
    return Verdict(None if right else problem, ratio, bar)
