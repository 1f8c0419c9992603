"""The Core ML backend: Apple's CPU, GPU and Neural Engine."""

from typing import TYPE_CHECKING

from lowerdeck.registry import Backend, python_package

if TYPE_CHECKING:
    from lowerdeck.partitioner import Partitioner
    from lowerdeck_coreml.targets import CoreMLTarget

__all__ = ["BACKEND", "CoreMLTarget", "Partitioner"]

DELEGATE_ID = "CoreMLBackend"

BACKEND = Backend(
    name="coreml",
    targets={
        "coreml-fp32": "Apple CPU and GPU, fp32",
        "coreml-fp16": "Apple CPU, GPU and Neural Engine, fp16 behind fp32 inputs and outputs",
        "coreml-int8": "Like coreml-fp16 with int8 weights, and optionally int8 activations",
    },
    target_class="lowerdeck_coreml.targets:CoreMLTarget",
    requirements=[python_package("coremltools", "coreml")],
    loaders={DELEGATE_ID: "lowerdeck_coreml.executor:load"},
    host_libraries={DELEGATE_ID: "lowerdeck_coreml.runner.host:HOST_LIBRARY"},
    blob_readers={DELEGATE_ID: "lowerdeck_coreml.executor:ops_in"},
    flows="lowerdeck_coreml.flows",
)
__getattr__ = BACKEND.exported
