"""The host runner: ExecuTorch's C++ runtime, linked from the executorch wheel."""

import shutil

from lowerdeck.registry import Requirement, RunnerEntry
from lowerdeck_runners.cmake import CMAKE

RUNNER = RunnerEntry(
    "host",
    "lowerdeck_runners.host.build:HostRunner",
    [
        CMAKE,
        Requirement("a C++ compiler", "apt-get install g++", lambda: shutil.which("c++")),
        Requirement("make", "apt-get install make", lambda: shutil.which("make")),
    ],
)
