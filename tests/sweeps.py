"""Runs every elementwise function over its whole range on a target, and judges each value.

`float_faults` and `quantized_faults` give a sentence for each function that is wrong. Many
functions share one program, which is far cheaper than lowering each.
"""

import inspect
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

import lowerdeck
from lowerdeck.errors import LowerdeckError, UnsupportedError
from lowerdeck.suite.cases.tools import Lambda


class Probe(NamedTuple):
    name: str
    function: Callable
    inputs: tuple


def run_together(probes, target, **options):
    """Each probe's name, with its outputs or with the error that it raises by itself."""
    if not probes:
        return {}
    inputs = tuple(x.clone() for probe in probes for x in probe.inputs)

    def all_of_them(*given):
        given = iter(given)
        return [p.function(*itertools.islice(given, len(p.inputs))) for p in probes]

    try:
        # Each value is judged here, also where PyTorch's own result is not the nearest.
        calibrated = {"calibration": [inputs], "calibration_method": "minmax", "verify": False}
        lowered = lowerdeck.lower(
            Lambda(all_of_them).eval(), inputs, target, **calibrated | options
        )
        outputs = iter(lowered.run(*inputs))
    except LowerdeckError as error:
        if len(probes) == 1:
            return {probes[0].name: error}
        size = math.ceil(len(probes) / 4)
        parts = [probes[start : start + size] for start in range(0, len(probes), size)]
        return {k: v for part in parts for k, v in run_together(part, target, **options).items()}
    counts = [len(pytree.tree_leaves(each)) for each in all_of_them(*inputs)]
    return {p.name: list(itertools.islice(outputs, n)) for p, n in zip(probes, counts, strict=True)}


def _methods(names):
    return {name: lambda x, *, name=name: getattr(torch, name)(x) for name in names.split()}


def _activations(names):
    return {name: lambda x, *, name=name: getattr(F, name)(x) for name in names.split()}


# These add terms as large as their operand, or 1 if that is less, so a far smaller result is only
# as precise as those terms are. PyTorch's own are no better.
CANCELLING = {
    **_methods("sigmoid erfc logit"),
    **_activations("gelu silu mish softplus logsigmoid hardsigmoid hardswish tanhshrink"),
    **_activations("elu selu celu"),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus_sharp": lambda x: F.softplus(x, beta=4),
    "softplus_early": lambda x: F.softplus(x, beta=0.5, threshold=3),
    "elu_wide": lambda x: F.elu(x, 2.5),
    "sinc": lambda x: torch.sinc(x),
    "logaddexp": lambda x, y: torch.logaddexp(x, y),
    "lerp": lambda x, y: torch.lerp(x, y, 0.25),
}
FUNCTIONS = {
    **_methods("abs neg sign floor ceil round trunc frac square sqrt rsqrt reciprocal"),
    **_methods("exp exp2 expm1 log log2 log10 log1p erf sin cos tan asin acos atan"),
    **_methods("sinh cosh tanh asinh acosh atanh deg2rad"),
    **_activations("relu relu6 hardtanh leaky_relu softsign hardshrink softshrink"),
    **{f"pow_{n}": lambda x, *, n=n: x**n for n in (3, 4, -1, -2, -3, 0.5, 1.5, -0.5, -1.5, 0.375)},
    "power_of_2": lambda x: 2**x,
    "power_of_10": lambda x: 10**x,
    "clamp": lambda x: x.clamp(-2, 300),
    "threshold": lambda x: F.threshold(x, 0.5, -2),
    "round_decimals": lambda x: x.round(decimals=1),
    "div_by_3": lambda x: x / 3,
    "div_of_3": lambda x: 3 / x,
    "remainder_by_3": lambda x: x % 3,
    "fmod_by_3": lambda x: x.fmod(3),
    "floor_divide_by_3": lambda x: x // 3,
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "maximum": lambda x, y: torch.maximum(x, y),
    "minimum": lambda x, y: torch.minimum(x, y),
    "pow": lambda x, y: x**y,
    "atan2": lambda x, y: torch.atan2(x, y),
    "hypot": lambda x, y: torch.hypot(x, y),
    "remainder": lambda x, y: x % y,
    "fmod": lambda x, y: x.fmod(y),
    "floor_divide": lambda x, y: x // y,
    "trunc_divide": lambda x, y: x.div(y, rounding_mode="trunc"),
    "where": lambda x, y: torch.where(x > y, x, y * 0.5),
    **CANCELLING,
}


def _arity(function):
    return sum(
        p.kind is not p.KEYWORD_ONLY for p in inspect.signature(function).parameters.values()
    )


def _operands(function, values, fewer):
    """`values` for a function of one operand, and every pair of `fewer` for one of two."""
    if _arity(function) == 1:
        return (values,)
    return tuple(x.contiguous() for x in torch.cartesian_prod(fewer, fewer).unbind(1))


def _whole_range(dtype, count):
    """Every magnitude of `dtype`, and more of those near poles, ties and overflow points."""
    info = torch.finfo(dtype)
    spread = torch.logspace(math.log2(info.tiny), math.log2(info.max), count, 2, dtype=torch.double)
    usual = torch.logspace(-3, 2, count, dtype=torch.double)
    marks = torch.tensor([0, 0.5, 1, 1.5, math.pi / 2, 2, 2.5, 3, math.pi, 6, 12, 15, 20])
    edges = torch.tensor([1, math.log(info.max), math.log(info.max) + math.log(2), info.max**0.5])
    near = [edges * (1 + side * 4**n * info.eps) for n in range(count // 60) for side in (-1, 1)]
    values = torch.cat([spread, usual, marks, *near]).clamp(max=info.max).to(dtype).float()
    return torch.cat([-values, values]).add(0.0).unique()


def _bounds(function, inputs, slacks):
    """The least and the most that PyTorch gives when each operand may be off by its slack."""
    shares = torch.linspace(-1, 1, 17 if len(inputs) == 1 else 5).tolist()
    moved = [
        [x.double() + share * slack for share in shares]
        for x, slack in zip(inputs, slacks, strict=True)
    ]
    results = torch.stack([function(*operands) for operands in itertools.product(*moved)])
    undefined = results.isnan()
    return results.masked_fill(undefined, math.inf).amin(0), (
        results.masked_fill(undefined, -math.inf).amax(0)
    )


def _describe(wrong, inputs, actual, expected):
    places = wrong.nonzero().flatten().tolist()
    shown = dict.fromkeys(places[index * (len(places) - 1) // 3] for index in range(4))
    examples = "; ".join(
        f"{', '.join(f'{x[i]:.7g}' for x in inputs)} gives {actual[i]:.7g}, not {expected[i]:.7g}"
        for i in shown
    )
    return f"{len(places)} of {len(wrong)}: {examples}"


def _faults(probes, target, judge, options):
    """A refusal is no fault. Where PyTorch's result is NaN, any result will do."""
    faults, results = {}, run_together(probes, target, **options)
    for probe in probes:
        result = results[probe.name]
        if isinstance(result, LowerdeckError):
            if not isinstance(result, UnsupportedError):
                faults[probe.name] = str(result)
            continue
        actual, expected = result[0].double(), probe.function(*(x.double() for x in probe.inputs))
        wrong = ~judge(probe, actual, expected) & ~expected.isnan()
        if wrong.any():
            faults[probe.name] = _describe(wrong, probe.inputs, actual, expected)
    return faults


def float_faults(target, dtype, names=FUNCTIONS, roundings=8, excused=None, **options):
    """For a target that computes in `dtype`. A result may be off by so many `roundings` of its own,
    after two of each operand. Subnormals may be flushed, and the top two binades may overflow.

    `excused` maps a name to a function of the operands, true where the vendor's kernel is wrong.
    """
    info = torch.finfo(dtype)
    values = torch.cat([_whole_range(dtype, 400), torch.tensor([-math.inf, math.inf])])
    fewer, top = _whole_range(dtype, 14), info.max / 4

    def judge(probe, actual, expected):
        slacks = [x.abs().nan_to_num(posinf=0) * info.eps for x in probe.inputs]
        low, high = _bounds(probe.function, probe.inputs, slacks)
        eager = probe.function(*probe.inputs).double()
        undefined = probe.function(*(x.nan_to_num() for x in probe.inputs)).isnan() | eager.isnan()
        huge = [x.isfinite() & (x.abs() > top) for x in probe.inputs]
        overflows = torch.stack(huge).any(0) & ~actual.isfinite()
        actual, low, high = (
            x.clamp(-top, top) for x in (actual, low.fmin(eager), high.fmax(eager))
        )
        size = torch.maximum(low.abs(), high.abs())
        if probe.name in CANCELLING:
            size = size.maximum(sum(x.abs() for x in probe.inputs).clamp(max=1))
        allowed = size * roundings * info.eps / 2 + 4 * info.tiny
        right = (actual >= low - allowed) & (actual <= high + allowed) | overflows | undefined
        excuse = (excused or {}).get(probe.name)
        return right | excuse(*probe.inputs) if excuse else right

    probes = [Probe(n, FUNCTIONS[n], _operands(FUNCTIONS[n], values, fewer)) for n in names]
    return _faults(probes, target, judge, options)


# A quantized value has one range, so each of these is calibrated by itself.
BANDS = {
    "tiny": (-0.01, 0.01),
    "unit": (-0.95, 0.95),
    "usual": (-6, 6),
    "positive": (0.05, 20),
    "negative": (-20, -1),
    "large": (-300, 300),
}
# One step of the widest band is more than a period of these.
_PERIODIC = ("frac", "tan", "remainder_by_3", "fmod_by_3")
# PyTorch hands these over as several ops, whose roundings add up as those of any model do.
_SEVERAL_OPS = ("softsign", "tanhshrink")


def quantized_faults(target, bits, names=FUNCTIONS, bands=BANDS, steps=4, largest=1e9, **options):
    """For a target with activations of so many `bits`. A result may be off by so many `steps` of
    its own range, after one of each operand's. Faults are named "function/band". Operands whose
    result is beyond `largest` are left out, and so is a band whose results are all as small."""

    def step(x):
        return (x.max().clamp(min=0) - x.min().clamp(max=0)) / (2**bits - 1)

    def judge(probe, actual, expected):
        low, high = _bounds(probe.function, probe.inputs, list(map(step, probe.inputs)))
        allowed = steps * step(expected)
        return (actual >= low - allowed) & (actual <= high + allowed)

    probes = []
    for name, band in itertools.product(names, bands):
        if name in _SEVERAL_OPS or (name in _PERIODIC and band == "large"):
            continue
        function, ends = FUNCTIONS[name], BANDS[band]
        inputs = _operands(function, torch.linspace(*ends, 400), torch.linspace(*ends, 20))
        kept = function(*inputs).abs() < largest
        if kept.sum() > 8 and not 0 < function(*inputs)[kept].abs().max() < 1 / largest:
            probes.append(Probe(f"{name}/{band}", function, tuple(x[kept] for x in inputs)))
    return _faults(probes, target, judge, options)
