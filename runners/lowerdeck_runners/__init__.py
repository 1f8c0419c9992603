"""Runners: executables that run a .pte with no Python."""

from lowerdeck.util.moved import keep_old_names

keep_old_names(
    __name__,
    {
        "corstone": "lowerdeck_arm.runner",
        "corstone.runner": "lowerdeck_arm.runner.corstone",
        "xtensa": "lowerdeck_cadence.runner",
        "xtensa.runner": "lowerdeck_cadence.runner.xtensa",
    },
)
