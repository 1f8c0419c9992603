"""HiFi's limits: our C kernels refuse a call that breaks one, and lowering emits no such call."""

import pytest
import torch
from executorch.exir import to_edge
from torch import nn

import lowerdeck
from lowerdeck import UnsupportedError
from lowerdeck.errors import Refusal
from lowerdeck.pte import Pte
from lowerdeck.suite.cases.tools import Lambda, trained
from lowerdeck_cadence import CadenceTarget, executor
from lowerdeck_cadence.limits import LIMITS, broken_limit
from lowerdeck_cadence.runner.kernels import KERNELS
from lowerdeck_cadence.runner.xtensa import XtensaRunner
from lowerdeck_runners.baremetal.tensors import Tensor
from toolkit import assert_matches, export, host_ops, needs_runner

INT8, INT32, INT64, BOOL = torch.int8, torch.int32, torch.int64, torch.bool
TYPED = "asym8sxasym8s_asym8s"


def t(*shape, dtype=torch.float32):
    return Tensor("arena", 0, dtype, shape, (1,) * len(shape))


def q(*shape):
    return t(*shape, dtype=INT8)


def convolution(layout="nhwc", height=4, stride=1, dilation=1, zero=0, factor=0.5):
    """The output comes last, as in every call here."""
    x, window = q(1, height, 4, 4), ([1, stride], [0, 0], [dilation, 1])
    numbers = (0, zero, factor, 1.0, 0, 0, 0, *[None] * (layout == "nhwc"))
    arguments = (x, q(4, 1, 1, 4), t(4, dtype=INT32), *window, 1, *numbers, x)
    return f"cadence::quantized_conv2d_{layout}.per_tensor_out", *arguments


def pooling(size=3, dilation=1):
    options = ([size, size], [1, 1], [1, 1], [dilation, 1], False)
    return "cadence::quantized_max_pool2d_nhwc.out", q(1, 3, 3, 2), *options, q(1, 3, 3, 2)


def matmul(a=(2, 2, 4), b=(2, 8, 4), shift=0, transposed=True):
    numbers = (None, 2**30, shift, 0, transposed)
    out = q(*a[:-1], b[-2])
    return f"cadence::quantized_matmul_{TYPED}.out", q(*a), 0, q(*b), 0, *numbers, out


def linear(shift):
    operands = (q(1, 4), q(4, 4), t(4, dtype=INT32), 0, 0, 2**30, shift, 0, None, q(1, 4))
    return f"cadence::quantized_linear_{TYPED}.per_tensor_out", *operands


def relu(multiplier):
    kernel = "cadence::quantized_relu_asym8s_asym8s.per_tensor_out"
    return kernel, q(4), 0, 0, multiplier, 0, q(4)


def layer_norm(size, normalized):
    operands = (q(2, size), 1.0, 0, normalized, t(size), t(size), 1e-5, 1.0, 0, q(2, size))
    return "cadence::quantized_layer_norm.per_tensor_out", *operands


def binary(name, dtype, *rest, a=(2, 4), b=(2, 4)):
    return f"aten::{name}", t(*a, dtype=dtype), t(*b, dtype=dtype), *rest, t(*a, dtype=dtype)


def cat(count, dtype=torch.float32, rank=1):
    ones = [1] * (rank - 1)
    return "aten::cat.out", [t(1, *ones, dtype=dtype)] * count, 0, t(count, *ones, dtype=dtype)


def mean(*shape):
    return "aten::mean.out", t(*shape), [0], True, None, t(1, *shape[1:])


# A call just past a limit, the nearest one within it, and words of the reason.
EDGES = [
    (convolution(factor=1.0), convolution(factor=1.0, zero=-1), "factor"),
    (convolution(factor=2.0**-24), convolution(factor=2.0**-23), "factor"),
    (convolution("nchw", factor=1.0), convolution("nchw", factor=1.0, dilation=2), "factor"),
    (convolution("nchw", zero=5), convolution("nchw", zero=5, dilation=2), "zero point"),
    (convolution(height=1, stride=2), convolution(height=2, stride=2), "strided 1-D"),
    (convolution(dilation=2**15), convolution(dilation=2**15 - 1), "16 bits"),
    (pooling(size=4), pooling(size=3), "fits in its input"),
    (pooling(dilation=2), pooling(), "dilation"),
    (matmul(b=(1, 8, 4)), matmul(), "broadcast"),
    (matmul(transposed=False), matmul((2, 4, 4), (2, 4, 4), transposed=False), "transposed"),
    (matmul(b=(2, 9, 4)), matmul(), "zero bias"),
    (matmul(shift=-32), matmul(shift=-31), "shift"),
    (linear(32), linear(31), "shift"),
    (relu(-1), relu(1), "positive multiplier"),
    (layer_norm(33026, [33026]), layer_norm(33025, [33025]), "32 bits"),
    (layer_norm(4, [2, 4]), layer_norm(4, [4]), "last dimension"),
    *(
        (binary(name, dtype, b=[4]), binary(name, dtype, b=[1, 4]), "one rank")
        for name, dtype in (
            *((f"bitwise_{op}.Tensor_out", BOOL) for op in ("and", "or", "xor")),
            *((name, torch.float32) for name in ("pow.Tensor_Tensor_out", "atan2.out")),
        )
    ),
    (("aten::rsqrt.out", t(2, dtype=INT32), t(2)), ("aten::rsqrt.out", t(2), t(2)), "as float32"),
    (binary("mul.out", torch.bfloat16), binary("mul.out", torch.float16), "bfloat16"),
    (binary("div.out", torch.float16), binary("div.out", torch.float64), "float16"),
    (("aten::sigmoid.out", t(2, dtype=BOOL), t(2)), ("aten::sigmoid.out", q(2), t(2)), "booleans"),
    (("aten::mm.out", t(2, 0), t(0, 2), t(2, 2)), binary("mm.out", torch.float32), "empty"),
    (cat(11), cat(10), "at most 10"),
    (cat(11, INT32), cat(11, INT8), "at most 10"),
    (cat(2, rank=7), cat(2, rank=6), "rank 6"),
    (("aten::cat.out", [q(1), t(1)], 0, t(2)), cat(2), "one type"),
    (
        ("aten::bmm.out", t(2, 1, 3), t(2, 3, 8), t(2, 1, 8)),
        ("aten::bmm.out", t(3, 1, 3), t(3, 3, 8), t(3, 1, 8)),
        "scratch",
    ),
    (mean(1025, 2), mean(1024, 2), "1,024"),
    (mean(1025, 1, 1, 1), mean(1025, 1, 1, 1, 1), "1,024"),
    (binary("div.out_mode", INT32, "floor"), binary("div.out_mode", INT8, "floor"), "24 bits"),
    (binary("remainder.Tensor_out", INT8), binary("remainder.Tensor_out", torch.uint8), "sign"),
    (binary("fmod.Tensor_out", INT32), binary("fmod.Tensor_out", INT32, b=[]), "other type"),
    (("aten::full.out", [2], 1, t(2, dtype=INT64)), ("aten::full.out", [2], 1, t(2)), "int64"),
]


@pytest.mark.parametrize(("past", "within", "words"), EDGES)
def test_kernels_refuse_a_call_past_a_limit(past, within, words):
    with pytest.raises(Refusal, match=f"HiFi's .*{words}"):
        KERNELS.kernels[past[0]].emit(None, *past[1:])
    assert broken_limit(within[0], within[-1], *within[1:-1]) is None


def test_every_limit_is_tried_and_names_real_kernels():
    for limit in LIMITS:
        assert set(limit.kernels) <= set(CadenceTarget().host_kernels(KERNELS.kernels))
        calls = [call for call, _, _ in EDGES if call[0] in limit.kernels]
        assert not all(limit.holds(call[-1], *call[1:-1]) for call in calls), limit.text


@pytest.fixture(scope="module")
def joins_eleven():
    program = export(lambda x: torch.cat([x] * 11), torch.randn(2))
    return Pte(to_edge(program).to_executorch().buffer)


def test_run_refuses_a_program_past_a_limit(joins_eleven):
    with pytest.raises(UnsupportedError, match=r"aten::cat.out.*HiFi's cat joins at most 10"):
        executor.load(joins_eleven, {})


@needs_runner("xtensa")
def test_firmware_refuses_a_program_past_a_limit(joins_eleven, tmp_path):
    with pytest.raises(UnsupportedError, match="HiFi's cat joins at most 10"):
        XtensaRunner().build(joins_eleven, {}, tmp_path / "out")


def run_within_limits(model, *inputs, core="hifi", **options):
    """On our C kernels, which `run` would leave out of a program with no `cadence::` call."""
    model = trained(model if isinstance(model, nn.Module) else Lambda(model))
    target = CadenceTarget(core=core)
    lowered = lowerdeck.lower(model, inputs, target, calibration=[inputs], **options)
    return lowered, executor.load(Pte(lowered.buffer), {}).run("forward", inputs), model(*inputs)


def rms_norm(x, gain):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain


IN_INT8 = {
    "batch_norm": (lambda: nn.BatchNorm1d(8), [(2, 8, 20)], 33),
    "rms_norm": (lambda: Lambda(rms_norm, gain=torch.rand(32) + 0.5), [(1, 10, 32)], 33),
    "squeeze_excite": (
        lambda: Lambda(lambda x, f: x * f(x.mean(2)).sigmoid()[..., None], f=nn.Linear(8, 8)),
        [(1, 8, 20)],
        36,
    ),
    "strided_line": (lambda: nn.Conv1d(4, 8, 3, 2, 1), [(2, 4, 20)], 36),
    "wide_window": (lambda: nn.MaxPool2d(5, 1, 2), [(1, 4, 3, 3)], 40),
    "overhanging_window": (
        lambda: nn.MaxPool2d((3, 5), 3, (0, 1), 1, False, True),
        [(1, 4, 2, 2)],
        36,
    ),
    "many_columns": (lambda: Lambda(torch.bmm), [(2, 2, 4), (2, 4, 32)], 34),
}


@pytest.mark.parametrize("name", IN_INT8)
def test_layer_stays_in_int8_and_keeps_its_accuracy(name):
    make, shapes, db = IN_INT8[name]
    lowered, actual, expected = run_within_limits(make(), *map(torch.randn, shapes))
    assert set(host_ops(lowered)) <= {"sigmoid", "rsqrt", "square"}
    assert_matches(actual, expected, db)


def test_long_recurrence_is_joined_in_stages():
    _, actual, expected = run_within_limits(nn.GRU(4, 4), torch.randn(12, 1, 4))
    assert_matches(actual, expected, 25)


def on_both_cores(x, long, a, b):
    many = torch.cat([x[:, i % 4 : i % 4 + 1] for i in range(111)], 1)
    tall = x.reshape(1, 1, 1, 1, 1, 3, 4)
    halves = x.half() / (x.half() + 9), x.bfloat16() * x.bfloat16()
    return many, torch.cat([tall, -tall], 1), long.mean(0), a @ b, *halves, x[:0] + x[:1]


@pytest.mark.parametrize("core", ["hifi", "generic"])
def test_float_calls_are_rewritten(core):
    inputs = map(torch.randn, [(3, 4), (1500, 2), (2, 1, 8), (2, 8, 32)])
    _, actual, expected = run_within_limits(on_both_cores, *inputs, core=core, keep_on_host=Lambda)
    torch.testing.assert_close(actual, expected)


def test_operands_get_one_rank_and_type():
    def function(mask, row, x, counts):
        logic = ~mask, mask & row, row | mask, ~row[0]
        powers = x ** x[0, 0], x[0].atan2(x), counts**x, counts.rsqrt(), mask.sigmoid()
        return *logic, *powers

    mask, x = torch.rand(2, 3, 4) > 0.5, torch.rand(2, 3, 4) + 0.5
    inputs = (mask, mask[0, 0].clone(), x, torch.randint(1, 5, [4]))
    _, actual, expected = run_within_limits(function, *inputs, keep_on_host=Lambda)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


def test_fmod_of_other_floats():
    def function(a, b):
        return a.double().fmod(b.double()), a.half().fmod(b.half())

    # A model's float16 is computed in float32, so these are exact in both.
    inputs = (torch.randn(3, 4) * 9).half().float(), torch.randn(4).half().float()
    lowered = lowerdeck.lower(Lambda(function), inputs, "cadence-int8", keep_on_host=Lambda)
    assert "aten::div.out_mode" in lowered.report.kernels
    torch.testing.assert_close(lowered.run(*inputs), function(*inputs))


@pytest.mark.parametrize("dtype", [INT32, INT64])
def test_integer_division_is_exact(dtype):
    def function(a, b):
        return a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b), a // 3

    info, count = torch.iinfo(dtype), 4000
    a, b = torch.randint(info.min + 1, info.max, (2, count), dtype=dtype)
    b = b >> torch.randint(0, info.bits - 1, [count], dtype=dtype)
    b[b == 0] = 1
    # Exact multiples, and their neighbours, are where a guess in float32 goes wrong.
    a[:3000] = a[:3000] // 2 // b[:3000] * b[:3000] + torch.randint(-1, 2, [3000], dtype=dtype)
    a[-2:], b[-2:] = info.min, torch.tensor([1, 7])
    b[(a == info.min) & (b == -1)] = 1
    _, actual, expected = run_within_limits(function, a, b)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
