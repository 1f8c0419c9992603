"""The host runner: ExecuTorch's C++ runtime, linked from the executorch wheel."""

from lowerdeck.registry import RunnerEntry, debian_program
from lowerdeck_runners.cmake import CMAKE, MAKE

RUNNER = RunnerEntry(
    "host",
    "lowerdeck_runners.host.build:HostRunner",
    [
        CMAKE,
        MAKE,
        debian_program("c++", "g++"),
    ],
)
