"""The XNNPACK backend: CPU inference in float, int8 and 4-bit weights."""

from typing import TYPE_CHECKING

from lowerdeck.registry import Backend

if TYPE_CHECKING:
    from lowerdeck.partitioner import Partitioner
    from lowerdeck_xnnpack.targets import XnnpackTarget

__all__ = ["BACKEND", "Partitioner", "XnnpackTarget"]

BACKEND = Backend(
    name="xnnpack",
    targets={
        "xnnpack-fp32": "CPU, fp32",
        "xnnpack-fp16": "CPU, fp16 arithmetic and weights behind fp32 inputs and outputs",
        "xnnpack-int8": "CPU, calibrated int8 activations and per-channel int8 weights",
        "xnnpack-dynamic-int8": "CPU, int8 linear layers with ranges found at run time",
        "xnnpack-8da4w": "CPU, dynamic int8 activations and 4-bit block weights in linear layers",
    },
    target_class="lowerdeck_xnnpack.targets:XnnpackTarget",
    host_libraries={"XnnpackBackend": "lowerdeck_xnnpack.runner.host:HOST_LIBRARY"},
    blob_readers={"XnnpackBackend": "lowerdeck_xnnpack.serialize:ops_in"},
    flows="lowerdeck_xnnpack.flows",
)
__getattr__ = BACKEND.exported
