"""The Corstone-300 runner: Cortex-M55 firmware, with an Ethos-U55 beside it."""

import shutil
import subprocess

from lowerdeck.registry import Requirement, RunnerEntry, debian_program
from lowerdeck_runners.cmake import CMAKE, MAKE

_COMPILER = "arm-none-eabi-gcc"


def _has_newlib() -> bool:
    """GCC answers with a whole path only for a file that it finds."""
    if not shutil.which(_COMPILER):
        return False
    asked = subprocess.run(
        [_COMPILER, "-print-file-name=nano.specs"], capture_output=True, text=True, check=False
    )
    return asked.stdout.strip() != "nano.specs"


RUNNER = RunnerEntry(
    "corstone-300",
    "lowerdeck_arm.runner.corstone:CorstoneRunner",
    [
        CMAKE,
        MAKE,
        debian_program(_COMPILER, "gcc-arm-none-eabi"),
        Requirement("newlib", "apt-get install libnewlib-arm-none-eabi", _has_newlib),
        debian_program("qemu-system-arm", "qemu-system-arm"),
    ],
)
