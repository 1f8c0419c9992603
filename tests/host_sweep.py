"""Runs the host's kernels on negative, large and extreme values of each dtype, against PyTorch."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

from lowerdeck.errors import LowerdeckError, UnsupportedError
from lowerdeck.rules import Rules
from lowerdeck_xnnpack import XnnpackTarget
from sweeps import Probe, run_together

INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DTYPES = (torch.bool, *INTEGERS, *FLOATS)


@dataclass(frozen=True)
class HostOnly(XnnpackTarget):
    rules = Rules()
    trial_run = False


def extremes(dtype):
    """Twenty-four values, with ties among them."""
    if dtype == torch.bool:
        return torch.arange(24) % 3 == 0
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        sizes = [0.1, 0.5, 1, 2.5, 7, 90, 1 / info.eps + 1, info.tiny, info.max, math.inf]
        values = [0.0, -0.0, math.nan, 7, *sizes, *(-size for size in sizes)]
        return torch.tensor(values, dtype=torch.double).to(dtype)
    info = torch.iinfo(dtype)
    sizes = [1, 2, 3, 7, 8, 100, 2**24 + 1, 2**53 + 1, info.max - 1, info.max]
    return torch.tensor([0, 6, info.min, 7, *sizes, *(-size for size in sizes)]).to(dtype)


# A number that the next narrower type does not hold.
_AWKWARD = {dtype: extremes(dtype)[-2 if dtype in INTEGERS else 4].item() for dtype in DTYPES}


def _pairs(dtype):
    return tuple(x.contiguous() for x in torch.meshgrid([extremes(dtype)] * 2, indexing="ij"))


def _divisible(dtype):
    """Without the pairs on which a processor's integer division traps, or PyTorch's overflows."""
    a, b = _pairs(dtype)
    if dtype in INTEGERS:
        b = b.masked_fill((b == 0) | (a == torch.iinfo(dtype).min) & (b == -1), 5)
    elif dtype in FLOATS:
        b = b.masked_fill((a / b).isinf() & a.isfinite() & (b != 0), 5)
    return a, b


def _rows(dtype):
    """Rows of few neighbouring values, so that not every row has a NaN or an infinity."""
    values = extremes(dtype)
    picks = (torch.arange(24)[:, None] + torch.tensor([0, 1, 0, 2, 2, 1])) % 24
    return (torch.cat([values[picks], values[picks * 7 % 24], values[:, None].expand(-1, 6)]),)


def _summable(dtype):
    """Sums of floats depend on their order where they cancel or overflow, so these do neither."""
    (x,) = _rows(dtype)
    return (x.abs().where(x.abs() != torch.finfo(dtype).max, 3) if x.is_floating_point() else x,)


def _long(dtype):
    """Enough terms for a narrow accumulator to stall or overflow, about a mean far from zero."""
    noise = torch.rand(2, 4, 32, 32, generator=torch.Generator().manual_seed(0), dtype=torch.double)
    return ((noise > 0.2 if dtype == torch.bool else noise * 16 + 100).to(dtype),)


def _very_long(dtype):
    return (torch.full([1001, 1003], 0.03 if dtype.is_floating_point else 101).to(dtype),)


def _offset(dtype):
    """A spread that is tiny beside the mean, which a variance in one pass loses."""
    (x,) = _long(torch.double)
    return ((x + (2000 if dtype.itemsize > 2 else 0)).to(dtype),)


def _each(names, module=torch):
    return {name: getattr(module, name) for name in names.split()}


def _calling(names, *args, label="", **kwargs):
    return {
        f"{name}{label}": lambda x, function=function: function(x, *args, **kwargs)
        for name, function in _each(names).items()
    }


def _order(x):
    return torch.arange(x.shape[0] - 1, -1, -1)


def _index(x):
    return (torch.arange(x.numel()).reshape(x.shape) * 5) % x.shape[1]


_UNARY = {
    **_each("abs neg sign floor ceil round trunc sqrt rsqrt reciprocal exp expm1 log log2 log10"),
    **_each("log1p erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sigmoid logit"),
    **_each("isnan isinf logical_not bitwise_not relu"),
    **_each("gelu elu leaky_relu hardtanh", F),
    **{f"to_{str(to)[6:]}": lambda x, to=to: x.to(to) for to in (torch.bool, *FLOATS)},
    **{f"pow_{n}": lambda x, n=n: x**n for n in (3, 6, -1.0, 2.5)},
    **{f"pow_{n}": lambda x, n=n: x**n for n in (0.5, -0.5)},
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "logit_eps": lambda x: x.logit(0.125),
    "clamp": lambda x: x.clamp(2, 99),
    "clamp_wide": lambda x: x.clamp(max=2**53 + 1 if x.dtype == torch.int64 else 100),
    "power_of_3": lambda x: 3**x,
    "and_5": lambda x: x & 5,
    "or_5": lambda x: x | 5,
    "xor_5": lambda x: x ^ 5,
    "left_by_3": lambda x: torch.bitwise_left_shift(x, 3),
    "right_by_3": lambda x: torch.bitwise_right_shift(x, 3),
    "right_by_70": lambda x: torch.bitwise_right_shift(x, 70),
    "remainder_by_7": lambda x: x % 7,
    "remainder_by_minus_7": lambda x: x % -7,
    "floor_divide_by_7": lambda x: x // 7,
    "times_3": lambda x: x * 3,
    "over_3": lambda x: x / 3,
    "plus_3": lambda x: x + 3,
    "from_3": lambda x: 3 - x,
    "times_a_tenth": lambda x: x * 0.1,
    "times_a_million": lambda x: x * 1e6,
    "below_300": lambda x: x < 300,
    "above_minus_1": lambda x: x > -1,
    "at_most_7": lambda x: x <= 7,
    "bucketize": lambda x: torch.bucketize(x, torch.tensor([0, 1, 7, 100]).to(x.dtype)),
}
_BINARY = {
    **_each("add sub mul div maximum minimum atan2 eq ne lt le gt ge pow"),
    **_each("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"),
    **_each("bitwise_left_shift bitwise_right_shift"),
    **{
        f"{name}_{part}": lambda a, b, function=function, cut=cut: function(a, cut(b))
        for name, function in _each("add sub mul div le").items()
        for part, cut in (("row", lambda b: b[0]), ("one", lambda b: b[0, 7]))
    },
    "where": lambda a, b: torch.where(a > b, a, b),
}
_DIVISIONS = {
    **_each("remainder fmod floor_divide"),
    "trunc_divide": lambda a, b: a.div(b, rounding_mode="trunc"),
}
_PICKING = {
    **_calling("amax amin argmax argmin max min any all cummin", 1),
    **_calling("amax amin argmax argmin", 0, label="_down"),
    **_calling("max min any argmax", label="_of_all"),
    **_calling("softmax log_softmax", 1),
    "softmax_down": lambda x: x.t().softmax(0),
    "log_softmax_down": lambda x: x.t().log_softmax(0),
    # Which of a tie comes first is left open, by PyTorch too.
    "topk": lambda x: x.topk(3)[0],
    "topk_least": lambda x: x.topk(3, largest=False)[0],
    "sort": lambda x: x.sort()[0],
    "median": lambda x: x.median(1)[0],
    "max_pool": lambda x: F.max_pool2d(x[None], (1, 3), (1, 2), (0, 1)),
    "max_pool_indices": lambda x: F.max_pool2d(
        x[None], (1, 3), (1, 2), (0, 1), return_indices=True
    ),
}
_MOVING = {
    "cat": lambda x: torch.cat([x, x[:3]]),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(-8, 1),
    "repeat": lambda x: x.repeat(2, 2),
    "expand": lambda x: x[:, None].expand(-1, 2, -1),
    "permute": lambda x: x.t(),
    "tril": lambda x: x.tril(-2),
    "diagonal": lambda x: x.diagonal(-3),
    "unfold": lambda x: x.unfold(0, 3, 2),
    "pad": lambda x: F.pad(x, (1, 2), value=1),
    "pad_with_extreme": lambda x: F.pad(x, (1, 2), value=_AWKWARD[x.dtype]),
    "reflect": lambda x: F.pad(x[None], (1, 2), "reflect"),
    "replicate": lambda x: F.pad(x[None], (1, 2, 2, 1), "replicate"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x.reshape(1, 4, -1, 6), 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x[None], 2),
    "reflect_2d": lambda x: F.pad(x[None], (1, 2, 2, 1), "reflect"),
    "reflect_3d": lambda x: F.pad(x.reshape(1, 8, 9, 6), (1, 2, 2, 1, 0, 3), "reflect"),
    "replicate_1d": lambda x: F.pad(x[None], (1, 2), "replicate"),
    "replicate_3d": lambda x: F.pad(x.reshape(1, 8, 9, 6), (1, 2, 2, 1, 0, 3), "replicate"),
    "index_twice": lambda x: x[_order(x) - 30, (x[:, 0] > 1).long() - 1],
    "select_scatter": lambda x: x.select_scatter(x[:, 0], 1, -2),
    "any_of_axes": lambda x: x.reshape(8, 9, 6).any((0, 2)),
    "nearest": lambda x: F.interpolate(x[None, None], scale_factor=1.5),
    "index": lambda x: x[_order(x) - 30],
    "index_select": lambda x: x.index_select(0, _order(x)),
    "embedding": lambda x: F.embedding(_order(x), x),
    "gather": lambda x: x.gather(1, _index(x)),
    "scatter": lambda x: x.scatter(1, _index(x), x),
    "scatter_value": lambda x: x.scatter(1, _index(x)[:, :2], _AWKWARD[x.dtype]),
    "scatter_add": lambda x: x.scatter_add(1, _index(x), x),
    "index_put": lambda x: x.index_put([_order(x) - 30], x),
    "index_add": lambda x: x.index_put([_order(x)], x, accumulate=True),
    "slice_scatter": lambda x: x.slice_scatter(x[:, :3], 1, 0, 6, 2),
    "masked_fill": lambda x: x.masked_fill(x > 1, 1),
    "masked_scatter": lambda x: x.masked_scatter(x > 1, x),
    "masked_select": lambda x: x.masked_select(x > 1),
    "nonzero": lambda x: x.nonzero(),
}
_SUMMING = {
    **_calling("sum mean prod cumsum", 1),
    **_calling("sum mean cumsum", 0, label="_down"),
    **_calling("sum mean", label="_of_all"),
    "prod_of_all": lambda x: x[3].prod(),
    "sum_in_own_type": lambda x: x.sum(1, dtype=x.dtype),
    "mm": lambda x: x @ torch.ones(6, 2).to(x.dtype),
    "bmm": lambda x: x.reshape(2, -1, 6) @ torch.ones(2, 6, 2).to(x.dtype),
    "avg_pool": lambda x: F.avg_pool2d(x[None], (1, 3)),
}


def _weights(x, *shape):
    steps = torch.arange(math.prod(shape)).reshape(shape) % 5
    return (steps / 64 if x.is_floating_point() else steps).to(x.dtype)


_ACCUMULATING = {
    "long_sum": lambda x: (x / 16 if x.is_floating_point() else x).flatten(1).sum(1),
    "long_sum_of_axes": lambda x: (x / 16 if x.is_floating_point() else x).sum((0, 2, 3)),
    "long_mean": lambda x: x.flatten(1).mean(1),
    "long_mean_of_axes": lambda x: x.mean((0, 2, 3)),
    "long_cumsum": lambda x: x.reshape(16, -1).cumsum(1),
    "prod_of_fractions": lambda x: (x / 128).reshape(-1, 4).prod(1),
    "long_softmax": lambda x: (x / 16).flatten(1).softmax(1),
    "long_log_softmax": lambda x: (x / 16).flatten(1).log_softmax(1),
    "long_avg_pool": lambda x: F.avg_pool2d(x, 30, 2, 1),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, (1, 3)),
    "long_mm": lambda x: x.flatten(1) @ _weights(x, 4096, 3),
    "long_bmm": lambda x: x.flatten(2) @ _weights(x, 2, 1024, 3),
    "linear": lambda x: F.linear(x.flatten(1), _weights(x, 3, 4096), _weights(x, 3)),
    "convolution": lambda x: F.conv2d(x, _weights(x, 2, 4, 16, 16), _weights(x, 2), 8),
    "transposed": lambda x: F.conv_transpose2d(x[:1], _weights(x, 4, 1, 9, 9)),
    "bilinear": lambda x: F.interpolate(x * 1.0, (5, 41), mode="bilinear"),
    "bilinear_by_twos": lambda x: F.interpolate(x, (8, 64), mode="bilinear"),
    "bilinear_aa": lambda x: F.interpolate(x, (5, 7), mode="bilinear", antialias=True),
    "bicubic_aa": lambda x: F.interpolate(x, (5, 7), mode="bicubic", antialias=True),
    "grid_sample": lambda x: F.grid_sample(x, _weights(x, 2, 3, 3, 2) * 16, align_corners=False),
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x + 1)),
    "cdist": lambda x: torch.cdist(x.reshape(8, -1), x.reshape(8, -1) * 0.5, p=1),
    "pdist": lambda x: F.pdist(x.reshape(8, -1)),
}
_VERY_LONG = {
    "mean_of_a_million": lambda x: x.mean(),
    "mean_of_a_million_in_a_row": lambda x: x.flatten().mean(0),
    "sum_of_a_million": lambda x: x.sum(),
    "sum_of_a_million_in_a_row": lambda x: x.flatten().sum(0),
}
_NORMALIZING = {
    "layer_norm": lambda x: F.layer_norm(x, (32, 32)),
    "short_layer_norm": lambda x: F.layer_norm(x, (32,)),
    "group_norm": lambda x: F.group_norm(x, 2),
    "instance_norm": lambda x: F.instance_norm(x),
    "batch_statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "batch_norm": lambda x: F.batch_norm(x, x[0, :, 0, 0], x[0, :, 0, 1] / 64),
    "var": lambda x: x.var((2, 3)),
    "wide_var": lambda x: F.pad(x[:, :1, :1, :1] * 8, (0, 99)).var(3),
    "var_mean": lambda x: torch.var_mean(x, (2, 3)),
}
# The functions, what makes their operands, and by how many roundings a float may be off.
_FAMILIES = (
    (_UNARY, lambda dtype: (extremes(dtype),), 8),
    (_BINARY, _pairs, 8),
    (_DIVISIONS, _divisible, 2),
    (_PICKING, _rows, 8),
    (_MOVING, _rows, 0),
    (_SUMMING, _summable, 8),
    (_ACCUMULATING, _long, 256),
    (_VERY_LONG, _very_long, 1024),
    (_NORMALIZING, _offset, 16384),
)
NAMES = [name for functions, *_ in _FAMILIES for name in functions]
# These subtract from 1 or from their operand, so a tiny result is not precise in PyTorch either.
_CANCELLING = ("gelu", "logit", "log_softmax", "sigmoid", *_NORMALIZING)


# The kernels find these weights in float32, which docs/architecture.md states.
_FLOAT32_WEIGHTS = ("bilinear", "bicubic", "adaptive_avg_pool")


def _wrong(name, actual, expected, roundings):
    if not expected.is_floating_point():
        return actual != expected
    coarse = name.startswith(_FLOAT32_WEIGHTS) and expected.dtype == torch.double
    info = torch.finfo(torch.float32 if coarse else expected.dtype)
    share = info.eps / 2 * (roundings if info.bits > 16 else min(roundings, 4))
    floor = share if name.startswith(_CANCELLING) else info.tiny * bool(roundings)
    return ~torch.isclose(actual.double(), expected.double(), share, floor, equal_nan=True)


def _references(probe):
    """PyTorch's results, and where they are rounded, its results in float64 rounded once."""
    outputs = pytree.tree_leaves(probe.function(*probe.inputs))
    if probe.name == "bilinear_by_twos/uint8":
        return [outputs, [(probe.function(probe.inputs[0].float()) + 0.5).to(torch.uint8)]]
    if not probe.inputs[0].is_floating_point():
        return [outputs]
    wide = pytree.tree_leaves(probe.function(*(x.double() for x in probe.inputs)))
    return [outputs, [x.to(output.dtype) for x, output in zip(wide, outputs, strict=True)]]


def _problem(name, actual, references, roundings):
    expected = references[0]
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"it is {actual.dtype} {list(actual.shape)}"
    wrong = torch.stack([_wrong(name, actual, each, roundings) for each in references]).all(0)
    shown = f"{actual[wrong][:3].tolist()} for {expected[wrong][:3].tolist()}"
    return f"{int(wrong.sum())} wrong: {shown}" if wrong.any() else None


def host_faults(dtypes, names=NAMES, target=None, **options):
    """A sentence for each "name/dtype" that is wrong or fails, and the set of those refused."""
    probes, expected = [], {}
    for dtype in dtypes:
        for functions, operands, roundings in _FAMILIES:
            for name in filter(functions.__contains__, names):
                probe = Probe(f"{name}/{str(dtype)[6:]}", functions[name], operands(dtype))
                try:
                    expected[probe.name] = _references(probe), roundings
                except (RuntimeError, TypeError):
                    continue  # PyTorch does not have it in this dtype.
                probes.append(probe)
    faults, refused = {}, set()
    for name, result in run_together(probes, target or HostOnly(), **options).items():
        references, roundings = expected[name]
        if isinstance(result, UnsupportedError):
            refused.add(name)
        elif isinstance(result, LowerdeckError):
            faults[name] = str(result)
        else:
            for actual, *each in zip(result, *references, strict=True):
                if problem := _problem(name, actual, each, roundings):
                    faults[name] = problem
    return faults, refused
