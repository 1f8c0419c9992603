"""The DMA engine, which copies bytes: weights into buffers, tables into the NPU, and gathers."""

import numpy as np

from lowerdeck_arm.simulator.memory import INTERNAL, Memory
from lowerdeck_arm.simulator.registers import Fault, Registers, choice

_DIMENSIONS = {0: 1, 1: 2, 2: 3}
_INDEX = np.dtype("<i4")


def transfer(registers: Registers, memory: Memory) -> None:
    """Copies one run of bytes or, on the U85, planes of rows, which indices may pick or place."""
    dimensions = choice(_DIMENSIONS, registers.field("DMA0_SRC_REGION", "dimensions"), "DMA mode")
    rows = registers["DMA0_SIZE0"] if dimensions > 1 else 1
    planes = registers["DMA0_SIZE1"] if dimensions > 2 else 1
    length = registers.address("DMA0_LEN")

    def ends(side: str) -> list[tuple[int, int]]:
        """The region and the address of each run."""
        name = f"DMA0_{side}"
        internal, region, indexed = (
            registers.field(f"{name}_REGION", field) for field in ("internal", "region", "indexed")
        )
        row = _indices(registers, memory, planes, rows) if indexed else np.arange(rows)
        row_stride = registers.stride(f"{name}_STRIDE0") if indexed or dimensions > 1 else 0
        plane_stride = registers.stride(f"{name}_STRIDE1") if dimensions > 2 else 0
        offsets = np.arange(planes)[:, None] * plane_stride + row * row_stride
        addresses = (registers.address(name) + offsets).ravel().tolist()
        return [(INTERNAL if internal else region, address) for address in addresses]

    for source, destination in zip(ends("SRC"), ends("DST"), strict=True):
        data = memory.span(*source, length)
        memory.span(*destination, length, writing=True)[:] = data


def _indices(registers: Registers, memory: Memory, planes: int, rows: int) -> np.ndarray:
    gap = registers.stride("DMA0_IDX_SKIP1") if planes > 1 else 0
    strides = (rows * _INDEX.itemsize + gap, _INDEX.itemsize)
    region, address = registers["DMA0_IDX_REGION"], registers.address("DMA0_IDX")
    indices = memory.view(region, address, (planes, rows), strides, _INDEX).astype(np.int64)
    largest = registers["DMA0_IDX_MAX"]
    if (outside := indices[(indices < 0) | (indices > largest)]).size:
        raise Fault(f"the index {outside[0]} is not between 0 and {largest}")
    return indices
