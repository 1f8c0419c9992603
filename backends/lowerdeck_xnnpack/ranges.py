"""Finds which ops may get extreme operands, and so need a guard around XNNPACK's kernels."""

from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.marks import mark
from lowerdeck.ir.nodes import aten, tensor_inputs
from lowerdeck.ir.non_finite import has_epsilon, reached_by_non_finite
from lowerdeck.ir.opsets import (
    ADAPTIVE_AVERAGES,
    AVERAGE_POOLS,
    HEAVY,
    MAX_POOLS,
    MOVEMENT,
    NORMS,
    RECURRENT,
    REDUCTIONS,
)

NOT_HUGE, NOT_ZERO = "xnnpack_not_huge", "xnnpack_not_zero"
# The operands may not be finite: in fp32 the op gets a guard, and in fp16 it cannot have one.
GUARDED, NEEDS_FP32 = "xnnpack_guarded", "xnnpack_needs_fp32"
# A constant beyond this is a mask.
_HUGE = 1e9
_NORMS = (*NORMS, aten.batch_norm.default)
# A layer's result is taken to be of an ordinary size.
_TAMING = {*HEAVY, *_NORMS, *RECURRENT, aten.sigmoid.default, aten.tanh.default}
_KEEPING_SIZE = {
    *(*MOVEMENT, *REDUCTIONS, aten.cat.default, aten.clamp.default, aten.neg.default),
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.silu.default),
}
# On x86-64, the kernels of these or of their pieces lose a NaN or an infinity.
_NEED_GUARDS = {
    *(aten.maximum, aten.minimum, aten.amax, aten.amin, aten.max, aten.min, aten.aminmax),
    *(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d, aten.exp, aten.sqrt, aten.pow),
    *(aten.log, aten.log2, aten.log10, aten.log1p),
    *(
        op.overloadpacket
        for ops in (MAX_POOLS, AVERAGE_POOLS, ADAPTIVE_AVERAGES)
        for op in ops.values()
    ),
}
_SOUND_ONLY_IN_FP32 = {aten.clamp, aten.hardsigmoid, aten.gelu, aten.softplus, aten.log_sigmoid}


def mark_operands(editor: Editor) -> None:
    _mark_ordinary(editor)
    for node in reached_by_non_finite(editor):
        family = getattr(node.target, "overloadpacket", None)
        if family in _NEED_GUARDS or node.target is aten.clamp.Tensor:
            mark(node, GUARDED)
        if family in _NEED_GUARDS or family in _SOUND_ONLY_IN_FP32:
            mark(node, NEEDS_FP32)


def _mark_ordinary(editor: Editor) -> None:
    moderate: set[Node] = set()

    def is_moderate(node: Node) -> bool:
        data = editor.constants.get(node)
        return node in moderate if data is None else bool((data.float().abs() < _HUGE).all())

    for node in editor.graph.nodes:
        if node.target in _KEEPING_SIZE and all(map(is_moderate, tensor_inputs(node))):
            moderate.add(node)
        if node.target in _TAMING:
            moderate.add(node)
        if node.target in RECURRENT or moderate.issuperset(node.all_input_nodes):
            mark(node, NOT_HUGE)
        if node.target in _NORMS or any(has_epsilon(editor, x) for x in node.all_input_nodes[:1]):
            mark(node, NOT_ZERO)
