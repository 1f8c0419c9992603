"""The QNN backend: context binaries for Qualcomm's Hexagon tensor processor (HTP)."""

from typing import TYPE_CHECKING

from lowerdeck.registry import Backend
from lowerdeck_qnn.sdk import BACKEND_ID, LIBRARIES

if TYPE_CHECKING:
    from lowerdeck.partitioner import Partitioner
    from lowerdeck_qnn.targets import QnnTarget

__all__ = ["BACKEND", "Partitioner", "QnnTarget"]

BACKEND = Backend(
    name="qnn",
    targets={
        "qnn-fp16": "Qualcomm HTP, fp16 behind fp32 inputs and outputs",
        "qnn-8a8w": "Qualcomm HTP, 8-bit activations and per-channel 8-bit weights",
        "qnn-16a8w": "Qualcomm HTP, 16-bit activations and per-channel 8-bit weights",
        "qnn-16a4w": "Qualcomm HTP, 16-bit activations and per-channel 4-bit weights",
        "qnn-16a4w-block": "Qualcomm HTP, 16-bit activations and 4-bit block weights",
    },
    target_class="lowerdeck_qnn.targets:QnnTarget",
    requirements=[LIBRARIES],
    loaders={BACKEND_ID: "lowerdeck_qnn.executor:Emulator"},
    host_libraries={BACKEND_ID: "lowerdeck_qnn.runner.host:HOST_LIBRARY"},
    flows="lowerdeck_qnn.flows",
)
__getattr__ = BACKEND.exported
