"""Firmware for Arm's MPS2 board, and QEMU's models of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lowerdeck.errors import InputError
from lowerdeck.pte import Pte
from lowerdeck_runners.baremetal.firmware import (
    CORTEX_M_STARTUP,
    FirmwareRunner,
    cortex_m_emulator,
    read_board,
    require_room,
)
from lowerdeck_runners.baremetal.generate import Program
from lowerdeck_runners.baremetal.kernels import cortex_m

_MEMORY = 4 * 2**20  # of each kind
_FOR_CODE, _FOR_STACK = 2**18, 2**14


@dataclass(frozen=True)
class _Board:
    machine: str
    float_flags: str
    code: int = 0
    ram: int = 0x20000000
    counter: int = 0x40028018
    megahertz: int = 25


_BOARDS = {
    # QEMU has no M0+ with this much memory. This board's M3 runs the same instructions.
    "cortex-m0plus": _Board("mps2-an385", "-mfloat-abi=soft"),
    "cortex-m4": _Board("mps2-an386", "-mfloat-abi=hard"),
    "cortex-m7": _Board("mps2-an500", "-mfloat-abi=hard -mfpu=fpv5-sp-d16"),
    "cortex-m33": _Board("mps2-an505", "-mfloat-abi=hard", 0x10000000, 0x38000000, 0x50302018, 20),
}


@dataclass(frozen=True)
class Mps2Runner(FirmwareRunner):
    cpu: Literal["cortex-m0plus", "cortex-m4", "cortex-m7", "cortex-m33"] = field(
        default="cortex-m4", metadata={"help": "the corstone-300 runner has the Cortex-M55"}
    )

    name = "mps2"
    library = cortex_m.KERNELS

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cpu not in _BOARDS:
            raise InputError(f"cpu must be one of {', '.join(_BOARDS)}, not {self.cpu!r}")

    def board_files(self, pte: Pte, program: Program) -> Mapping[str, bytes]:
        require_room("the arena", program.padded_arena_bytes, "the RAM", _MEMORY - _FOR_STACK)
        weights = program.padded_weight_bytes
        require_room("the program's data", weights, "the code memory", _MEMORY - _FOR_CODE)
        board = _BOARDS[self.cpu]
        settings = {
            "cpu.cmake": f'set(CPU_FLAGS "-mcpu={self.cpu} -mthumb {board.float_flags}")\n',
            "chip.h": f"#define COUNTER_ADDRESS {board.counter:#x}\n"
            f"#define COUNTER_MHZ {board.megahertz}\n",
            "memory.ld": f"MEMORY {{\n  CODE (rx) : ORIGIN = {board.code:#x}, LENGTH = {_MEMORY}\n"
            f"  RAM (rw) : ORIGIN = {board.ram:#x}, LENGTH = {_MEMORY}\n}}\n",
        }
        files = read_board(Path(__file__).with_name("board"), CORTEX_M_STARTUP)
        return files | {name: text.encode() for name, text in settings.items()}

    def definitions(self) -> list[str]:
        """Another processor has to start the build afresh, as any change of these does."""
        return [f"CMAKE_SYSTEM_PROCESSOR={self.cpu}", *super().definitions()]

    def emulator(self) -> Sequence[str]:
        return cortex_m_emulator(_BOARDS[self.cpu].machine)
