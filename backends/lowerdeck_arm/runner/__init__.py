"""The Corstone-300 runner: Cortex-M55 firmware, with an Ethos-U55 beside it."""

from lowerdeck.registry import RunnerEntry
from lowerdeck_runners.arm_tools import REQUIREMENTS

RUNNER = RunnerEntry("corstone-300", "lowerdeck_arm.runner.corstone:CorstoneRunner", REQUIREMENTS)
