"""The Cadence backend: int8 `cadence::` kernel calls for Xtensa DSPs, with no delegate."""

import importlib
from typing import TYPE_CHECKING, Any

from lowerdeck.registry import Backend, debian_program, python_package

if TYPE_CHECKING:
    from lowerdeck_cadence.partitioner import TransformPass
    from lowerdeck_cadence.targets import CadenceTarget

__all__ = ["BACKEND", "CadenceTarget", "TransformPass"]

NAMESPACE = "cadence"
BACKEND = Backend(
    name="cadence",
    targets={"cadence-int8": "Cadence Xtensa DSPs, int8 activations and per-tensor int8 weights"},
    target_class="lowerdeck_cadence.targets:CadenceTarget",
    requirements=[python_package("yaml", "cadence"), debian_program("cc", "gcc")],
    loaders={NAMESPACE: "lowerdeck_cadence.executor:load"},
    flows="lowerdeck_cadence.flows",
)


def __getattr__(name: str) -> Any:
    if name in ("TransformPass", "Partitioner"):
        return getattr(importlib.import_module(f"{__name__}.partitioner"), name)
    return BACKEND.exported(name)
