"""OpenVINO's flows in the conformance suite. None has an expected failure."""

import pkgutil
from typing import Any

from lowerdeck.suite.flows import (
    MARGIN_DB,
    QUANTIZED_DB,
    OwnPartitionerFlow,
    PartitionerFlow,
    TargetFlow,
)
from lowerdeck_openvino import BACKEND_ID, compiler, runtime

FLOWS = [
    TargetFlow(name="openvino-fp32"),
    TargetFlow(
        name="openvino-int8", quantized=True, tolerance_db=QUANTIZED_DB, margin_db=MARGIN_DB
    ),
    OwnPartitionerFlow(name="openvino-partitioner", target="openvino-fp32"),
]


def stock_partitioner() -> Any:
    compiler.without_telemetry()
    runtime.find_library()
    spec = pkgutil.resolve_name("executorch.exir.backend.backend_details:CompileSpec")
    theirs = pkgutil.resolve_name("executorch.backends.openvino.partitioner:OpenvinoPartitioner")
    return theirs([spec("device", b"CPU")])


STOCK_FLOW = PartitionerFlow(
    name="stock-openvino", partitioner=stock_partitioner, delegate=BACKEND_ID
)
