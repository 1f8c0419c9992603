"""Says whether one output is right: as a whole, in each row and channel, and in each value.

A cheap test picks out what looks wrong. Only then is the graph run with random rounding, which
clears whatever rounding alone can explain.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowerdeck.util import compare
from lowerdeck.util.compare import Verdict, local_level, slice_levels
from lowerdeck.verify.picked_rows import judge_as_set

# The share of a value, and of its neighbours' level, by which it may be off without a second look.
_FP32_SHARE, _FP16_SHARE, _QUANTIZED_SHARE = 1e-3, 5e-2, 2e-2
# The same in multiples of the quantized reference's own error, for a value and for a slice.
_VALUE_NOISE, _SLICE_NOISE = 6.0, 3.0
# How many times the spread of the randomly rounded runs a right value, or slice, can be off.
_VALUE_SPREAD, _SLICE_SPREAD = 4.0, 3.0
# Of the integers that rounding can change, this share more may change on a device.
_UNSEEN_FLIPS = 0.05
# Below this, being no further from float than the quantized reference says next to nothing.
BLIND_DB, _NEAR_DB = 10.0, 20.0
# An fp16 output that is this near to float hides no wrong pass worth looking for.
_CLEARLY_RIGHT_DB = 45.0
# Targets flush subnormal numbers to zero, and keep roots from zero by the smallest normal one.
_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
_ROOT_OF_SMALLEST, _LAST_DIGIT = 4 * math.sqrt(_SMALLEST_NORMAL), torch.finfo(torch.float32).eps


@dataclass
class Output:
    """One output of one call, as the program and as PyTorch computed it."""

    actual: Any
    expected: Any
    needed_db: float
    # Its values when the final graph rounds at random. That is slow, so each is made on demand.
    rounded_otherwise: Callable[[], Iterable[Any]]
    references: Sequence[Any] = ()  # for a quantized program, the final graph's own result first
    step: float | None = None  # of the integer grid that it leaves the target on
    is_choice: bool = False  # integers that name a position, where one off is no nearer than ten
    # Inputs of our own making may be ones that no format computes well, which is nobody's fault.
    is_made_up: bool = False
    picked_axis: int | None = None  # along which the data decides its length
    # Gives a tensor PyTorch's values where only a tie sets the two apart.
    untie: Callable[[Tensor], Tensor] | None = None
    can_be_widened: bool = False  # the target computes in fp16 what the model does in fp32

    @functools.cached_property
    def others(self) -> Tensor:
        return torch.stack(list(self.each_other()))

    def each_other(self) -> Iterator[Tensor]:
        """A run in which even the shape changed counts as one that gave the reference."""
        own = self.references[0] if self.references else self.expected
        return (_real(x if x.shape == own.shape else own) for x in self.rounded_otherwise())


def judge(output: Output) -> Verdict:
    verdict, every = _judge_rows(output), (output.actual, *output.references)
    if not (verdict.problem and output.untie and isinstance(output.expected, Tensor)):
        return verdict
    if any(compare.form_problem(each, output.expected) for each in every):
        return verdict
    actual, *references = map(output.untie, every)
    return _judge_rows(dataclasses.replace(output, actual=actual, references=references))


def is_as_accurate(output: Output, yardstick: Output) -> bool:
    """Whether nothing in an output is further from float than another call's reference is.

    Such an output needs no reference of its own. `yardstick` has been judged in full.
    """
    actual, expected = output.actual, output.expected
    if compare.form_problem(actual, expected) or not isinstance(expected, Tensor):
        return False
    if not (expected.is_floating_point() and expected.numel()):
        return actual.equal(expected)
    if not yardstick.references:
        return compare.snr_db(actual, expected) >= max(
            output.needed_db, _CLEARLY_RIGHT_DB
        ) and not (_float_suspects(output).any())
    if compare.form_problem(yardstick.references[0], expected):
        return False
    bar = compare.snr_db(yardstick.references[0], yardstick.expected)
    if not compare.snr_db(actual, expected) + compare.QUANTIZED_SLACK_DB >= bar >= BLIND_DB:
        return False
    noise = _distance(_real(yardstick.references[0]), _real(yardstick.expected))
    error = _distance(_real(actual), _real(expected))
    values, slices = _quantized_suspects(error, noise, _real(expected), output.step or 0.0)
    return not any(each.any() for each in (values, *slices.values()))


def _judge_rows(output: Output) -> Verdict:
    actual, expected, axis = output.actual, output.expected, output.picked_axis
    every = (actual, expected, *output.references)
    if axis is None or any(compare.form_problem(*_without_rows(axis, x, expected)) for x in every):
        return _judge_in_place(output)
    uneven = next(filter(None, (compare.form_problem(x, expected) for x in every)), None)
    verdict = Verdict(uneven) if uneven else _judge_in_place(output)
    if not verdict.problem:
        return verdict
    reference = next(iter(output.references), None)
    others = list(output.rounded_otherwise())
    return judge_as_set(axis, actual, expected, reference, others) or verdict


def _without_rows(axis: int, *values: Any) -> list[Any]:
    return [x.narrow(axis, 0, 0) if getattr(x, "ndim", 0) > axis else x for x in values]


def _judge_in_place(output: Output) -> Verdict:
    actual, expected = output.actual, output.expected
    problem = compare.form_problem(actual, expected)
    if problem or not isinstance(expected, Tensor) or not expected.numel():
        return Verdict(problem)
    if not (expected.is_floating_point() or expected.is_complex()):
        return Verdict(_integer_problem(output))
    output = dataclasses.replace(output, actual=_without_underflow(actual, expected))
    actual = output.actual
    if output.is_made_up:
        known = expected.isfinite()
        output = dataclasses.replace(
            output,
            actual=actual.where(known, 0),
            expected=expected.where(known, 0),
            references=[each.where(known, 0) for each in output.references],
        )
    return _judge_quantized(output) if output.references else _judge_float(output)


def _without_underflow(actual: Tensor, expected: Tensor) -> Tensor:
    """Gives `actual` PyTorch's value where the two differ by no more than an underflow."""
    level = _rms(_real(expected).nan_to_num(0, 0, 0)) or compare.SILENCE
    negligible = max(_SMALLEST_NORMAL, min(_ROOT_OF_SMALLEST, _LAST_DIGIT * level))
    return expected.where((actual - expected).abs() < negligible, actual)


def _float_suspects(output: Output) -> Tensor:
    actual, expected = _real(output.actual), _real(output.expected)
    share = _FP32_SHARE if output.needed_db >= compare.FP32_DB else _FP16_SHARE
    return _distance(actual, expected) > share * _magnitude(expected)


def _judge_float(output: Output) -> Verdict:
    actual, expected = _real(output.actual), _real(output.expected)
    whole = compare.judge_float(actual, expected, output.needed_db)
    error, suspect = _distance(actual, expected), _float_suspects(output)
    if not (whole.problem or suspect.any()):
        return whole
    # The runs are of our own graph, which may be wrong. So only their spread explains anything.
    runs, spread = output.each_other(), torch.zeros_like(error)
    first = next(runs)
    for run in runs:
        spread = spread.maximum(_distance(run, first))
        # More runs could only widen it.
        if (
            not whole.problem
            and (error <= _VALUE_SPREAD * spread.nan_to_num(posinf=0))[suspect].all()
        ):
            return whole
    # At a boundary, as in `floor`, each run gives either PyTorch's value or the program's.
    theirs, ours = (_distance(output.others, x) <= error / 20 for x in (expected, actual))
    at_boundary = (theirs | ours).all(0) & theirs.any(0) & ours.any(0) & error.isfinite()
    # A format in which a value overflows is too narrow, and repair widens it.
    overflows = output.others.isinf().any(0) & output.can_be_widened
    explained = at_boundary | ((error <= _VALUE_SPREAD * spread) & ~overflows)
    excused = explained if output.is_made_up else at_boundary
    rest = compare.judge_float(actual.where(~excused, expected), expected, output.needed_db)
    problem = whole.problem if rest.problem else _damage(suspect & ~explained, actual, expected)
    return dataclasses.replace(whole, problem=problem)


def _judge_quantized(output: Output) -> Verdict:
    whole = compare.judge_quantized(
        output.actual, output.expected, output.references, output.step, output.needed_db
    )
    if whole.problem and not output.is_made_up:
        return whole
    actual, expected, reference = map(_real, (output.actual, output.expected, output.references[0]))
    step, spread = output.step or 0.0, functools.cache(lambda: _spread(output.others, reference))
    # Integers cannot hold infinities or NaNs, so only the rest says anything.
    known = expected.isfinite() & reference.isfinite()
    error = _distance(actual, expected).minimum(_distance(actual, reference)).where(known, 0)
    noise = _distance(reference, expected).where(known, 0)
    if output.is_made_up:
        # Beyond its calibrated range a kernel may saturate sooner than the reference, as in a sum.
        error = (error - noise.max()).clamp(min=0)

    suspect, suspect_slices = _quantized_suspects(error, noise, expected, step)
    if suspect.any():
        usual = spread().maximum(local_level(spread()))
        if problem := _damage(suspect & (error > _VALUE_SPREAD * usual + step), actual, expected):
            return dataclasses.replace(whole, problem=problem)
    for axis, suspect in suspect_slices.items():
        if suspect.any():
            level = slice_levels(error)[axis]
            usual = slice_levels(spread())[axis]
            wrong = suspect & (level > _SLICE_SPREAD * usual.maximum(usual.nanmedian() / 2) + step)
            if wrong.any():
                index = int((level * wrong).argmax())
                problem = f"is wrong at index {index} of axis {axis}, by {level[index]:.3g} (RMS)"
                return dataclasses.replace(whole, problem=problem)
    is_blind = max(whole.snr_db or 0, whole.reference_snr_db or 0) < BLIND_DB
    # A fault that small would be lost in the noise, and to agree so well is no luck.
    is_near = is_blind and compare.snr_db(actual[known], reference[known]) >= _NEAR_DB
    if whole.problem or (is_blind and not is_near):
        return _judge_against_reference(output, whole, known)
    return whole


def _quantized_suspects(
    error: Tensor, noise: Tensor, expected: Tensor, step: float
) -> tuple[Tensor, dict[int, Tensor]]:
    """The values, and by axis the slices, whose error stands out from the reference's noise."""
    floor = _QUANTIZED_SHARE * _magnitude(expected)
    errors, noises, floors = map(slice_levels, (error, noise, floor))
    return error > _VALUE_NOISE * local_level(noise) + 2 * step + floor, {
        axis: level > _SLICE_NOISE * noises[axis] + step + floors[axis]
        for axis, level in errors.items()
    }


def _judge_against_reference(output: Output, whole: Verdict, known: Tensor) -> Verdict:
    """Where float is no yardstick, the program must be as near the reference as any rounding is."""
    actual, reference = _real(output.actual)[known], _real(output.references[0])[known]
    others = output.others[:, known]
    furthest = max(_rms(_distance(each, reference)) for each in others)
    allowed = 2 * furthest + (output.step or 0) + _QUANTIZED_SHARE * _rms(reference)
    is_dead = _is_flat(actual) and not any(map(_is_flat, (reference, *others)))
    if _rms(_distance(actual, reference)) > allowed or (is_dead and len(actual) > 8):
        ratio = compare.snr_db(actual, reference)
        problem = whole.problem or f"matches even the quantized reference to only {ratio:.1f} dB"
        return dataclasses.replace(whole, problem=problem)
    # If that much error would swallow the signal, then anything would have passed.
    unverified = "rounding alone changes it as much as a fault would"
    can_tell = allowed < _rms(reference) or not furthest
    return dataclasses.replace(whole, problem=None, unverified=None if can_tell else unverified)


def _integer_problem(output: Output) -> str | None:
    actual, expected = output.actual, output.expected
    own = output.references[0] if output.references else expected
    differs = (actual != expected) & (actual != own)
    if not differs.any():
        return None
    others = output.others
    # The runs are of our own graph, which may be wrong. So they must reach both values.
    moves = (others != (own if output.references else others[0])).any(0)
    if output.is_choice:
        seen = (others == actual).any(0) & (others == expected).any(0)
        explained = moves if output.references else seen
    else:
        low, high = others.double().aminmax(dim=0)
        near = [(x.double() - (low + high) / 2).abs() <= high - low for x in (actual, own)]
        explained = moves & near[0] & near[1]
    wrong, count = int((differs & ~explained).sum()), int(differs.sum())
    # Where nearly all can change, what is left to see is whether far more did than ever do.
    most = max(int((each != own).sum()) for each in (*others, expected))
    if wrong <= _UNSEEN_FLIPS * int(moves.sum()) and count <= 2 * most + 1:
        return None
    return f"differs from PyTorch in {int((actual != expected).sum())} of {expected.numel()} values"


def _damage(wrong: Tensor, actual: Tensor, expected: Tensor) -> str | None:
    if not wrong.any():
        return None
    worst = _distance(actual, expected).where(wrong, -1).argmax()
    at = [int(index) for index in torch.unravel_index(worst, wrong.shape)]
    found, wanted = (x.flatten()[worst].item() for x in (actual, expected))
    count = f"{int(wrong.sum())} of {wrong.numel()}"
    return f"is wrong in {count} values, such as {at}: {found:.6g}, where PyTorch has {wanted:.6g}"


def _real(x: Tensor) -> Tensor:
    if x.is_complex():
        return torch.view_as_real(x.resolve_conj()).double()
    return x.double() if x.is_floating_point() else x


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """Zero between equal infinities and between NaNs, and infinite from those to anything else."""
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(math.inf, math.inf).where(~same, 0)


def _magnitude(x: Tensor) -> Tensor:
    size = x.abs().nan_to_num(0, 0, 0)
    return size + local_level(size)


def _spread(others: Tensor, reference: Tensor) -> Tensor:
    return _distance(others, reference).square().mean(0).sqrt()


def _rms(x: Tensor) -> float:
    return x.square().mean().sqrt().item() if x.numel() else 0.0


def _is_flat(x: Tensor) -> bool:
    return bool((x == x[:1]).all())
