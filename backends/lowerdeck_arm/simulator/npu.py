"""What the NPUs have in common: how they take commands, and the steps of an operation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import ClassVar

import numpy as np

from lowerdeck_arm.simulator import dma
from lowerdeck_arm.simulator.arithmetic import wrapped
from lowerdeck_arm.simulator.memory import FeatureMap, Memory, Shape
from lowerdeck_arm.simulator.registers import FIRST_REGISTER, Fault, Interface, Registers, choice
from lowerdeck_arm.simulator.weights import Layout
from lowerdeck_arm.simulator.windows import Windows

# Operations end before the next one starts, so there is never anything to wait for.
_WITHOUT_EFFECT = ("STOP", "IRQ", "DMA_WAIT", "KERNEL_WAIT", "PMU_MASK")
_CHANNEL_RECORD = 10  # bytes
TABLE_BYTES = 2048
_MOST_WEIGHTS_KEPT = 2**26
_kernels: dict[Hashable, np.ndarray] = {}


class Npu(ABC):
    interface: ClassVar[Interface]

    def __init__(self, macs: int, memory: Memory) -> None:
        self.macs, self.memory = macs, memory
        self.registers = Registers(self.interface)

    @staticmethod
    @abstractmethod
    def internal_bytes(macs: int) -> int:
        """The size of the NPU's own RAM."""

    @abstractmethod
    def operate(self, name: str, mode: int) -> None:
        """Carry out an operation, on what the registers describe."""

    @abstractmethod
    def read(self, name: str, shape: Shape) -> np.ndarray:
        """An input, less its zero point."""

    def step(self, code: int, parameter: int, payload: int | None) -> str:
        """Carry out one command, and return its name."""
        if payload is not None:
            name = choice(self.interface.long, code, "the two-word command")
            if code >= FIRST_REGISTER:
                raise Fault(f"the simulator does not know the operation {name}")
            self.registers[name] = parameter << 32 | payload
            return name
        name = choice(self.interface.short, code, "the one-word command")
        if code >= FIRST_REGISTER:
            self.registers[name] = parameter
        elif name == "DMA_START":
            dma.transfer(self.registers, self.memory)
        elif name not in _WITHOUT_EFFECT:
            self.operate(name, parameter)
        return name

    def map(self, name: str) -> FeatureMap:
        return FeatureMap(name, self.registers, self.memory)

    @property
    def shape(self) -> Shape:
        """The output's."""
        count = self.registers.count
        return count("OFM_HEIGHT"), count("OFM_WIDTH"), count("OFM_DEPTH")

    def broadcast_shape(self, name: str) -> Shape:
        height, width, depth = (
            1 if self.registers.field(f"{name}_BROADCAST", axis) else size
            for axis, size in zip(("height", "width", "depth"), self.shape, strict=True)
        )
        return height, width, depth

    def windows(self) -> Windows:
        return Windows(self.registers, lambda shape: self.read("IFM", shape))

    def layout(self, windows: Windows, depthwise: bool, microblock: int) -> Layout:
        registers, y, x = self.registers, windows.y, windows.x
        choice({0: "8 by 8"}, registers.field("KERNEL_STRIDE", "decomposition"), "subkernel size")
        return Layout(
            outputs=self.shape[2],
            kernel=(y.taps, x.taps),
            inputs=1 if depthwise else registers.count("IFM_DEPTH"),
            stride=(y.stride, x.stride),
            dilation=(y.dilation, x.dilation),
            depthwise=depthwise,
            kernel_first=not depthwise and bool(registers.field("KERNEL_STRIDE", "kernel_first")),
            wide=self.map("IFM").dtype.itemsize == 2,
            output_block=registers.count("OFM_BLK_DEPTH"),
            output_microblock=microblock,
        )

    def stream(self, name: str, region: str) -> bytes:
        """The weights or scales that a pair of registers point at."""
        length = self.registers[f"{name}_LENGTH"]
        if not length:
            return b""
        address = self.registers.address(f"{name}_BASE")
        if address % 16 or length % 16:
            raise Fault(f"{name}_BASE or {name}_LENGTH is no multiple of 16")
        return self.memory.span(self.registers[region], address, length).tobytes()

    @property
    def cores(self) -> int:
        """They take the output channels in turn."""
        return 1

    def streams_by_core(self, name: str) -> tuple[bytes, ...]:
        names = (name, f"{name}1")[: min(self.cores, self.shape[2])]
        return tuple(self.stream(each, f"{name}_REGION") for each in names)

    def kernel(self, key: Hashable, decode: Callable[[], np.ndarray]) -> np.ndarray:
        """Each stripe of a layer, and each call, reads the same weights. They are decoded once."""
        key = (type(self), self.macs, key)
        if key not in _kernels:
            if sum(each.size for each in _kernels.values()) > _MOST_WEIGHTS_KEPT:
                _kernels.clear()
            _kernels[key] = decode()
        return _kernels[key]

    def channel_scales(self, bias_bytes: int, shift_at: int) -> list[np.ndarray]:
        """The biases, multipliers and shifts, which lie in that order in each channel's record."""
        records = np.empty((self.shape[2], _CHANNEL_RECORD), np.uint8)
        for core, data in enumerate(self.streams_by_core("SCALE")):
            own = records[core :: self.cores]
            if len(data) < own.size:
                raise Fault(f"{len(data)} bytes of scales are too few for {len(own)} channels")
            own[:] = np.frombuffer(data, np.uint8, own.size).reshape(own.shape)
        biases, multipliers = (
            part.astype(np.int64) @ 256 ** np.arange(part.shape[1])
            for part in (records[:, :bias_bytes], records[:, bias_bytes:shift_at])
        )
        return [wrapped(biases, 8 * bias_bytes), multipliers, records[:, shift_at] & 63]

    def clipped(self, x: np.ndarray, like: FeatureMap) -> np.ndarray:
        return x.clip(like.number("ACTIVATION_MIN"), like.number("ACTIVATION_MAX"))
