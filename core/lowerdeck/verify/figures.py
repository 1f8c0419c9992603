"""What the report says of a checked output, and which of those figures deserve a warning."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lowerdeck.report import Channel, Check, OutputCheck, Report
from lowerdeck.util import compare
from lowerdeck.verify.judgement import Output

POOR_QUANTIZATION_DB, _POOR_CHANNEL_DB, _POOR_AGREEMENT = 20.0, 15.0, 0.9
# Fewer values than this give no figure worth reporting for a channel.
_LEAST_VALUES = 8
_ALL_NAN = "PyTorch gives only NaN for it"


def of_output(name: str, output: Output, verdict: compare.Verdict) -> OutputCheck:
    check = OutputCheck(verdict.problem, verdict.snr_db, verdict.reference_snr_db, name)
    check.unverified, actual, expected = verdict.unverified, output.actual, output.expected
    if not isinstance(expected, Tensor) or not expected.numel():
        return check
    if compare.form_problem(actual, expected):
        return check
    if expected.isnan().all():
        return OutputCheck(verdict.problem, None, None, name, unverified=_ALL_NAN)
    if expected.is_floating_point():
        check.worst_channel = _worst_channel(actual, expected)
    elif output.is_choice or expected.dtype == torch.bool:
        check.agreement = (actual == expected).double().mean().item()
    elif output.references and not expected.is_complex():
        check.snr_db = compare.snr_db(actual, expected)
        check.reference_snr_db = compare.snr_db(output.references[0], expected)
    return check


def passed(name: str, output: Output) -> OutputCheck:
    """For a call that gives the report no figures."""
    is_nan = output.expected.numel() and output.expected.isnan().all()
    return OutputCheck(None, None, None, name, unverified=_ALL_NAN if is_nan else None)


def summary(calls: Sequence[OutputCheck], given: int) -> OutputCheck:
    """One output over all calls. The first `given` are the user's, and give the figures."""
    if wrong := next((each for each in calls if each.problem), None):
        return wrong
    compared = [each for each in calls if each.unverified != _ALL_NAN]
    if not compared:
        return dataclasses.replace(calls[0], problem=f"is unverified, since {_ALL_NAN}")
    own = [each for each in calls[:given] if each.unverified != _ALL_NAN] or compared[:1]
    worst = min(own, key=lambda each: (each.snr_db or 0, each.agreement or 0))
    is_verified = not all(each.unverified for each in compared)
    return dataclasses.replace(worst, unverified=None) if is_verified else worst


def warnings_of(check: Check, report: Report) -> Iterator[str]:
    """The costs of the number formats on the checked inputs, unless held-out data has told them."""
    is_measured = any(each.method == check.method for each in report.accuracy)
    advice = "".join(
        f"; {x.module or x.op} ({x.source}) loses most" for x in check.worst_layers[:1]
    )
    advice += "; with calibration data and no floor, lower mends that" * (not is_measured)
    if check.not_run:
        yield f"{check.method} is verified only in part: {check.not_run}"
    for output in check.outputs:
        if found := _poor_channel(check, output) if is_measured else _shortfall(check, output):
            yield f"quantization is poor: {found}{advice}"
        if output.unverified:
            yield f"{output.name} of {check.method} is unverified: {output.unverified}"


def without_figures(output: OutputCheck) -> OutputCheck:
    """For a right output whose figures come from the very inputs that set its ranges."""
    bare = OutputCheck(None, None, None, output.name, unverified=output.unverified)
    return output if output.problem else dataclasses.replace(bare, claims_nothing=True)


def is_poor(check: Check) -> bool:
    return any(_shortfall(check, output) for output in check.outputs)


def _shortfall(check: Check, output: OutputCheck) -> str | None:
    what = f"{output.name} of {check.method}"
    if output.reference_snr_db is not None and output.reference_snr_db < POOR_QUANTIZATION_DB:
        return f"{what} is only {output.reference_snr_db:.1f} dB from float"
    if output.agreement is not None and output.agreement < _POOR_AGREEMENT:
        return f"{what} agrees with PyTorch in only {output.agreement:.0%} of its values"
    return _poor_channel(check, output)


def _poor_channel(check: Check, output: OutputCheck) -> str | None:
    what, channel = f"{output.name} of {check.method}", output.worst_channel
    if channel and channel.snr_db < _POOR_CHANNEL_DB and output.reference_snr_db is not None:
        return f"{channel} of {what} is only {channel.snr_db:.1f} dB from float"
    return None


def _worst_channel(actual: Tensor, expected: Tensor) -> Channel | None:
    """No axis is known to hold the channels, so it is the worst slice along any of them."""
    known = expected.isfinite()
    signal = expected.double().where(known, 0)
    noise = (actual.double() - signal).where(known, 0).nan_to_num(math.inf, math.inf)
    signals, noises, shares = (
        compare.slice_levels(x, _LEAST_VALUES) for x in (signal, noise, (signal != 0).double())
    )
    found = []
    for axis, level in signals.items():
        ratios = (20 * (level / noises[axis]).log10()).nan_to_num(math.inf, math.inf, -math.inf)
        # A channel that a ReLU leaves almost empty has no signal to speak of.
        ratio, index = ratios.where(shares[axis].square() >= 0.5, math.inf).min(0)
        found += [Channel(axis, int(index), float(ratio))] if ratio < math.inf else []
    return min(found, key=lambda channel: channel.snr_db, default=None)
