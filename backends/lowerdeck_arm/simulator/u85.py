"""The operations of the Ethos-U85.

Beyond the U55, it can keep its sums from one operation to the next, hand a result straight to the
next operation, and transpose or reverse what it writes.
"""

from collections.abc import Callable

import numpy as np

from lowerdeck_arm.simulator import arithmetic, weights
from lowerdeck_arm.simulator.arithmetic import Rounding, Scale
from lowerdeck_arm.simulator.memory import INTERNAL, Memory, Shape
from lowerdeck_arm.simulator.npu import TABLE_BYTES, Npu
from lowerdeck_arm.simulator.registers import U85_INTERFACE, Fault, choice, signed
from lowerdeck_arm.simulator.windows import HIGHEST, LOWEST

Combine = Callable[[np.ndarray, np.ndarray], np.ndarray]
_WEIGHT_DECODERS = {128: 1, 256: 1, 512: 2, 1024: 4, 2048: 4}
_MICROBLOCK_PIXELS = dict(enumerate((1, 2, 4, 4, 8, 16)))
_ROUNDINGS = {
    0: Rounding.DOUBLE,
    1: Rounding.NATURAL,
    2: Rounding.DOUBLE_UPWARD,
    3: Rounding.SYMMETRIC,
    4: Rounding.TOWARD_ZERO,
    5: Rounding.DOWN,
}
_ACCUMULATOR_BITS = {0: 32, 1: 48}
_ACCUMULATOR_STARTS = {0: "empty", 1: "kept", 2: "IFM2"}
_STORAGES = {0: "memory", 2: "chain", 3: "scalar"}
_AXIS_ORDERS = {0: (0, 1, 2), 1: (1, 0, 2), 2: (0, 2, 1), 3: (1, 2, 0), 6: (2, 0, 1), 7: (2, 1, 0)}
_POOLS = dict(
    enumerate(("MAX", "AVERAGE", "REDUCE_SUM", "SUM", "NONE", "MIN", "ARGMAX_X", "ARGMAX_Y"))
)
_RESIZES = {0: "BILINEAR", 2: "NEAREST"}
_ELEMENTWISE = {
    **dict(enumerate(("MUL", "ADD", "SUB", "MIN", "MAX", "LRELU", "ABS", "CLZ"))),
    **dict(enumerate(("SHR", "SHL", "LSR", "DIV"), 8)),
    **dict(enumerate(("EQ", "NE", "GE", "GT"), 16)),
    **dict(enumerate(("AND", "OR", "XOR", "NOT"), 33)),
    42: "AND_NOT",
}
_UNARY: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ABS": np.abs,
    "CLZ": arithmetic.leading_zeros,
    "NOT": np.invert,
}
_BINARY: dict[str, Combine] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "AND_NOT": lambda a, b: a & ~b,
    # True is all ones.
    "EQ": lambda a, b: -1 * (a == b),
    "NE": lambda a, b: -1 * (a != b),
    "GE": lambda a, b: -1 * (a >= b),
    "GT": lambda a, b: -1 * (a > b),
}
# The types of a table's index and of its results.
_TABLES = {
    0: None,
    1: ("u1", "u1"),
    4: ("i1", "i1"),
    5: ("i1", "<i2"),
    7: ("i1", "<i4"),
    8: ("<i2", "<i2"),
    9: ("<i2", "<i4"),
}
# Resizing and argmax leave their results this far up in the accumulator.
_FRACTION_BITS = 16


class U85(Npu):
    interface = U85_INTERFACE

    def __init__(self, macs: int, memory: Memory) -> None:
        super().__init__(macs, memory)
        self._decoders = choice(_WEIGHT_DECODERS, macs, "a U85 whose MAC count is")
        self._sums: np.ndarray | None = None
        self._chained: dict[int, np.ndarray] = {}

    @staticmethod
    def internal_bytes(macs: int) -> int:
        return TABLE_BYTES

    def operate(self, name: str, mode: int) -> None:
        if name == "ELEMENTWISE":
            self._write(self._elementwise(choice(_ELEMENTWISE, mode, "elementwise mode")))
        elif name == "RESIZE":
            self._write(self._scale("OFM")(self._resize(choice(_RESIZES, mode, "resize mode"))))
        elif name == "POOL":
            self._accumulate(*self._pool(choice(_POOLS, mode, "pooling mode")))
        elif name == "CONV" and mode & 1:
            self._accumulate(self._multiply_matrices(), np.add)
        else:
            self._accumulate(self._convolve(depthwise=name == "DEPTHWISE"), np.add)

    def read(self, name: str, shape: Shape) -> np.ndarray:
        image = self.map(name)
        storage = choice(_STORAGES, image.precision("storage"), "storage mode")
        if storage == "scalar":
            values = np.full((1, 1, 1), signed(self.registers["OP_SCALAR"], 32))
        elif storage == "memory":
            values = image.load(shape)
        elif image.region in self._chained and self._chained[image.region].shape == shape:
            values = self._chained[image.region]
        else:
            raise Fault(f"{name} is chained to no result of its shape")
        return values - image.zero_point

    def _convolve(self, depthwise: bool) -> np.ndarray:
        windows, field = self.windows(), self.registers.field
        pixels = choice(_MICROBLOCK_PIXELS, field("ACC_FORMAT", "microblock"), "microblock")
        layout = self.layout(windows, depthwise, microblock=self.macs // 8 // pixels)
        fast, sparse = (bool(field("WEIGHT_FORMAT", name)) for name in ("fast", "sparse"))
        names = ("WEIGHT", "WEIGHT1", "WEIGHT2", "WEIGHT3")[: 1 if fast else self._decoders]
        streams = tuple(self.stream(name, "WEIGHT_REGION") for name in names)

        def decode() -> np.ndarray:
            blocks = list(weights.u85_blocks(layout, self.macs, sparse))
            if fast:
                values = weights.decode_fast(streams[0], blocks, self._decoders)
            else:
                values = weights.decode_standard(streams, blocks)
            return weights.arranged(values, layout, blocks)

        return windows.convolved(self.kernel((layout, streams, fast, sparse), decode), depthwise)

    def _multiply_matrices(self) -> np.ndarray:
        """A 1x1 convolution whose weights are IFM2, with a pixel for each output channel."""
        (height, width, outputs), depth = self.shape, self.registers.count("IFM_DEPTH")
        left, (right,) = (
            self.read("IFM", (height, width, depth)),
            self.read("IFM2", (1, outputs, depth)),
        )
        return (left.astype(np.float64) @ right.T.astype(np.float64)).astype(np.int64)

    def _pool(self, mode: str) -> tuple[np.ndarray, Combine]:
        """The windows' results, and how they join what the accumulators start with."""
        if mode == "NONE":
            return np.zeros(self.shape, np.int64), np.add
        windows, depth = self.windows(), self.shape[2]
        match mode:
            case "MAX":
                return windows.values(depth, LOWEST).max((3, 4)), np.maximum
            case "MIN":
                return windows.values(depth, HIGHEST).min((3, 4)), np.minimum
            case "REDUCE_SUM":
                sums = windows.values(self.registers.count("IFM_DEPTH")).sum((2, 3, 4))
                return sums[..., None], np.add
            case "ARGMAX_X" | "ARGMAX_Y":
                # The low half holds the value, which Vela always shifts out.
                lines = windows.values(depth, LOWEST).max(3 if mode == "ARGMAX_X" else 4)
                return lines.argmax(3) << _FRACTION_BITS, np.add
        sums = windows.values(depth).sum((3, 4))
        if mode == "AVERAGE":
            return arithmetic.rounded_quotient(sums, windows.counts()), np.add
        return sums, np.add

    def _accumulate(self, sums: np.ndarray, combine: Combine) -> None:
        field = self.registers.field
        start = choice(_ACCUMULATOR_STARTS, field("ACC_FORMAT", "start"), "accumulator input")
        bits = choice(_ACCUMULATOR_BITS, field("ACC_FORMAT", "size"), "accumulator format")
        if start == "IFM2":
            sums = combine(sums, self.read("IFM2", self.shape))
        elif start == "kept":
            if self._sums is None or self._sums.shape != sums.shape:
                raise Fault("it adds to sums of its shape, and the last operation left none")
            sums = combine(sums, self._sums)
        self._sums = sums
        if field("ACC_FORMAT", "held"):
            return
        sums = arithmetic.wrapped(sums, bits)
        if self.map("OFM").precision("global_scale"):
            self._write(self._scale("OFM")(sums))
            return
        biases, multipliers, shifts = self.channel_scales(bias_bytes=bits // 8, shift_at=8)
        scale = self._scale("OFM")
        self._write(Scale(multipliers, shifts, scale.rounding, scale.headroom)(sums + biases))

    def _scale(self, name: str) -> Scale:
        multiplier, shift, rounding, headroom = (
            self.registers.field(f"{name}_SCALE", field)
            for field in ("multiplier", "shift", "rounding", "double_at")
        )
        return Scale(multiplier, shift, choice(_ROUNDINGS, rounding, "rounding mode"), headroom)

    def _resize(self, mode: str) -> np.ndarray:
        """As in TOSA: output pixel i samples at (i * step + offset) / denominator."""
        registers, (height, width, depth) = self.registers, self.shape
        sizes = registers.count("KERNEL_HEIGHT"), registers.count("KERNEL_WIDTH")
        image = self.read("IFM", (*sizes, depth))
        for axis, (name, count) in enumerate((("RESIZE_Y", height), ("RESIZE_X", width))):
            denominator = registers.count(f"{name}_SCALE_N")
            step = registers.field(name, "whole") * denominator + registers.field(name, "remainder")
            offset = signed(registers[f"{name}_OFFSET"], 12)
            pixels, parts = np.divmod(np.arange(count) * step + offset, denominator)
            before, after = (image.take(at, axis, mode="clip") for at in (pixels, pixels + 1))
            parts = parts.reshape(-1, *[1] * (2 - axis))
            if mode == "NEAREST":
                image = np.where(2 * parts >= denominator, after, before)
            else:
                image = before * (denominator - parts) + after * parts
        return image << _FRACTION_BITS

    def _elementwise(self, mode: str) -> np.ndarray:
        a, scale = self.read("IFM", self.broadcast_shape("IFM")), self._scale("OFM")
        if mode in _UNARY:
            return scale(_UNARY[mode](self._scale("IFM")(a)))
        if mode == "LRELU":
            return scale(np.where(a < 0, self._scale("IFM2")(a), self._scale("IFM")(a)))
        b = self.read("IFM2", self.broadcast_shape("IFM2"))
        bits = 8 * self.map("IFM").dtype.itemsize
        if mode == "MUL":  # with 32-bit operands there is only the shift
            return (Scale(1, scale.shift, scale.rounding) if bits == 32 else scale)(a * b)
        if mode == "DIV":
            if not b.all():
                raise Fault("it divides by zero")
            return np.sign(a) * np.sign(b) * (abs(a) // abs(b))
        a, b = self._scale("IFM")(a), self._scale("IFM2")(b)
        match mode:
            case "SHL":
                return arithmetic.wrapped(a << b, 32)
            case "SHR":
                return arithmetic.shifted_right(a, b, scale.rounding)
            case "LSR":
                return (a & (1 << bits) - 1) >> b
        return scale(_BINARY[mode](a, b))

    def _write(self, x: np.ndarray) -> None:
        output = self.map("OFM")
        x = self._activated(np.broadcast_to(x, self.shape) + output.zero_point)
        storage = choice(_STORAGES, output.precision("storage"), "storage mode")
        if storage == "chain":
            self._chained[output.region] = x.astype(output.dtype).astype(np.int64)
        elif storage == "memory":
            if reversed_axis := output.precision("reverse"):
                x = np.flip(x, reversed_axis - 1)
            output.store(x.transpose(choice(_AXIS_ORDERS, output.precision("transpose"), "order")))

    def _activated(self, x: np.ndarray) -> np.ndarray:
        output, field = self.map("OFM"), self.registers.field
        if not field("ACTIVATION", "unclipped"):
            x = self.clipped(x, output)
        elif output.dtype.itemsize < 8:
            x = arithmetic.saturated(x, np.dtype(np.int32))
        types = choice(_TABLES, field("ACTIVATION", "function"), "activation function")
        if types is None:
            return x
        index, result = map(np.dtype, types)
        x = arithmetic.saturated(x, index)
        length = TABLE_BYTES if index.itemsize == 2 else 256 * result.itemsize
        table = self.memory.span(INTERNAL, field("ACTIVATION", "table") * length, length)
        if index.itemsize == 1:
            return table.view(result)[x - np.iinfo(index).min]
        fine = arithmetic.interpolated(table, x)
        return fine if result.itemsize == 4 else fine + 64 >> 7
