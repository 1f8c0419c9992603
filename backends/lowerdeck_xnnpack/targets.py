"""XNNPACK's targets, and the number formats that each tries."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from lowerdeck.errors import InputError
from lowerdeck.formats.schemes import FP16, FP32, Activations, Scheme, Weights
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.marks import is_marked
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.opsets import NORMS, RECURRENT
from lowerdeck.ir.treatments import GivenWeights
from lowerdeck.passes.layout.lone_movement import lone_reshape, reshape_beside_host
from lowerdeck.rules import Op
from lowerdeck.target import Target
from lowerdeck_xnnpack import BACKEND, times
from lowerdeck_xnnpack.builder import Builder
from lowerdeck_xnnpack.passes import copy_returned_inputs, fold_input_width
from lowerdeck_xnnpack.ranges import NEEDS_FP32, mark_operands
from lowerdeck_xnnpack.rewrites import REWRITES
from lowerdeck_xnnpack.rules import RULES

INT8 = Scheme("int8", Activations(torch.int8), Weights(8, "channel"))
DYNAMIC_INT8 = Scheme("dynamic-int8", weights=Weights(8, "channel"), dynamic=True)
_BLOCK_MULTIPLE = 32
# Rounding the operand of one of these to fp16 can move its result by a whole step.
_ABRUPT = (aten.threshold.default, aten.round.default, aten.round.decimals, aten.div.Tensor_mode)
# Their fp16 kernels are far off for subnormal numbers, and for large angles.
_COARSE_IN_FP16 = {aten.log, aten.log2, aten.log10, aten.sin, aten.cos, aten.tan}


def _in_blocks(size: int) -> Scheme:
    return Scheme("8da4w", weights=Weights(4, "block", size, torch.bfloat16), dynamic=True)


@dataclass(frozen=True)
class XnnpackTarget(Target):
    name: str = "xnnpack-fp32"
    block_size: int = 32  # of the 4-bit weights in xnnpack-8da4w

    rules = RULES
    rewrites = REWRITES
    trial_run = True
    shares_processor = True

    def __post_init__(self) -> None:
        BACKEND.require_target(self.name)
        if self.block_size <= 0 or self.block_size % _BLOCK_MULTIPLE:
            raise InputError(f"block_size must be a positive multiple of {_BLOCK_MULTIPLE}")

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        return {
            "xnnpack-fp32": (FP32,),
            "xnnpack-fp16": (FP16, FP32),
            "xnnpack-int8": (INT8, FP32),
            "xnnpack-dynamic-int8": (DYNAMIC_INT8, FP32),
            "xnnpack-8da4w": (_in_blocks(self.block_size), DYNAMIC_INT8, FP32),
        }[self.name]

    @property
    def named_schemes(self) -> tuple[Scheme, ...]:
        extra = () if self.schemes[0].is_float else (DYNAMIC_INT8,)
        return tuple(dict.fromkeys((*self.schemes, *extra, FP32, FP16)))

    def schemes_for(self, node: Node) -> Sequence[Scheme]:
        if node.target in NORMS:
            # Sums of squares overflow fp16, and their epsilons vanish in it.
            return (FP32,)
        if node.target in _ABRUPT:
            return (FP32,)
        is_coarse = getattr(node.target, "overloadpacket", None) in _COARSE_IN_FP16
        if self.schemes[0].half and (is_coarse or is_marked(node, NEEDS_FP32)):
            return (FP32,)
        if node.target in RECURRENT and self.schemes[0] is INT8:
            # Rounding the state at each step adds up, so only the matrix products are int8.
            return (DYNAMIC_INT8, FP32)
        if self.schemes[0].dynamic and node.target not in (aten.linear.default, *RECURRENT):
            return (FP32,)
        return self.schemes

    def schemes_keeping(self, given: GivenWeights) -> Sequence[Scheme]:
        dynamic, block = given.dynamic or self.schemes[0].dynamic, given.block_size
        if block is None and not dynamic and self.schemes[0] is INT8 and given.bits <= 8:
            return ()
        if block is None and given.bits <= 8:
            name = DYNAMIC_INT8.name if given.bits == 8 else "8da4w"
            name = name if dynamic else f"int{given.bits}-weights"
            return Scheme(name, weights=Weights(given.bits, "channel"), dynamic=dynamic), FP32
        if block and dynamic and given.bits == 4 and not block % _BLOCK_MULTIPLE:
            return _in_blocks(block), FP32
        return (FP32,)

    def prepare(self, editor: Editor) -> None:
        mark_operands(editor)
        if self.schemes[0] is INT8:
            fold_input_width(editor)

    def optimize(self, editor: Editor) -> None:
        if self._copies_exactly:
            copy_returned_inputs(editor)

    def prepare_as_fallback(self, editor: Editor) -> None:
        """The first convolution is the other target's, so its width stays as it is."""
        mark_operands(editor)

    def builder(self) -> Builder:
        return Builder()

    def time_of(self, ops: Sequence[Op]) -> float | None:
        return times.time_of(ops)

    def time_on_host(self, node: Node) -> float | None:
        return times.time_on_host(node)

    def not_worth_delegating(self, ops: Sequence[Node]) -> str | None:
        return reshape_beside_host(ops) if self._copies_exactly else lone_reshape(ops)

    @property
    def _copies_exactly(self) -> bool:
        """Whether data that is only moved stays in fp32."""
        return not (self.schemes[0].half or self.schemes[0].activations)
