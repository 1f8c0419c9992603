"""The MPS2 runner: firmware for a Cortex-M0+, M4, M7 or M33."""

from lowerdeck.registry import RunnerEntry
from lowerdeck_runners.arm_tools import REQUIREMENTS

RUNNER = RunnerEntry("mps2", "lowerdeck_cortex_m.runner.mps2:Mps2Runner", REQUIREMENTS)
