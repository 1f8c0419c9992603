"""What it takes to build the host runner for 64-bit Arm Linux, and to run that under QEMU."""

import sys
from pathlib import Path

from lowerdeck.errors import InputError
from lowerdeck.registry import Requirement, debian_program

# Where scripts/install-toolchains unpacks the aarch64 wheel of executorch.
PACKAGE = Path(sys.prefix, "aarch64", "executorch")
FOR_BUILDING = (
    debian_program("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu"),
    Requirement("ExecuTorch's aarch64 wheel", "scripts/install-toolchains aarch64", PACKAGE.is_dir),
)
FOR_RUNNING = (debian_program("qemu-aarch64", "qemu-user"),)


def require(requirements: tuple[Requirement, ...]) -> None:
    for each in requirements:
        if not each.is_present():
            raise InputError(f"the host runner for aarch64 needs {each.name}: {each.install}")


def emulator(cpu: str) -> list[str]:
    require(FOR_RUNNING)
    return ["qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu"]
