"""OpenVINO's targets, and the number formats that each tries."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from lowerdeck.formats.schemes import FP32, Activations, Scheme, Weights
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.marks import mark
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.non_finite import reached_by_non_finite
from lowerdeck.ir.opsets import HEAVY, MAX_POOLS, MOVEMENT
from lowerdeck.passes.layout.lone_movement import lone_reshape
from lowerdeck.target import Target
from lowerdeck_openvino import BACKEND, runtime
from lowerdeck_openvino.builder import GUARDED, Builder
from lowerdeck_openvino.passes import keep_wide_integers_on_host
from lowerdeck_openvino.rewrites import REWRITES
from lowerdeck_openvino.rules import RULES

# The processor multiplies unsigned bytes by signed ones. Without VNNI it adds each pair of products
# in 16 bits, which saturate unless the weights keep to 7.
INT8 = Scheme("int8", Activations(torch.uint8), Weights(7, "channel"))
# OpenVINO computes any other op in float, so rounding its operands would gain nothing.
_IN_INT8 = (
    *HEAVY,
    *MOVEMENT,
    *MAX_POOLS.values(),
    aten.add.Tensor,
    aten.cat.default,
    aten.clamp.default,
)


@dataclass(frozen=True)
class OpenvinoTarget(Target):
    name: str = "openvino-fp32"

    rules = RULES
    rewrites = REWRITES
    dynamic_shapes = False
    trial_run = True

    def __post_init__(self) -> None:
        BACKEND.require_target(self.name)
        runtime.find_library()  # A program from our partitioner is loaded by the user's own code.

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        return (INT8, FP32) if self.name == "openvino-int8" else (FP32,)

    def schemes_for(self, node: Node) -> Sequence[Scheme]:
        return self.schemes if node.target in _IN_INT8 else (FP32,)

    def builder(self) -> Builder:
        return Builder()

    def prepare(self, editor: Editor) -> None:
        for node in reached_by_non_finite(editor):
            mark(node, GUARDED)

    def optimize(self, editor: Editor) -> None:
        keep_wide_integers_on_host(editor)

    def not_worth_delegating(self, ops: Sequence[Node]) -> str | None:
        return lone_reshape(ops)
