"""The commands of each NPU, by their codes, and the fields of the registers that they set.

Names are those of Vela's `ethos_u65_interface.hpp`, which serves the U55 too, and of its
`ethos_u85_interface.hpp`. A register whose name ends in `_M1` holds its number minus one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
Field = tuple[int, int]  # the lowest bit, and how many bits


class Fault(Exception):
    """The stream does something that the NPU cannot, or that the simulator does not know."""


def choice(meanings: Mapping[int, T], code: int, what: str) -> T:
    if code not in meanings:
        raise Fault(f"the simulator does not know {what} {code}")
    return meanings[code]


def signed(value: int, bits: int) -> int:
    """The low bits of a number, in two's complement."""
    half = 1 << bits - 1
    return (value + half & 2 * half - 1) - half


@dataclass(frozen=True)
class Interface:
    """A short command is one word, with a 16-bit parameter. A long one has a second word."""

    short: Mapping[int, str]
    long: Mapping[int, str]
    # In a long register the second word is bits 0 to 31, and the parameter lies above it.
    fields: Mapping[str, Mapping[str, Field]]
    address_bits: int


class Registers:
    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._values: dict[str, int] = {}

    def __setitem__(self, name: str, value: int) -> None:
        self._values[name] = value

    def __getitem__(self, name: str) -> int:
        if name not in self._values:
            raise Fault(f"{name} is used before it is set")
        return self._values[name]

    def field(self, name: str, field: str) -> int:
        low, bits = self._interface.fields[name][field]
        return self[name] >> low & (1 << bits) - 1

    def count(self, name: str) -> int:
        return self[f"{name}_M1"] + 1

    def address(self, name: str) -> int:
        return self[name] & (1 << self._interface.address_bits) - 1

    def stride(self, name: str) -> int:
        return signed(self[name], self._interface.address_bits)


def _from(first: int, names: str, prefix: str = "") -> dict[int, str]:
    """Names with consecutive codes. A dash stands for a code that has none."""
    return {code: prefix + name for code, name in enumerate(names.split(), first) if name != "-"}


FIRST_REGISTER = 256  # short commands below it are operations
_TILES = "ZERO_POINT WIDTH0_M1 HEIGHT0_M1 HEIGHT1_M1 - - REGION"
_ADDRESSES = "BASE0 BASE1 BASE2 BASE3 STRIDE_X STRIDE_Y STRIDE_C"
_SHORT = {
    **_from(0, "STOP IRQ CONV DEPTHWISE - POOL ELEMENTWISE"),
    **_from(16, "DMA_START DMA_WAIT KERNEL_WAIT PMU_MASK"),
    **_from(256, "PAD_TOP PAD_LEFT PAD_RIGHT PAD_BOTTOM DEPTH_M1 PRECISION - UPSCALE", "IFM_"),
    **_from(265, _TILES, "IFM_"),
    **_from(273, "WIDTH_M1 HEIGHT_M1 DEPTH_M1 PRECISION", "OFM_"),
    **_from(277, "BLK_WIDTH_M1 BLK_HEIGHT_M1 BLK_DEPTH_M1 ZERO_POINT", "OFM_"),
    **_from(282, "WIDTH0_M1 HEIGHT0_M1 HEIGHT1_M1 - - REGION", "OFM_"),
    **_from(288, "WIDTH_M1 HEIGHT_M1 STRIDE", "KERNEL_"),
    **_from(292, "ACC_FORMAT ACTIVATION ACTIVATION_MIN ACTIVATION_MAX WEIGHT_REGION SCALE_REGION"),
    **_from(303, "BLOCKDEP DMA0_SRC_REGION DMA0_DST_REGION DMA0_SIZE0 DMA0_SIZE1"),
    384: "IFM2_BROADCAST",
    389: "IFM2_PRECISION",
    **_from(393, _TILES, "IFM2_"),
}
_LONG = {
    **_from(0, _ADDRESSES, "IFM_"),
    **_from(16, _ADDRESSES, "OFM_"),
    **_from(32, "WEIGHT_BASE WEIGHT_LENGTH SCALE_BASE SCALE_LENGTH OFM_SCALE"),
    **_from(48, "SRC DST LEN", "DMA0_"),
    **_from(128, _ADDRESSES, "IFM2_"),
}
_INPUT = {"signed": (0, 1), "size": (2, 2), "format": (6, 2)}
_OUTPUT = {"signed": (0, 1), "size": (1, 2), "format": (6, 2), "global_scale": (8, 1)}
_SCALE = {"multiplier": (0, 32), "shift": (32, 6)}
_DMA_REGION = {"region": (0, 3), "internal": (8, 1), "dimensions": (9, 2), "indexed": (11, 1)}
_BROADCAST = {"height": (0, 1), "width": (1, 1), "depth": (2, 1)}
_FIELDS = {
    "KERNEL_STRIDE": {
        **{"x_low": (0, 1), "x_high": (6, 1), "x_dilated": (3, 1)},
        **{"y_low": (1, 1), "y_high": (9, 1), "y_dilated": (4, 1)},
        **{"kernel_first": (2, 1), "decomposition": (5, 1)},
    },
    "DMA0_SRC_REGION": _DMA_REGION,
    "DMA0_DST_REGION": _DMA_REGION,
}

U55_INTERFACE = Interface(
    short={**_SHORT, 269: "IFM_IB_END", 301: "AB_START", 385: "IFM2_SCALAR", 397: "IFM2_IB_START"},
    long={**_LONG, **_from(37, "OPA_SCALE OPB_SCALE")},
    fields={
        **_FIELDS,
        "IFM_PRECISION": {**_INPUT, "scaled_operand": (8, 2), "rounding": (14, 2)},
        "IFM2_PRECISION": _INPUT,
        "OFM_PRECISION": {**_OUTPUT, "rounding": (14, 2)},
        "IFM2_BROADCAST": {**_BROADCAST, "swapped": (6, 1), "scalar": (7, 1)},
        "ACC_FORMAT": {"size": (0, 2)},
        "ACTIVATION": {"function": (0, 5), "range": (12, 3)},
        **dict.fromkeys(("OFM_SCALE", "OPA_SCALE", "OPB_SCALE"), _SCALE),
    },
    address_bits=32,
)

U65_INTERFACE = Interface(
    short={**U55_INTERFACE.short, 291: "PARALLEL_MODE"},
    long={
        **U55_INTERFACE.long,
        **_from(144, "WEIGHT1_BASE WEIGHT1_LENGTH SCALE1_BASE SCALE1_LENGTH"),
    },
    fields=U55_INTERFACE.fields,
    address_bits=40,
)

_STORAGE = {"storage": (14, 2)}
_U85_SCALE = {"multiplier": (0, 31), "shift": (32, 6), "double_at": (38, 5), "rounding": (45, 3)}
_STEP = {"whole": (32, 4), "remainder": (0, 11)}
U85_INTERFACE = Interface(
    short={
        **_SHORT,
        **{7: "RESIZE", 264: "IFM_BROADCAST", 302: "WEIGHT_FORMAT", 308: "DMA0_IDX_REGION"},
        **_from(298, "X_SCALE_N_M1 Y_SCALE_N_M1 X_OFFSET Y_OFFSET", "RESIZE_"),
    },
    long={
        **_LONG,
        **_from(37, "IFM_SCALE IFM2_SCALE OP_SCALAR"),
        **_from(51, "SRC_STRIDE0 SRC_STRIDE1 DST_STRIDE0 DST_STRIDE1", "DMA0_"),
        **_from(55, "IDX IDX_MAX IDX_SKIP1", "DMA0_"),
        **_from(144, "1_BASE 1_LENGTH 2_BASE 2_LENGTH 3_BASE 3_LENGTH", "WEIGHT"),
        **_from(150, "RESIZE_X RESIZE_Y"),
        256: "BRANCH",
    },
    fields={
        **_FIELDS,
        **dict.fromkeys(("IFM_PRECISION", "IFM2_PRECISION"), _INPUT | _STORAGE),
        "OFM_PRECISION": {**_OUTPUT, **_STORAGE, "reverse": (9, 2), "transpose": (11, 3)},
        **dict.fromkeys(("IFM_BROADCAST", "IFM2_BROADCAST"), _BROADCAST),
        "ACC_FORMAT": {"size": (0, 2), "start": (4, 2), "held": (6, 1), "microblock": (8, 3)},
        "ACTIVATION": {"function": (0, 5), "table": (5, 3), "unclipped": (12, 1)},
        "WEIGHT_FORMAT": {"fast": (0, 1), "sparse": (4, 1)},
        **dict.fromkeys(("OFM_SCALE", "IFM_SCALE", "IFM2_SCALE"), _U85_SCALE),
        **dict.fromkeys(("RESIZE_X", "RESIZE_Y"), _STEP),
    },
    address_bits=40,
)
