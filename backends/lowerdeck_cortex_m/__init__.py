"""The Cortex-M backend: int8 `cortex_m::` kernel calls, for processors with no NPU."""

from typing import TYPE_CHECKING, Any, Literal

from lowerdeck.registry import Backend, debian_program

if TYPE_CHECKING:
    from lowerdeck_cortex_m.targets import CortexMTarget

__all__ = ["BACKEND", "CortexMTarget"]

NAMESPACE = "cortex_m"
Cpu = Literal["cortex-m0plus", "cortex-m4", "cortex-m7", "cortex-m33", "cortex-m55"]
BACKEND = Backend(
    name=NAMESPACE,
    targets={"cortex-m-int8": "Arm Cortex-M without an NPU, int8 activations and weights"},
    target_class="lowerdeck_cortex_m.targets:CortexMTarget",
    requirements=[debian_program("cc", "gcc")],
    loaders={NAMESPACE: "lowerdeck_cortex_m.executor:load"},
    flows="lowerdeck_cortex_m.flows",
)


def __getattr__(name: str) -> Any:
    if name == "Partitioner":
        raise AttributeError("Cortex-M has no delegate, and so no partitioner: use lowerdeck.lower")
    return BACKEND.exported(name)
