"""The Ethos-U simulator, against the TOSA reference model and on streams that are wrong."""

import dataclasses
import functools
import struct

import numpy as np
import pytest
import torch
import tosa_serializer as ts

from lowerdeck.errors import ExecutionError
from lowerdeck_arm import ArmTarget, simulator
from lowerdeck_arm.executor import as_bytes, vela_fault
from lowerdeck_arm.reference import ReferenceGraph
from lowerdeck_arm.tosa import (
    INT48,
    PROPAGATE_NAN,
    TYPES,
    Call,
    Tensor,
    constant,
    scalar,
    serialize,
)

I8, I16, I32 = torch.int8, torch.int16, torch.int32
NPUS = [
    *(ArmTarget("ethos-u55", macs) for macs in (32, 64, 128, 256)),
    *(ArmTarget("ethos-u65", macs) for macs in (256, 512)),
    *(ArmTarget("ethos-u85", macs) for macs in (128, 256, 512, 1024, 2048)),
]
U55, U85 = ArmTarget("ethos-u55"), ArmTarget("ethos-u85")


def label(target):
    return f"{target.name}-{target.macs}-{target.memory_mode}"


class Graph:
    """TOSA written by hand, with operators that the stock flow emits and we do not."""

    def __init__(self):
        self.calls, self.inputs, self.dice = [], {}, torch.Generator().manual_seed(0)

    def random(self, shape, dtype, low=None, high=None):
        limits = torch.iinfo(dtype)
        low, high = (limits.min, limits.max) if low is None else (low, high)
        return torch.randint(low, high + 1, shape, generator=self.dice).to(dtype)

    def input(self, shape, dtype=I8, *bounds):
        tensor = Tensor(shape, dtype)
        self.inputs[tensor] = self.random(shape, dtype, *bounds)
        return tensor

    def add(self, kind, operands, *attributes, shape=None, dtype=None):
        result = Tensor(shape or operands[0].shape, dtype or operands[0].dtype)
        self.calls.append(Call(kind, operands, result, attributes))
        return result

    def rescale(self, x, dtype, shift, channels=1, double=False, multiplier=None):
        narrow = x.dtype == INT48
        kind, top = (I16, 2**14) if narrow else (I32, 2**30)
        bounds = (multiplier,) * 2 if multiplier else (top, 2 * top - 1)
        operands = [x, constant(self.random((channels,), kind, *bounds))]
        operands += [constant(torch.full([channels], shift + (14 if narrow else 30), dtype=I8))]
        operands += [scalar(3 * (t == I8), t) for t in (x.dtype, dtype)]
        rounding = ts.RoundingMode.DOUBLE_ROUND if double else ts.RoundingMode.SINGLE_ROUND
        options = (not narrow, rounding, channels > 1, False, False)
        return self.add("RESCALE", operands, *options, dtype=dtype)

    def conv(self, x, outputs, kernel, stride=1, dilation=1, weights=None, depthwise=False):
        batch, height, width, inputs = x.shape
        shape = (*kernel, inputs, 1) if depthwise else (outputs, *kernel, inputs)
        weight = self.random(shape, I8, -127, 127)
        wide, padding = INT48 if x.dtype == I16 else I32, []
        for size, taps in zip((height, width), kernel, strict=True):
            total = (taps - 1) * dilation - (size - 1) % stride
            padding += [total // 2, total - total // 2]
        operands = [x, constant(weights(weight) if weights else weight)]
        operands += [constant(self.random((outputs,), I16).to(wide))]
        operands += [scalar(3 * (x.dtype == I8), x.dtype), scalar(0, I8)]
        options = (padding, [stride] * 2, [dilation] * 2, False, TYPES[wide])
        shape = (batch, -(-height // stride), -(-width // stride), outputs)
        kind = "DEPTHWISE_CONV2D" if depthwise else "CONV2D"
        sums = self.add(kind, operands, *options, shape=shape, dtype=wide)
        terms = weight.numel() // outputs
        return self.rescale(sums, x.dtype, 8 + terms.bit_length() // 2, outputs)

    @property
    def tosa(self):
        used = {operand for call in self.calls for operand in call.operands}
        outputs = [call.result for call in self.calls if call.result not in used]
        return serialize(self.calls, list(self.inputs), outputs)

    @functools.cached_property
    def data(self):
        return as_bytes(list(self.inputs.values()))

    def assert_exact_on(self, target):
        blob, _ = target._vela(self.tosa)
        assert vela_fault(blob, ReferenceGraph(self.tosa), self.data) is None
        return blob


def two_of_four(weight):
    return weight * (torch.arange(weight.shape[3]) % 4 < 2)


@pytest.mark.parametrize("dtype", [I8, I16])
@pytest.mark.parametrize("target", NPUS, ids=label)
def test_every_order_and_format_of_weights(target, dtype):
    graph = Graph()
    few, deep, pixel = (graph.input((1, *s), dtype) for s in ((9, 11, 5), (3, 4, 136), (1, 1, 256)))
    graph.conv(few, 19, (3, 3), stride=2)
    graph.conv(few, 1, (3, 3))
    graph.conv(few, 8, (9, 10))
    graph.conv(few, 8, (5, 2), dilation=2)
    graph.conv(few, 5, (9, 4), stride=2, depthwise=True)
    graph.conv(deep, 136, (3, 3), depthwise=True)
    graph.conv(deep, 150, (1, 1))
    graph.conv(deep, 24, (3, 3), weights=two_of_four)
    for weights in (None, two_of_four, lambda w: w // 32, torch.sign):
        graph.conv(pixel, 72, (1, 1), weights=weights)
    graph.assert_exact_on(target)


@pytest.mark.parametrize(
    "target",
    [
        *(dataclasses.replace(U55, memory_mode=mode) for mode in ("Sram_Only", "Shared_Sram")),
        ArmTarget("ethos-u65", 512, memory_mode="Dedicated_Sram"),
        *(dataclasses.replace(U85, memory_mode=m) for m in ("Shared_Sram", "Dedicated_Sram")),
    ],
    ids=label,
)
@pytest.mark.parametrize("flag", ["--optimise=Size", "--cop-format=COP2"])
def test_memory_modes_and_rolling_buffers(target, flag):
    graph = Graph()
    x = graph.conv(graph.input((1, 40, 24, 3)), 40, (3, 3))
    graph.conv(graph.conv(x, 40, (3, 3), depthwise=True), 8, (3, 3), stride=2)
    blob = graph.assert_exact_on(dataclasses.replace(target, vela_flag=(flag,)))
    if target.memory_mode == "Dedicated_Sram":
        with pytest.raises(ExecutionError, match="fast scratch buffer, whose size is 0"):
            simulator.run_job(blob.commands, blob.weights, bytes(blob.scratch_size), False)


@pytest.mark.parametrize("target", [U55, U85], ids=label)
def test_operators_of_both_npus(target):
    graph = Graph()
    x, wide = graph.input((1, 9, 9, 20)), graph.input((1, 6, 7, 5), I32, -(2**20), 2**20)
    zeros = [scalar(3, I8)] * 2
    for size, pad in ((3, 1), (3, 0), (9, 0)):
        side = 10 + 2 * pad - size
        options = ([size] * 2, [1, 1], [pad] * 4, TYPES[I32])
        graph.add("AVG_POOL2D", [x, *zeros], *options, shape=(1, side, side, 20))
    operands = [x, constant(graph.random((4, 3, 3, 20), I8, -9, 9))]
    operands += [constant(graph.random((4,), I32, -9, 9)), zeros[0], scalar(0, I8)]
    options = ([0] * 4, [2, 2], False, TYPES[I32])
    graph.add("TRANSPOSE_CONV2D", operands, *options, shape=(1, 19, 19, 4), dtype=I32)
    graph.add("ABS", [wide])
    graph.add("CLZ", [wide])
    graph.add("REVERSE", [x], 1)
    graph.add("ARITHMETIC_RIGHT_SHIFT", [wide, graph.input((1, 1, 7, 5), I32, 0, 9)], True)
    graph.add("LOGICAL_LEFT_SHIFT", [wide, graph.input((1, 6, 1, 1), I32, 0, 9)])
    graph.add(
        "TABLE",
        [graph.input((2, 300), I16), constant(graph.random((513,), I16, -999, 999))],
        dtype=I32,
    )
    graph.assert_exact_on(target)


def test_operators_of_the_u85():
    graph = Graph()
    x, y = graph.input((1, 9, 9, 20)), graph.input((1, 9, 1, 20))
    a, b = graph.input((1, 6, 7, 5), I32, -9, 9), graph.input((1, 6, 7, 5), I32, 1, 9)
    for kind in ("BITWISE_AND", "BITWISE_OR", "BITWISE_XOR"):
        graph.add(kind, [x, y])
    graph.add("BITWISE_NOT", [x])
    for kind in ("INTDIV", "LOGICAL_RIGHT_SHIFT"):
        graph.add(kind, [a, b])
    graph.add("ARITHMETIC_RIGHT_SHIFT", [a, b], False)
    for kind in ("EQUAL", "GREATER", "GREATER_EQUAL"):
        graph.add("SELECT", [graph.add(kind, [a, b], dtype=torch.bool), a, b], dtype=I32)
    graph.add("CAST", [graph.input((3, 5), I16)], dtype=I8)
    graph.add("REVERSE", [x], 3)
    graph.add(
        "ARGMAX", [graph.input((9, 9, 20), I8, -3, 3)], 0, PROPAGATE_NAN, shape=(9, 20), dtype=I32
    )
    graph.add(
        "ARGMAX", [graph.input((9, 9, 20), I8, -3, 3)], 1, PROPAGATE_NAN, shape=(9, 20), dtype=I32
    )
    graph.add("GATHER", [graph.input((1, 9, 6)), graph.input((1, 4), I32, 0, 8)], shape=(1, 4, 6))
    graph.conv(x, 8, (5, 5), stride=4)
    graph.add("MAX_POOL2D", [x], [3, 3], [4, 4], [1] * 4, PROPAGATE_NAN, shape=(1, 3, 3, 20))
    for mode, dtype in ((ts.ResizeMode.NEAREST, I8), (ts.ResizeMode.BILINEAR, I32)):
        operands = [x, (4, 2, 3, 2), (-1, 0), (1, 0)]
        graph.add("RESIZE", operands, mode, shape=(1, 18, 13, 20), dtype=dtype)
    graph.assert_exact_on(U85)


@pytest.mark.parametrize("target", [U55, U85], ids=label)
def test_double_rounding_is_not_single_rounding(target):
    results = []
    for double in (False, True):
        graph = Graph()
        graph.rescale(graph.input((1, 4, 4, 16), I32, -99, 99), I8, 3, 1, double, 2**30)
        results.append(simulator.run(graph.assert_exact_on(target), graph.data))
    assert results[0] != results[1]


@pytest.fixture(scope="module", params=[U55, U85], ids=label)
def convolution(request):
    graph = Graph()
    graph.conv(graph.input((1, 4, 4, 16)), 16, (3, 3))
    return graph.assert_exact_on(request.param), graph.data


def with_command(blob, old, new):
    """`old` is the code of a one-word command, and `new` a whole word."""
    words = np.frombuffer(blob.commands, "<u4").copy()
    at = 8
    while words[at] & 0xFFFF != old:
        at += 1 + (words[at] >> 14 & 1)
    words[at] = new
    return dataclasses.replace(blob, commands=words.tobytes())


CONV, STOP, OFM_HEIGHT, OFM_REGION, IFM_REGION, ACTIVATION = 2, 0, 274, 287, 271, 293


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (CONV, 4, r"at word \d+: the simulator does not know the one-word command 4"),
        (CONV, 6 | 63 << 16, "does not know elementwise mode 63"),
        (ACTIVATION, ACTIVATION | 3 << 16, "does not know activation function 3"),
        (IFM_REGION, IFM_REGION | 5 << 16, "does not know memory region 5"),
        (IFM_REGION, 1, "IFM_REGION is used before it is set"),
        (OFM_REGION, OFM_REGION, "writes to the weights"),
        (OFM_HEIGHT, OFM_HEIGHT | 999 << 16, "bytes .* of the scratch buffer, whose size is"),
        (STOP, 1, "ends without a STOP"),
    ],
)
def test_wrong_command_is_named(convolution, old, new, message):
    blob, data = convolution
    with pytest.raises(ExecutionError, match=message):
        simulator.run(with_command(blob, old, new), data)


def test_damaged_blob_is_named(convolution):
    blob, data = convolution
    unknown = blob.commands[:8] + struct.pack("<I", 3 << 28 | 8) + blob.commands[12:]
    for damage, message in (
        ({"weights": blob.weights[:-16]}, "reads bytes .* of the weights"),
        ({"scratch_size": 16}, "outside its scratch buffer"),
        ({"commands": blob.commands[:12]}, "truncated"),
        ({"commands": b"text"}, "no format of the driver's"),
        ({"commands": unknown}, "does not know NPU product 3"),
    ):
        with pytest.raises(ExecutionError, match=message):
            simulator.run(dataclasses.replace(blob, **damage), data)
    with pytest.raises(ExecutionError, match=r"inputs of \[256\] bytes, not \[3\]"):
        simulator.run(blob, [b"abc"])


def test_corrupt_weights_cost_only_that_run():
    graph = Graph()
    graph.conv(graph.input((1, 4, 4, 16)), 16, (3, 3))
    blob = graph.assert_exact_on(U55)
    # Vela's decoder ends its process on the second.
    for byte, message in ((b"\xff", "holds 0 weights"), (b"\0", "simulator failed: it died")):
        with pytest.raises(ExecutionError, match=message):
            simulator.run(dataclasses.replace(blob, weights=byte * len(blob.weights)), graph.data)
    graph.assert_exact_on(U55)


def test_gather_beyond_its_table_is_named():
    graph = Graph()
    graph.add("GATHER", [graph.input((1, 9, 6)), graph.input((1, 2), I32, 0, 8)], shape=(1, 2, 6))
    with pytest.raises(ExecutionError, match="the index 9 is not between 0 and 8"):
        simulator.run(graph.assert_exact_on(U85), [graph.data[0], struct.pack("<2i", 0, 9)])
