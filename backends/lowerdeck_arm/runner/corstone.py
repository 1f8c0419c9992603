"""Firmware for Corstone-300, and QEMU's model of that board."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lowerdeck.errors import InputError, LoweringError
from lowerdeck.pte import Pte
from lowerdeck_arm.blob import Blob
from lowerdeck_arm.runner import npu
from lowerdeck_runners.baremetal.firmware import (
    CORTEX_M_STARTUP,
    FirmwareRunner,
    cortex_m_emulator,
    read_board,
    require_room,
)
from lowerdeck_runners.baremetal.generate import Program
from lowerdeck_runners.baremetal.kernels import cortex_m
from lowerdeck_runners.baremetal.session import Service

_MIB = 2**20
_QSPI, _ISRAM, _DDR = 8 * _MIB, 2 * _MIB, 256 * _MIB  # as in board/link.ld
_PRODUCTS = {0: "U55", 1: "U65", 2: "U85"}
_CONFIGURED = b"COP1\x01"  # the driver's payload, whose first action names the NPU


def _npu_of(blob: Blob) -> tuple[str, int]:
    """The product and the MACs per cycle, from the stream's copy of the CONFIG register."""
    if not blob.commands.startswith(_CONFIGURED):
        raise InputError("an Ethos-U delegate is corrupt: it does not say which NPU it is for")
    config = int.from_bytes(blob.commands[8:12], "little")
    return _PRODUCTS.get(config >> 28, "U of a later kind"), 1 << (config & 15)


@dataclass(frozen=True)
class CorstoneRunner(FirmwareRunner):
    arena_in_ddr: bool = field(
        default=False, metadata={"help": "for an arena that the 2 MiB of SRAM cannot hold"}
    )
    ethosu_driver: Path | None = field(
        default=None, metadata={"help": "your copy of Arm's driver, for a board or an FVP"}
    )
    npu_macs: Literal[32, 64, 128, 256] = field(
        default=128, metadata={"help": "the U55's MACs per cycle, where an FVP is set to another"}
    )

    name = "corstone-300"
    library = cortex_m.KERNELS | npu.KERNELS

    def check_delegates(self, pte: Pte) -> None:
        """Arm's driver refuses a command stream for any other product or MAC count."""
        super().check_delegates(pte)
        for stored in pte.file.program.backend_delegate_data:
            product, macs = _npu_of(Blob.unpack(bytes(stored.data)))
            if product != "U55":
                problem = f"an Ethos-{product}, and this board's is a U55"
            elif macs != self.npu_macs:
                problem = (
                    f"a U55 with {macs} MACs, and this board's has {self.npu_macs}: lower with "
                    f"--macs {self.npu_macs}, or pass --npu-macs {macs} if yours has that many"
                )
            else:
                continue
            raise LoweringError(f"the program is for {problem}", "build")

    def board_files(self, pte: Pte, program: Program) -> Mapping[str, bytes]:
        arena = program.padded_arena_bytes
        if not self.arena_in_ddr:
            require_room("the arena", arena, "the SRAM", _ISRAM, "; --arena-in-ddr moves it")
        in_ddr = program.padded_weight_bytes > _QSPI
        needed = program.padded_weight_bytes * in_ddr + arena * self.arena_in_ddr
        require_room("the program's data", needed, "the DDR", _DDR)
        regions = {
            "WEIGHTS": "DDR" if in_ddr else "QSPI",
            "ARENA": "DDR" if self.arena_in_ddr else "ISRAM",
        }
        aliases = "".join(f'REGION_ALIAS("{use}", {name});\n' for use, name in regions.items())
        files = read_board(Path(__file__).with_name("board"), CORTEX_M_STARTUP)
        return files | {"memory.ld": aliases.encode()}

    def definitions(self) -> list[str]:
        driver = self.ethosu_driver
        if driver and not Path(driver, "CMakeLists.txt").is_file():
            raise InputError(f"{driver} is not a copy of Arm's driver: it has no CMakeLists.txt")
        own = [
            f"ETHOSU_DRIVER={Path(driver or '').resolve()}",
            f"ETHOSU_TARGET_NPU_CONFIG=ethos-u55-{self.npu_macs}",
        ]
        return (own if driver else []) + super().definitions()

    def emulator(self) -> Sequence[str]:
        if self.ethosu_driver:
            raise InputError("QEMU has no NPU for Arm's driver to drive")
        return cortex_m_emulator("mps3-an547")

    def services(self, pte: Pte, artifacts: Mapping[str, bytes]) -> Mapping[int, Service]:
        return {npu.JOB_TAG: npu.StandIn(pte, artifacts)}
