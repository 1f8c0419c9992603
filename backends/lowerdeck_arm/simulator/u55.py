"""The operations of the Ethos-U55."""

import numpy as np

from lowerdeck_arm.simulator import arithmetic, weights
from lowerdeck_arm.simulator.arithmetic import Rounding, Scale
from lowerdeck_arm.simulator.memory import INTERNAL, Shape
from lowerdeck_arm.simulator.npu import TABLE_BYTES, Npu
from lowerdeck_arm.simulator.registers import U55_INTERFACE, choice
from lowerdeck_arm.simulator.windows import LOWEST

_RAM_KILOBYTES = {32: 16, 64: 16, 128: 24, 256: 48}
_ROUNDINGS = {0: Rounding.DOUBLE, 1: Rounding.TOWARD_ZERO, 2: Rounding.NATURAL}
_ACCUMULATOR_BITS = {0: 32, 1: 40}
_POOLS = dict(enumerate(("MAX", "AVERAGE", "REDUCE_SUM")))
_ELEMENTWISE = dict(
    enumerate(("MUL", "ADD", "SUB", "MIN", "MAX", "LRELU", "ABS", "CLZ", "SHR", "SHL"))
)
_TABLES = {0: None} | {16 + slot: slot for slot in range(8)}
_SLOT_BYTES = 256
_FORCED_RANGES = {0: None, 2: np.dtype("u1"), 3: np.dtype("i1"), 5: np.dtype("i2")}
_SCALED_OPERANDS = {0: "both", 1: "first", 2: "second"}


class U55(Npu):
    interface = U55_INTERFACE

    @staticmethod
    def internal_bytes(macs: int) -> int:
        return 1024 * choice(_RAM_KILOBYTES, macs, "a U55 whose MAC count is")

    def operate(self, name: str, mode: int) -> None:
        if name == "POOL":
            result = self._pool(choice(_POOLS, mode, "pooling mode"))
        elif name == "ELEMENTWISE":
            result = self._elementwise(choice(_ELEMENTWISE, mode, "elementwise mode"))
        else:
            result = self._convolve(depthwise=name == "DEPTHWISE")
        self.map("OFM").store(self._activated(np.broadcast_to(result, self.shape)))

    def read(self, name: str, shape: Shape) -> np.ndarray:
        image = self.map(name)
        return image.load(shape) - image.zero_point

    def _convolve(self, depthwise: bool) -> np.ndarray:
        windows, streams = self.windows(), self.streams_by_core("WEIGHT")
        layout = self.layout(windows, depthwise, microblock=4 if self.macs == 32 else 8)

        def decode() -> np.ndarray:
            kernel = np.empty((*layout.kernel, layout.inputs, layout.outputs), np.int16)
            for core, stream in enumerate(streams):
                own = layout.of_core(core, self.cores)
                blocks = list(weights.u55_blocks(own))
                values = weights.decode_standard([stream], blocks)
                kernel[..., core :: self.cores] = weights.arranged(values, own, blocks)
            return kernel

        return self._scaled(windows.convolved(self.kernel((layout, streams), decode), depthwise))

    def _pool(self, mode: str) -> np.ndarray:
        windows, depth = self.windows(), self.shape[2]
        if mode == "MAX":
            return windows.values(depth, LOWEST).max((3, 4))
        if mode == "REDUCE_SUM":
            sums = windows.values(self.registers.count("IFM_DEPTH")).sum((2, 3, 4))
            return self._scaled(sums[..., None])
        sums = windows.values(depth).sum((3, 4))
        # Without padding, Vela puts the division into the scale.
        if windows.is_padded:
            return arithmetic.rounded_quotient(sums, windows.counts())
        return self._scaled(sums)

    def _scaled(self, sums: np.ndarray) -> np.ndarray:
        size = self.registers.field("ACC_FORMAT", "size")
        sums = arithmetic.wrapped(sums, choice(_ACCUMULATOR_BITS, size, "accumulator format"))
        if self.map("OFM").precision("global_scale"):
            return self._scale("OFM_SCALE", "OFM")(sums)
        biases, multipliers, shifts = self.channel_scales(bias_bytes=5, shift_at=9)
        return Scale(multipliers, shifts, self._rounding("OFM"))(sums + biases)

    def _rounding(self, name: str) -> Rounding:
        return choice(_ROUNDINGS, self.map(name).precision("rounding"), "rounding mode")

    def _scale(self, register: str, rounded_as: str, headroom: int = 0) -> Scale:
        multiplier, shift = (self.registers.field(register, f) for f in ("multiplier", "shift"))
        return Scale(multiplier, shift, self._rounding(rounded_as), headroom)

    def _elementwise(self, mode: str) -> np.ndarray:
        a = self.read("IFM", self.shape)
        if mode == "CLZ":
            return arithmetic.leading_zeros(a)
        if mode == "ABS":
            return self._elementwise_scale()(abs(a))
        if mode == "LRELU":
            return np.where(a < 0, self._elementwise_scale()(a), a)
        b = self._second_operand()
        if self.registers.field("IFM2_BROADCAST", "swapped"):
            a, b = b, a
        match mode:
            case "MIN":
                return np.minimum(a, b)
            case "MAX":
                return np.maximum(a, b)
            case "SHL":
                return arithmetic.wrapped(a << b, 32)
            case "SHR":
                return arithmetic.shifted_right(a, b, self._rounding("OFM"))
            case "MUL":
                return self._elementwise_scale()(a * b)
        a, b = self._on_one_grid(a, b)
        return self._elementwise_scale()(a + b if mode == "ADD" else a - b)

    def _second_operand(self) -> np.ndarray:
        if self.registers.field("IFM2_BROADCAST", "scalar"):
            image = self.map("IFM2")
            return np.full((1, 1, 1), image.number("IFM2_SCALAR") - image.zero_point)
        return self.read("IFM2", self.broadcast_shape("IFM2"))

    def _elementwise_scale(self) -> Scale:
        """With 32-bit operands there is only the shift."""
        scale = self._scale("OFM_SCALE", "OFM")
        is_wide = self.map("IFM").dtype.itemsize == 4
        return Scale(1, scale.shift, scale.rounding) if is_wide else scale

    def _on_one_grid(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Both operands get a 16-bit factor, or one a full scale and the other a fixed shift."""
        image = self.map("IFM")
        if image.dtype.itemsize == 4:
            return a, b
        scaled = choice(_SCALED_OPERANDS, image.precision("scaled_operand"), "operand scaling")
        if scaled == "both":
            first, second = (self.registers[name] & 0xFFFF for name in ("OPA_SCALE", "OPB_SCALE"))
            return a * first, b * second
        headroom = 20 if image.dtype.itemsize == 1 else 15
        scale = self._scale("OPA_SCALE", "IFM", headroom)
        return (scale(a), b << headroom - 1) if scaled == "first" else (a << headroom - 1, scale(b))

    def _activated(self, x: np.ndarray) -> np.ndarray:
        output, field = self.map("OFM"), self.registers.field
        forced = choice(_FORCED_RANGES, field("ACTIVATION", "range"), "activation range")
        if output.dtype.itemsize < 4 or forced is not None:
            x = self.clipped(x + output.zero_point, output)
        x = arithmetic.saturated(x, output.dtype if forced is None else forced)
        slot = choice(_TABLES, field("ACTIVATION", "function"), "activation function")
        ram = self.internal_bytes(self.macs)
        if slot is None:
            if ram == 1024 * _RAM_KILOBYTES[32]:  # too small to keep the tables beside its sums
                self.memory.spoil(INTERNAL)
            return x
        address = ram - TABLE_BYTES + slot * _SLOT_BYTES
        if output.dtype.itemsize == 2:
            table = self.memory.span(INTERNAL, address, TABLE_BYTES)
            return arithmetic.interpolated(table, x) + 64 >> 7
        table = self.memory.span(INTERNAL, address, 256 * output.dtype.itemsize)
        lowest = np.iinfo(output.dtype if forced is None else forced).min
        return table.view(output.dtype)[x - lowest]
