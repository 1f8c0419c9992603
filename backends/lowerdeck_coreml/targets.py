"""Core ML's targets, and the number formats that each tries."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, get_args

import torch
from torch.fx import Node

from lowerdeck.errors import InputError, require
from lowerdeck.formats.schemes import FP16, FP32, Activations, Scheme, Weights
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.marks import is_marked
from lowerdeck.ir.nodes import aten, is_float
from lowerdeck.ir.opsets import AVERAGE_POOLS, MAX_POOLS, MOVEMENT
from lowerdeck.passes.layout.lone_movement import reshape_beside_host
from lowerdeck.passes.layout.ranks import lower_ranks
from lowerdeck.rules import Op
from lowerdeck.target import Delegate, Target
from lowerdeck_coreml import BACKEND, linking, passes, state
from lowerdeck_coreml.builder import Builder
from lowerdeck_coreml.executor import executor_name
from lowerdeck_coreml.limits import Settings
from lowerdeck_coreml.rewrites import REWRITES
from lowerdeck_coreml.rules import RULES

DeploymentTarget = Literal["iOS15", "iOS16", "iOS17", "iOS18", "iOS26"]
ComputeUnits = Literal["all", "cpu_only", "cpu_and_gpu", "cpu_and_ne"]

_STATE_AND_SHARING = 18  # the first iOS with state, and with several functions in a model
INT8_WEIGHTS = Scheme("int8-weights", weights=Weights(8, "channel"), half=True)
# Unsigned, because the runtime passes no int8 tensor from one partition to the next.
INT8 = Scheme("int8", Activations(torch.uint8), Weights(8, "channel"), half=True)
# Between quantized layers these stay on the integer grid. Any other op is computed in fp16.
_QUANTIZABLE = {
    *(aten.convolution.default, aten.linear.default, aten.add.Tensor, aten.clamp.default),
    *(aten.mean.dim, aten.cat.default, *MAX_POOLS.values(), *AVERAGE_POOLS.values(), *MOVEMENT),
}


@dataclass(frozen=True)
class CoreMLTarget(Target):
    name: str = "coreml-fp16"
    minimum_deployment_target: DeploymentTarget | None = field(
        default=None,
        metadata={"help": "the oldest OS that must load it: iOS17, or iOS18 to share weights"},
    )
    compute_units: ComputeUnits = field(
        default="all", metadata={"help": "the processors that Core ML may choose from"}
    )
    int8_activations: bool = field(
        default=False, metadata={"help": "in coreml-int8, also quantize activations"}
    )
    mlpackages: bool = field(
        default=False, metadata={"help": "also save each partition as an .mlpackage, for Xcode"}
    )
    share_weights: bool | None = field(
        default=None, metadata={"help": "compile methods together, to store their weights once"}
    )

    rules = RULES
    rewrites = REWRITES
    executor = executor_name()
    enumerates_sizes = True
    options_to_share_weights: ClassVar = {
        "minimum_deployment_target": "iOS18",
        "share_weights": True,
    }

    def __post_init__(self) -> None:
        BACKEND.require_target(self.name)
        for option, choices in (
            ("minimum_deployment_target", get_args(DeploymentTarget)),
            ("compute_units", get_args(ComputeUnits)),
        ):
            if (given := getattr(self, option)) not in (*choices, None):
                raise InputError(f"{option} must be one of {', '.join(choices)}, not {given!r}")
        if self.int8_activations and self.name != "coreml-int8":
            raise InputError(f"int8_activations is an option of coreml-int8, not of {self.name}")
        needed = 17 if self.int8_activations else 16 if self.name == "coreml-int8" else 15
        if self._ios < needed:
            what = "activations" if self.int8_activations else "weights"
            raise InputError(
                f"int8 {what} need a minimum_deployment_target of iOS{needed} or later"
            )
        if self.share_weights and self._ios < _STATE_AND_SHARING:
            raise InputError(
                "share_weights needs a minimum_deployment_target of iOS18 or later: "
                "raise that, or turn it off"
            )

    @property
    def _ios(self) -> int:
        return int((self.minimum_deployment_target or "iOS17").removeprefix("iOS"))

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        return {
            "coreml-fp32": (FP32,),
            "coreml-fp16": (FP16, FP32),
            "coreml-int8": (*[INT8] * self.int8_activations, INT8_WEIGHTS, FP16, FP32),
        }[self.name]

    @property
    def named_schemes(self) -> tuple[Scheme, ...]:
        return tuple(dict.fromkeys((*self.schemes, FP32, FP16)))

    def schemes_for(self, node: Node) -> Sequence[Scheme]:
        if is_marked(node, passes.NEEDS_FP32):
            return (FP32,)
        takes = {
            INT8: node.target in _QUANTIZABLE and is_float(node),
            INT8_WEIGHTS: node.target in (*passes.LAYERS, aten.embedding.default),
        }
        return [scheme for scheme in self.schemes if takes.get(scheme, True)]

    @property
    def _settings(self) -> Settings:
        return Settings(self._ios, self.compute_units, self.mlpackages)

    def builder(self) -> Builder:
        return Builder(self._settings)

    def link(self, methods: Sequence[Sequence[Delegate]]) -> None:
        linking.link(methods, self._settings, bool(self.share_weights))

    def check(self, op: Op) -> None:
        wide = is_marked(op.node, passes.NEEDS_INT64)
        require(not wide, "Core ML has no int64, and its values may not fit int32")
        super().check(op)

    def prepare(self, editor: Editor) -> None:
        lower_ranks(editor)
        passes.mark_int64(editor)
        if self.schemes[0].half:
            passes.mark_fp32(editor)
        if self._ios >= _STATE_AND_SHARING:
            state.mark_private_buffers(editor)

    def not_worth_delegating(self, ops: Sequence[Node]) -> str | None:
        return reshape_beside_host(ops)
