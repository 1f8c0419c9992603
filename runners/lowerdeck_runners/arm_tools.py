"""What has to be installed to build Cortex-M firmware and to run it."""

import shutil
import subprocess

from lowerdeck.registry import Requirement, debian_program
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


REQUIREMENTS = [
    CMAKE,
    MAKE,
    debian_program(_COMPILER, "gcc-arm-none-eabi"),
    Requirement("newlib", "apt-get install libnewlib-arm-none-eabi", _has_newlib),
    debian_program("qemu-system-arm", "qemu-system-arm"),
]
