"""The NPU's memory regions, and how feature maps lie in them. Every access is checked."""

from collections.abc import Iterator, Sequence

import numpy as np

from lowerdeck_arm.blob import SCRATCH_REGION
from lowerdeck_arm.simulator.registers import Fault, Registers, choice, signed

WEIGHTS, FAST_SCRATCH = 0, 2
INTERNAL = -1  # the NPU's own RAM, which holds its lookup tables
_NAMES = {
    WEIGHTS: "the weights",
    SCRATCH_REGION: "the scratch buffer",
    FAST_SCRATCH: "the fast scratch buffer",
    INTERNAL: "the NPU's own RAM",
}
_MOST_FAST_SCRATCH = 2**30
_STALE = 0xA5
_BRICK = 16  # channels
_IS_BRICKED = {0: False, 1: True}
Shape = tuple[int, int, int]  # height, width, depth


class Memory:
    """A blob does not state the size of the fast scratch buffer, so that grows as it is written."""

    def __init__(
        self, weights: bytes, scratch: bytes, internal_bytes: int, fast_scratch: bool
    ) -> None:
        self.scratch = np.frombuffer(bytearray(scratch), np.uint8)
        self._fast_limit = _MOST_FAST_SCRATCH if fast_scratch else 0
        self._regions = {
            WEIGHTS: np.frombuffer(weights, np.uint8),
            SCRATCH_REGION: self.scratch,
            FAST_SCRATCH: np.empty(0, np.uint8),
            INTERNAL: np.full(internal_bytes, _STALE, np.uint8),
        }

    def view(
        self,
        region: int,
        address: int,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: np.dtype,
        writing: bool = False,
    ) -> np.ndarray:
        """An array over the region's own bytes."""
        data = choice(self._regions, region, "memory region")
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        first = address + sum(reach for reach in reaches if reach < 0)
        end = address + sum(reach for reach in reaches if reach > 0) + dtype.itemsize
        if writing and region == WEIGHTS:
            raise Fault("it writes to the weights, which are read-only")
        if writing and region == FAST_SCRATCH and len(data) < end <= self._fast_limit:
            data = self._regions[region] = np.pad(
                data, (0, end - len(data)), constant_values=_STALE
            )
        if first < 0 or end > len(data):
            raise Fault(
                f"it {'writes' if writing else 'reads'} bytes {first:,} to {end:,} of "
                f"{_NAMES[region]}, whose size is {len(data):,}"
            )
        return np.ndarray(shape, dtype, data.data, address, strides)

    def span(self, region: int, address: int, length: int, writing: bool = False) -> np.ndarray:
        return self.view(region, address, (length,), (1,), np.dtype(np.uint8), writing)

    def spoil(self, region: int) -> None:
        self._regions[region][:] = _STALE


class FeatureMap:
    """The image that the registers of one name describe: IFM or IFM2, the inputs, or OFM."""

    def __init__(self, name: str, registers: Registers, memory: Memory) -> None:
        self.name, self._registers, self._memory = name, registers, memory
        kind = "i" if self.precision("signed") else "u"
        self.dtype = np.dtype(f"<{kind}{1 << self.precision('size')}")

    def precision(self, field: str) -> int:
        return self._registers.field(f"{self.name}_PRECISION", field)

    def number(self, register: str) -> int:
        """A 16-bit register that has this map's signedness."""
        value = self._registers[register]
        return signed(value, 16) if self.dtype.kind == "i" else value

    @property
    def zero_point(self) -> int:
        return self.number(f"{self.name}_ZERO_POINT")

    @property
    def region(self) -> int:
        return self._registers[f"{self.name}_REGION"]

    def load(self, shape: Shape) -> np.ndarray:
        values = np.empty(shape, np.int64)
        for part, stored in self._parts(shape, writing=False):
            values[part] = stored.reshape(*stored.shape[:2], -1)
        return values

    def store(self, values: np.ndarray) -> None:
        """Values that are too wide lose their high bits."""
        for part, stored in self._parts(values.shape, writing=True):
            stored[...] = values[part].reshape(stored.shape)

    def _parts(
        self, shape: Sequence[int], writing: bool
    ) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
        """Pieces of the image that are evenly spaced in memory, and the memory of each."""
        registers, size, depth = self._registers, self.dtype.itemsize, shape[2]
        bricked = choice(_IS_BRICKED, self.precision("format"), "feature map format")
        down = registers.stride(f"{self.name}_STRIDE_Y")
        # NHCWB16 stores a row as bricks of 16 channels. NHWC is like one brick of all of them.
        brick = _BRICK if bricked else depth
        across = brick * size if bricked else registers.stride(f"{self.name}_STRIDE_X")
        deeper = registers.stride(f"{self.name}_STRIDE_C") if bricked else 0
        whole, rest = divmod(depth, brick)
        for base, rows, columns in self._tiles(*shape[:2]):
            if bricked and base % 16:
                raise Fault(f"{self.name} is in bricks, and its address is no multiple of 16")
            area = (rows.stop - rows.start, columns.stop - columns.start)
            for first, bricks, channels in ((0, whole, brick), (whole, 1, rest)):
                if bricks and channels:
                    stored = self._memory.view(
                        self.region,
                        base + first * deeper,
                        (*area, bricks, channels),
                        (down, across, deeper, size),
                        self.dtype,
                        writing,
                    )
                    start = first * brick
                    yield (rows, columns, slice(start, start + bricks * channels)), stored

    def _tiles(self, height: int, width: int) -> Iterator[tuple[int, slice, slice]]:
        """An image is up to two by two tiles, so that it can wrap round in a rolling buffer."""
        registers, name = self._registers, self.name
        seam = min(registers.count(f"{name}_WIDTH0"), width)
        for side, columns in enumerate((slice(0, seam), slice(seam, width))):
            upper = min(registers.count(f"{name}_HEIGHT{side}"), height)
            for tile, rows in ((side, slice(0, upper)), (side + 2, slice(upper, height))):
                if rows.start < rows.stop and columns.start < columns.stop:
                    yield registers.address(f"{name}_BASE{tile}"), rows, columns
