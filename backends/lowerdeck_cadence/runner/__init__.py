"""The Xtensa runner: firmware for a generic Xtensa core, with no HiFi instructions."""

from pathlib import Path

from lowerdeck.registry import Requirement, RunnerEntry, debian_program
from lowerdeck_runners.cmake import CMAKE, MAKE

_SPECS = Path("/usr/lib/xtensa-lx106-elf/picolibc.specs")

RUNNER = RunnerEntry(
    "xtensa",
    "lowerdeck_cadence.runner.xtensa:XtensaRunner",
    [
        CMAKE,
        MAKE,
        debian_program("xtensa-lx106-elf-gcc", "gcc-xtensa-lx106"),
        Requirement("picolibc", "apt-get install picolibc-xtensa-lx106-elf", _SPECS.exists),
        debian_program("qemu-system-xtensa", "qemu-system-misc"),
    ],
)
