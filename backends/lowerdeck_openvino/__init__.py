"""The OpenVINO backend: inference on x86 processors, in float and int8."""

from typing import TYPE_CHECKING

from lowerdeck.registry import Backend, python_package

if TYPE_CHECKING:
    from lowerdeck.partitioner import Partitioner
    from lowerdeck_openvino.targets import OpenvinoTarget

__all__ = ["BACKEND", "OpenvinoTarget", "Partitioner"]

BACKEND_ID = "OpenvinoBackend"
BACKEND = Backend(
    name="openvino",
    targets={
        "openvino-fp32": "x86 CPU through OpenVINO, fp32",
        "openvino-int8": "x86 CPU through OpenVINO, calibrated 8-bit activations, 7-bit weights",
    },
    target_class="lowerdeck_openvino.targets:OpenvinoTarget",
    requirements=[python_package("openvino", "openvino")],
    loaders={BACKEND_ID: "lowerdeck_openvino.runtime:load"},
    host_libraries={BACKEND_ID: "lowerdeck_openvino.runtime:HOST_LIBRARY"},
    blob_readers={BACKEND_ID: "lowerdeck_openvino.compiler:ops_in"},
    flows="lowerdeck_openvino.flows",
)
__getattr__ = BACKEND.exported
