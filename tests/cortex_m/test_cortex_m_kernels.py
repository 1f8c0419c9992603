"""Each `cortex_m::` kernel against the wheel's Python implementation, on odd seeded shapes.

The portable C runs under the sanitizers. The Helium and DSP code runs in QEMU, where it must give
the same bytes.
"""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import EdgeCompileConfig, to_edge

import lowerdeck_cortex_m.builder  # noqa: F401  (registers the ops)
from lowerdeck.pte import Pte
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck_arm.runner.corstone import CorstoneRunner
from lowerdeck_cortex_m.runner.mps2 import Mps2Runner
from lowerdeck_runners.baremetal.kernels import LIBRARY
from lowerdeck_runners.baremetal.kernels.cortex_m import KERNELS
from lowerdeck_runners.baremetal.native import CHECKED, NativeExecutor
from toolkit import needs_runner

ops = torch.ops.cortex_m
# The wheel works these out in float, and rounds their ties another way than CMSIS-NN.
IN_FLOAT = ("avg_pool", "softmax")


def noise(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


class Calls:
    """Collects calls, each on inputs of its own. Any other tensor is a constant."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.rng, self.calls, self.inputs = random.Random(seed), [], []

    def given(self, value):
        self.inputs.append(value)
        return len(self.inputs) - 1, None

    def add(self, op, *arguments):
        self.calls.append((op, arguments))

    def forward(self, *inputs):
        def read(argument):
            return inputs[argument[0]] if isinstance(argument, tuple) else argument

        return [op(*map(read, arguments)) for op, arguments in self.calls]

    def zero_point(self):
        return self.rng.choice([-128, 127, self.rng.randint(-60, 60)])

    def factor(self, shift):
        return self.rng.randint(2**30, 2**31 - 1), shift

    def numbers(self, outputs, depth, rectified=None):
        """The shifts bring sums of this depth into range. Unless rectified, one scales up."""
        rectified = self.rng.random() < 0.5 if rectified is None else rectified
        shifts = torch.randint(-1, 1, [outputs]).int() - 7 - depth.bit_length() // 2
        shifts[-1] = shifts[-1] if rectified else self.rng.choice([0, 2, -31])
        zero = self.rng.randint(-100, 20)
        bounds = (
            zero if rectified else self.rng.choice([-128, zero - 20]),
            self.rng.choice([99, 127]),
        )
        multipliers = torch.randint(2**30, 2**31 - 1, [outputs]).int()
        return -self.zero_point(), zero, multipliers, shifts, *bounds

    def image(self, shape, suffix):
        x = noise(*shape)
        return self.given(x if suffix else x.permute(0, 3, 1, 2))

    def window(self):
        """The image's size, the taps, the stride, the padding and the dilation."""
        pick = self.rng.choice
        taps, stride, gap = (
            [pick(each), pick(each)] for each in ([1, 2, 3], [1, 1, 2, 3], [1, 1, 2])
        )
        padding = [pick([0, 0, 1, 3]) for _ in range(2)]
        reach = [
            max((k - 1) * d + 1 - 2 * p, 1) for k, d, p in zip(taps, gap, padding, strict=True)
        ]
        return [n + pick([0, 1, 4]) for n in reach], taps, stride, padding, gap

    def spare(self):
        return self.given(torch.zeros(self.rng.choice([1, 70, 900]), dtype=torch.uint8))


def convolutions(calls):
    pick = calls.rng.choice
    for turn in range(14):
        suffix, (size, taps, *options) = "_nhwc" * (turn % 4 > 0), calls.window()
        groups, depth, each = pick([1, 1, 1, 2, 3]), pick([1, 3, 4, 7, 17]), pick([1, 3, 4, 6, 13])
        x, outputs = calls.image([pick([1, 2]), *size, groups * depth], suffix), groups * each
        layer = (noise(outputs, *taps, depth), pick([None, noise(outputs).int() * 30]), *options)
        numbers = calls.numbers(outputs, depth * taps[0] * taps[1])
        calls.add(getattr(ops, f"quantized_conv2d{suffix}"), x, *layer, *numbers, calls.spare())
    # Helium has a loop for each number of registers that a window fills.
    for depth in (5, 16, 31, 33, 64, 65, 130):
        for rectified in (True, False):
            layer = (noise(9, 1, 1, depth), None, [1, 1], [0, 0], [1, 1])
            numbers, x = calls.numbers(9, depth, rectified), calls.given(noise(1, 3, 2, depth))
            calls.add(ops.quantized_conv2d_nhwc, x, *layer, *numbers, calls.spare())
    same = (noise(5, 3, 3, 2), None, [2, 2], [0, 1, 1, 1], [1, 1], *calls.numbers(5, 18))
    calls.add(ops.quantized_conv2d_nhwc, calls.given(noise(1, 6, 5, 2)), *same, calls.spare())


def depthwise_and_transposed(calls):
    pick = calls.rng.choice
    for turn in range(12):
        suffix, (size, taps, *options) = "_nhwc" * (turn % 4 > 0), calls.window()
        channels, multiple = pick([1, 3, 8, 13, 16, 27]), pick([1, 1, 1, 3])
        outputs, x = channels * multiple, calls.image([1, *size, channels], suffix)
        layer = (noise(1, *taps, outputs), noise(outputs).int() * 30, *options, multiple)
        numbers = calls.numbers(outputs, taps[0] * taps[1])
        op = getattr(ops, f"quantized_depthwise_conv2d{suffix}")
        calls.add(op, x, *layer, *numbers, calls.spare())
    for suffix in ("", "_nhwc"):
        options = ([2, pick([1, 3])], [pick([0, 1]), pick([0, 2])], [1, 0], [1, pick([1, 2])])
        layer = (noise(5, 3, 2, 3), noise(5).int(), *options, *calls.numbers(5, 9))
        op = getattr(ops, f"quantized_transpose_conv2d{suffix}")
        calls.add(op, calls.image([2, 3, 5, 3], suffix), *layer, calls.spare(), calls.spare())


def others(calls):
    pick, given, zero = calls.rng.choice, calls.given, calls.zero_point
    for suffix in ("", "_nhwc"):
        x = calls.image([2, 7, 6, pick([3, 6, 21])], suffix)
        window = ([3, 2], [2, pick([1, 2])], [pick([0, 1]), 1])
        average = (*window, pick([True, False]), 3, 2**30, -4, calls.spare())
        calls.add(getattr(ops, f"quantized_avg_pool2d{suffix}"), x, *average)
        largest = (*window, [1, 1], False, 0, 0, 20, 120)
        calls.add(getattr(ops, f"quantized_max_pool2d{suffix}"), x, *largest)
        calls.add(ops.pad, x, [0, 1, 2, 0], [1, 0, 3, 2], -7)
    a, b = (given(noise(5, 11, 1, 1)) for _ in range(2))
    for other in (b, given(noise(1, 11, 1, 1))):
        multiplier, shift = calls.factor(-1)
        operands = (a, zero(), *calls.factor(-1), other, zero(), pick([1, -1]) * multiplier, shift)
        calls.add(ops.quantized_add, *operands, 5, *calls.factor(-19), -100, 120)
        calls.add(ops.quantized_mul, a, zero(), other, zero(), -3, *calls.factor(-8))
    calls.add(ops.quantized_div, a, 3, given(noise(5, 11, 1, 1) // 16), 2, -5, 0.7)
    calls.add(ops.maximum, a, b)
    calls.add(ops.minimum, a, b)
    calls.add(ops.quantized_activation, a, noise(256))
    rows, depth = given(noise(2, 3, 21)), 21
    calls.add(ops.transpose, given(noise(3, 19, 2, 9)), [1, 3, 0, 2])
    calls.add(ops.softmax, rows, -1, 4, -128, *calls.factor(pick([21, 23])), -248)
    operands = (rows, -zero(), given(noise(2, 5, depth)), -zero(), 7, *calls.factor(-11))
    calls.add(ops.quantized_batch_matmul, *operands, calls.spare())
    for start in ((noise(6).int(), None), (None, noise(1, 6).int() * 50)):
        numbers = (-zero(), 0, 3, *([each] for each in calls.factor(-9)), 110, -90)
        calls.add(ops.quantized_linear, rows, noise(6, depth), *start, *numbers)
    # The wheel inverts a scale in float64 and the runtime in float32, so it is exact in both.
    scale = torch.tensor(0.03).item()
    ties = (torch.arange(-130, 130) + 0.5) * scale
    extremes = torch.tensor([0, -0.0, 1e-42, -1e-20, 1e9, -3e38, torch.inf])
    real = torch.cat([torch.randn(37), ties, ties.nextafter(ties * 2), extremes])
    calls.add(ops.quantize_per_tensor, given(real), scale, 3, -128, 127, torch.int8)
    calls.add(ops.dequantize_per_tensor, a, 0.5, 3, -128, 127, torch.int8)


def program(seed):
    calls = Calls(seed)
    for group in (convolutions, depthwise_and_transposed, others):
        group(calls)
    exported = torch.export.export(Lambda(calls.forward), tuple(calls.inputs))
    edge = to_edge(exported, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    return calls, Pte(edge.to_executorch().buffer)


def exact_convolution(*operands, **options):
    """The wheel convolves int32 tensors, which PyTorch cannot do with a dilation."""
    return torch.conv2d(*(x.double() for x in operands), **options).int()


def check(calls, outputs):
    with mock.patch.object(F, "conv2d", exact_convolution):
        expected = calls.forward(*calls.inputs)
    for index, ((op, _), ours, theirs) in enumerate(
        zip(calls.calls, outputs, expected, strict=True)
    ):
        allowed = any(name in str(op) for name in IN_FLOAT)
        assert (ours.float() - theirs.float()).abs().max() <= allowed, f"call {index}, of {op}"
    assert sum(each.unique().numel() > 4 for each in expected) > 0.8 * len(expected)


@pytest.fixture(
    scope="module", params=[0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def case(request):
    return program(request.param)


@pytest.mark.parametrize("multiplier", [(), ("-DLD_NARROW_MULTIPLIER",)])
def test_portable_kernels_under_the_sanitizers(case, multiplier):
    calls, pte = case
    assert set(KERNELS.kernels) - set(LIBRARY.kernels) <= set(pte.kernels)
    check(calls, NativeExecutor(pte, KERNELS, (*CHECKED, *multiplier)).run("forward", calls.inputs))


@needs_runner("mps2")
@pytest.mark.parametrize(
    "runner",
    [
        CorstoneRunner(),
        Mps2Runner(),
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (
                CorstoneRunner(define=("CMAKE_BUILD_TYPE=MinSizeRel",)),
                *(Mps2Runner(cpu=f"cortex-{name}") for name in ("m0plus", "m7", "m33")),
            )
        ),
    ],
    ids=lambda runner: getattr(runner, "cpu", "cortex-m55"),
)
def test_firmware(case, runner):
    calls, pte = case
    check(calls, runner.run(pte, {}, "forward", calls.inputs).outputs)
