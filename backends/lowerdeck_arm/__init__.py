"""The Arm backend: TOSA graphs, and the Ethos-U command streams and VGF files made of them."""

from typing import TYPE_CHECKING

from lowerdeck.registry import Backend, python_package
from lowerdeck_arm import vgf
from lowerdeck_arm.vgf import tools

if TYPE_CHECKING:
    from lowerdeck.partitioner import Partitioner
    from lowerdeck_arm.targets import ArmTarget

__all__ = ["BACKEND", "ArmTarget", "Partitioner"]

BACKEND = Backend(
    name="arm",
    targets={
        "tosa-fp32": "TOSA 1.0, floating-point profile",
        "tosa-int8": "TOSA 1.0, integer profile, with calibrated int8 activations and weights",
        "ethos-u55": "Arm Ethos-U55 NPU, int8, compiled by Vela",
        "ethos-u65": "Arm Ethos-U65 NPU, int8, compiled by Vela",
        "ethos-u85": "Arm Ethos-U85 NPU, int8, compiled by Vela",
        "vgf-fp32": "Arm GPUs' neural accelerators through Vulkan, float",
        "vgf-int8": "Arm GPUs' neural accelerators through Vulkan, int8",
    },
    target_class="lowerdeck_arm.targets:ArmTarget",
    requirements=[
        python_package(module, "arm")
        for module in ("tosa_serializer", "tosa_reference_model", "ethosu")
    ],
    loaders=dict.fromkeys(
        ("EthosUBackend", "TOSABackend", vgf.BACKEND_ID), "lowerdeck_arm.executor:load"
    ),
    blob_readers={
        "EthosUBackend": "lowerdeck_arm.contents:npu_operations",
        "TOSABackend": "lowerdeck_arm.contents:tosa_ops",
    },
    flows="lowerdeck_arm.flows",
    target_requirements=dict.fromkeys(vgf.TARGETS, tools.PACKAGES),
    executor_requirements=dict.fromkeys(vgf.TARGETS, (tools.DRIVER,)),
)
__getattr__ = BACKEND.exported
