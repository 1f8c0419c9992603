"""The less common ops on the HTP, and every elementwise op over its whole range."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerdeck.suite.cases.tools import trained
from sweeps import FUNCTIONS, Probe, float_faults, quantized_faults, run_together
from toolkit import assert_passes, host_ops, lowered_and_verified

slow = pytest.mark.slow
TARGETS = ["qnn-fp16", "qnn-8a8w", pytest.param("qnn-16a8w", marks=slow)]


def spread(*shape):
    """No two values are so close that rounding would make a tie."""
    return (torch.randperm(math.prod(shape)) / math.prod(shape) * 4 - 2).reshape(shape)


def positions():
    return torch.stack([torch.randperm(7)[:3] for _ in range(4)])


def mask():
    allowed = torch.rand(6, 6) > 0.3
    allowed[2] = False
    return allowed


def attention(mask):
    return F.scaled_dot_product_attention, *torch.randn(3, 1, 2, 6, 8), mask


CASES = {
    "group norm": lambda: (trained(nn.GroupNorm(2, 8)), torch.randn(1, 8, 16, 16)),
    "instance norm of large values": lambda: (nn.InstanceNorm1d(5), torch.randn(2, 5, 99) * 300),
    "shuffles": lambda: (
        lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[0], 3)),
        torch.randn(2, 12, 3, 6),
    ),
    "ranking": lambda: (lambda x: (x.topk(3), x.sort(0), x.median(1), x.median()), spread(5, 9)),
    "grid sample": lambda: (
        lambda x, grid: [
            F.grid_sample(x, grid, "bilinear", p, p == "border")
            for p in ("zeros", "border", "reflection")
        ],
        torch.randn(2, 3, 6, 7),
        torch.randn(2, 4, 5, 2),
    ),
    "scatters": lambda: (
        lambda x, at, row, y: (x.scatter(1, at, y), x.scatter(1, at, 2.0), x.index_copy(1, row, y)),
        *(torch.randn(4, 7), positions(), torch.tensor([5, 0, 2]), torch.randn(4, 3)),
    ),
    "any and diagonal": lambda: (
        lambda x, m: (m.any(1), m.all(0), m.any(), x.diagonal(1, 2, 0)),
        *(torch.randn(4, 3, 5), mask()),
    ),
    "division of whole numbers": lambda: (
        lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")),
        *(torch.arange(-60.0, 60)[:, None], torch.tensor([-7, -3, 1, 2.5, 3, 6])),
    ),
    "inverse and hyperbolic": lambda: (
        lambda x, y: (
            x.acos(),
            x.asin(),
            x.sinh(),
            x.cosh(),
            x.asinh(),
            (x + 2).acosh(),
            x.atanh(),
            x.atan2(y),
        ),
        *(spread(40) * 0.45, spread(40)),
    ),
    "attention with a boolean mask": lambda: attention(mask()),
    "attention with a float mask": lambda: attention(torch.where(mask(), 0, -math.inf)),
    "embedding bag": lambda: (nn.EmbeddingBag(9, 4), torch.randint(9, (8,)), torch.tensor([0, 3])),
    "adaptive maximum with indices": lambda: (nn.AdaptiveMaxPool2d(3, True), spread(1, 2, 8, 7)),
    "integers as floats": lambda: (
        lambda n, x: n.float().mean(1) + x,
        torch.randint(-9, 9, (99, 6)),
        torch.randn(99),
    ),
}


@pytest.mark.filterwarnings("error:quantization is poor")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", TARGETS)
def test_runs_wholly_on_the_htp(target, name):
    assert not host_ops(lowered_and_verified(*CASES[name](), target=target))


@pytest.mark.parametrize("target", ["qnn-8a8w", "qnn-16a8w"])
@pytest.mark.parametrize(("classes", "width"), [(2, 0.02), (8, 0.02), (8, 0.3)])
def test_softmax_of_a_narrow_range(target, classes, width):
    x = torch.randn(64, classes) * width
    lowered = lowered_and_verified(lambda x: (x.softmax(1), x.log_softmax(1)), x, target=target)
    assert not host_ops(lowered)
    assert min(output.snr_db for output in lowered.report.verification[0].outputs) > 48


@pytest.mark.parametrize("target", ["qnn-8a8w", "qnn-16a8w"])
@pytest.mark.parametrize("length", [8, 300])
def test_cumsum_comes_back_from_beyond_its_range(target, length):
    example = torch.tensor([1.0, -1]).repeat(length // 2)
    lowered = lowered_and_verified(lambda x: x.cumsum(0), example, target=target)
    (sums,) = lowered.run(example.sort(descending=True).values)
    assert not host_ops(lowered)
    torch.testing.assert_close(sums[-2:], torch.tensor([1.0, 0]), atol=0.05, rtol=0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("size", [pytest.param(1e-3, marks=slow), 3000])
def test_rms_norm_however_it_is_spelt(target, size):
    def forward(x):
        power, gain = lambda x: x.pow(2).mean(-1, keepdim=True) + 1e-6, torch.linspace(-1, 2, 96)
        a, b, c, d = x
        return (
            gain * (a * power(a).rsqrt()),
            b / power(b).sqrt(),
            power(c) ** -0.5 * c,
            F.rms_norm(d, [5, 96]),
        )

    lowered = lowered_and_verified(forward, torch.randn(4, 2, 3, 5, 96) * size, target=target)
    assert not host_ops(lowered) and not lowered.report.substitutions
    assert min(output.snr_db for output in lowered.report.verification[0].outputs) > 30


def at_infinity(function):
    """The HTP saturates where an operand is infinite, and at a pole."""
    return lambda *inputs: inputs[0].isinf() | ((inputs[-1] == 0) & function(*inputs).isinf())


# The limits that docs/backends/qnn.md states.
COARSE = {
    **dict.fromkeys(
        ["sin", "cos", "tan"],
        lambda x: (x.abs() > 50) | ((2 * x).sin().abs() < 0.2) & (x.abs() > 1),
    ),
    **dict.fromkeys(["remainder_by_3", "fmod_by_3"], lambda x: x.abs() > 200),
    **dict.fromkeys(["remainder", "fmod"], lambda x, y: (x / y).abs() > 64),
    "sinc": lambda x: x.abs() < 0.01,
}
ONCE_WRONG = ["softplus", "mish", "exp", "logsigmoid", "atan", "softsign", "div", "round_decimals"]


@pytest.mark.parametrize("names", [ONCE_WRONG, pytest.param(FUNCTIONS, marks=slow)])
def test_fp16_is_right_over_the_whole_range(names):
    def excuse(name):
        limits = at_infinity(FUNCTIONS[name]), COARSE.get(name, lambda *_: False)
        return lambda *inputs: limits[0](*inputs) | limits[1](*inputs)

    excused = {name: excuse(name) for name in names}
    assert float_faults("qnn-fp16", torch.float16, names, excused=excused) == {}


@slow
def test_eight_bits_are_right_in_every_band():
    # These fall back to fp16, and leave its range in some bands.
    beyond = ("exp2", "expm1", "sinh", "cosh", "sinc", "power_of_2", "pow_3", "pow_4")
    beyond += ("pow_-2", "pow_-3", "pow_-1.5")
    names = [name for name in FUNCTIONS if name not in beyond]
    assert quantized_faults("qnn-8a8w", 8, names) == {}


def test_median_finer_than_a_step_survives():
    x = torch.linspace(-3, 3, 201) + 0.004
    (actual,) = lowered_and_verified(torch.median, x, target="qnn-8a8w").run(x)
    torch.testing.assert_close(actual, x.median(), rtol=2e-3, atol=0)


def test_median_through_the_partitioner():
    assert_passes("qnn-partitioner", "op/median")


def test_sum_of_integers_wraps():
    x = torch.tensor([2**31 - 1, -(2**31), 5], dtype=torch.int32)
    assert torch.equal(lowered_and_verified(lambda x: x + x, x, target="qnn-fp16").run(x)[0], x + x)


def test_result_beyond_fp16_is_repaired():
    lowered = lowered_and_verified(torch.cosh, spread(40) * 10, target="qnn-8a8w", repair=True)
    assert lowered.report.repairs


def test_sixteen_bit_ceiling_of_a_narrow_range():
    x = torch.linspace(-0.01, 0.01, 40)
    (actual,) = lowered_and_verified(torch.ceil, x, target="qnn-16a8w").run(x)
    torch.testing.assert_close(actual, x.ceil())


ARITHMETIC = ["add", "sub", "mul", "div", "remainder", "floor_divide", "maximum", "minimum", "pow"]


@pytest.mark.parametrize("names", [["div"], pytest.param(ARITHMETIC, marks=slow)])
def test_constants_of_zero_one_and_minus_one(names):
    x = torch.tensor([-7.5, -3, -1.25, -1, 1, 2, 2.75, 6])
    probes = [
        Probe(
            f"{name} {value}",
            lambda x, n=name, v=value: getattr(torch, n)(x, torch.tensor(v)),
            (x,),
        )
        for name in names
        for value in (0.0, 1.0, -1.0)
    ]
    results = run_together(probes, "qnn-fp16")
    for name, function, _ in probes:
        torch.testing.assert_close(
            results[name][0], function(x), rtol=2e-3, atol=0, equal_nan=True, msg=name
        )


def test_repair_does_not_trade_sixteen_bits_for_fp16():
    x = torch.linspace(-20, -1, 400)
    lowered = lowered_and_verified(F.gelu, x, target="qnn-16a8w", repair=True)
    assert lowered.report.repairs
    assert lowered.report.verification[0].outputs[0].snr_db > 60
    assert "fp16" not in lowered.report.repairs[0].action


@pytest.mark.parametrize("target", TARGETS)
def test_first_quarter_of_an_odd_number_of_rows(target):
    shapes = [(33, 4), (1, 169, 8), (2, 5, 5, 16), (17, 32), (17, 64)]
    lowered = lowered_and_verified(
        lambda *xs: [x[..., : x.shape[-1] // 4] for x in xs],
        *(spread(*shape) for shape in shapes),
        target=target,
    )
    assert not host_ops(lowered)
