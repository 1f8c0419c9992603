"""Firmware for Corstone-300, and QEMU's model of that board."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lowerdeck.errors import InputError, LoweringError
from lowerdeck.pte import Pte
from lowerdeck_arm.runner import npu
from lowerdeck_runners.baremetal.firmware import IMAGE, FirmwareRunner, require_room
from lowerdeck_runners.baremetal.generate import Program
from lowerdeck_runners.baremetal.kernels import LIBRARY
from lowerdeck_runners.baremetal.session import Service

_MIB = 2**20
_QSPI, _ISRAM, _DDR = 8 * _MIB, 4 * _MIB, 256 * _MIB


@dataclass(frozen=True)
class CorstoneRunner(FirmwareRunner):
    arena_in_ddr: bool = field(
        default=False, metadata={"help": "for an arena that the 4 MiB of SRAM cannot hold"}
    )
    ethosu_driver: Path | None = field(
        default=None, metadata={"help": "your copy of Arm's driver, for a board or an FVP"}
    )

    name = "corstone-300"
    library = LIBRARY | npu.KERNELS

    def board_files(self, pte: Pte, program: Program) -> Mapping[str, bytes]:
        for plan in pte.plans.values():
            specs = (spec for delegate in plan.delegates for spec in delegate.compile_specs)
            if any(b"ethos-u85" in bytes(spec.value) for spec in specs):
                raise LoweringError("the program is for an Ethos-U85, and this board's is a U55")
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
        files = {
            path.name: path.read_bytes() for path in Path(__file__).with_name("board").iterdir()
        }
        return files | {"memory.ld": aliases.encode()}

    def definitions(self) -> list[str]:
        driver = self.ethosu_driver
        if driver and not Path(driver, "CMakeLists.txt").is_file():
            raise InputError(f"{driver} is not a copy of Arm's driver: it has no CMakeLists.txt")
        return super().definitions() + (
            [f"ETHOSU_DRIVER={Path(driver).resolve()}"] if driver else []
        )

    def emulator(self) -> Sequence[str]:
        if self.ethosu_driver:
            raise InputError("QEMU has no NPU for Arm's driver to drive")
        return (
            *("qemu-system-arm", "-M", "mps3-an547", "-nic", "none", "-kernel", IMAGE),
            *("-display", "none", "-monitor", "none", "-serial", "none"),
            *("-icount", "shift=5,sleep=off,align=off"),
            *("-semihosting-config", "enable=on,target=native"),
        )

    def services(self, pte: Pte, artifacts: Mapping[str, bytes]) -> Mapping[int, Service]:
        return {npu.JOB_TAG: npu.StandIn(pte, artifacts)}
