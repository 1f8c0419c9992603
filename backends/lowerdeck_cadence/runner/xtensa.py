"""Firmware for Xtensa, and QEMU's simulator of that processor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lowerdeck.errors import InputError
from lowerdeck.pte import Pte
from lowerdeck_cadence.runner.kernels import KERNELS
from lowerdeck_runners.baremetal.firmware import IMAGE, FirmwareRunner, read_board, require_room
from lowerdeck_runners.baremetal.generate import PROJECT, Program

_MEMORY = 250 * 2**20  # of QEMU's 256 MiB, with room for code and stack


@dataclass(frozen=True)
class XtensaRunner(FirmwareRunner):
    name = "xtensa"
    library = KERNELS

    def board_files(self, pte: Pte, program: Program) -> Mapping[str, bytes]:
        needed = program.padded_weight_bytes + program.padded_arena_bytes
        require_room("the program's data", needed, "the simulator's memory", _MEMORY)
        files = read_board(Path(__file__).with_name("board"))
        return files | {"native.c": (PROJECT / "native.c").read_bytes()}

    def emulator(self) -> Sequence[str]:
        if self.toolchain_file:
            raise InputError("QEMU runs only what the default toolchain builds")
        return (
            *("qemu-system-xtensa", "-M", "sim", "-cpu", "de212", "-m", "256M", "-semihosting"),
            *("-display", "none", "-monitor", "none", "-serial", "none", "-nic", "none"),
            *("-icount", "shift=0,sleep=off", "-device", f"loader,file={IMAGE},cpu-num=0"),
        )
