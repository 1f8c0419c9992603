"""The Cortex-M flows in the conformance suite: here, and as firmware on an M4."""

import functools

from lowerdeck import registry
from lowerdeck.suite.flows import MARGIN_DB, QUANTIZED_DB, TargetFlow
from lowerdeck_runners.baremetal.flow import BEYOND_THE_FIRMWARE, FirmwareFlow

FLOWS = [
    TargetFlow(
        name="cortex-m-int8",
        quantized=True,
        tolerance_db=QUANTIZED_DB,
        margin_db=MARGIN_DB,
        expected_failures=BEYOND_THE_FIRMWARE,
    ),
    FirmwareFlow(
        name="mps2",
        target=functools.partial(registry.make_target, "cortex-m-int8", cpu="cortex-m4"),
        quantized=True,
        tolerance_db=QUANTIZED_DB,
        margin_db=MARGIN_DB,
    ),
]
