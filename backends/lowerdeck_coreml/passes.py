"""Finds the ops that fp16 would get wrong, and the int64 ops that int32 would."""

import math
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from lowerdeck.formats.half import fits_half
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.marks import mark
from lowerdeck.ir.nodes import arg, aten, dtype_of, is_float, is_tensor, leaves, shape_of
from lowerdeck.ir.opsets import RECURRENT
from lowerdeck.ir.program import user_inputs
from lowerdeck.ir.shapes import example_numel
from lowerdeck_coreml.limits import HALF_SMALLEST, INT32_MAX

NEEDS_FP32, NEEDS_INT64 = "coreml_needs_fp32", "coreml_needs_int64"
LAYERS = (aten.convolution.default, aten.linear.default, *RECURRENT)

_HEAVY = (*LAYERS, aten.matmul.default)
# A small change in the operand of one of these can be a large one in its result.
_ABRUPT = {
    *(aten.floor, aten.ceil, aten.round, aten.trunc, aten.frac, aten.sign, aten.threshold),
    *(aten.remainder, aten.fmod, aten.sin, aten.cos, aten.tan, aten.hardshrink),
}
# Their pieces square, sum or cancel.
_ALWAYS_FP32 = {aten.linalg_vector_norm, aten.log1p, aten.sinc, aten.var, aten.var_mean, aten.std}
# These bring a very large or very small operand back to an ordinary size.
_TAMING = {
    *(aten.softmax, aten.log_softmax, aten.div, aten.log, aten.rsqrt, aten.sigmoid, aten.tanh),
    *(aten.layer_norm, aten.group_norm, aten.sin, aten.cos),
}
# How many ops an extreme value is followed through. Without a limit it would take every residual.
_REACH = 8
# Taken as the size of an int64 input, or more if its example is: enough for any vocabulary.
_USUAL_INTEGER = 2**20


def _family(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _result_types(node: Node) -> list[torch.dtype]:
    return [v.dtype for v in leaves(node.meta.get("val")) if isinstance(v, torch.Tensor)]


def mark_fp32(editor: Editor) -> None:
    ops = [n for n in editor.graph.nodes if n.op == "call_function" and _result_types(n)]
    reach: dict[Node, int] = {}
    rounded: set[Node] = set()  # values that a layer in fp16 has already rounded
    for node in ops:
        sources = node.all_input_nodes
        if node.target in _HEAVY or rounded.intersection(sources):
            rounded.add(node)
        if node.target in _HEAVY:
            continue
        left = max((reach.get(source, 0) for source in sources), default=0)
        left = _REACH if _makes_extremes(editor, node) else left
        # A scalar is no faster in fp16, and is often a sum or a small difference.
        if left or (is_float(node) and not shape_of(node)):
            mark(node, NEEDS_FP32)
            reach[node] = left - 1 if is_float(node) and _family(node) not in _TAMING else 0
    exact: set[Node] = set()
    for node in reversed(ops):
        if node not in rounded and (_is_abrupt(node) or exact.intersection(node.users)):
            exact.add(node)
            mark(node, NEEDS_FP32)


def _makes_extremes(editor: Editor, node: Node) -> bool:
    if _family(node) in _ALWAYS_FP32:
        return True
    if node.target is aten.mul.Tensor and arg(node) is arg(node, 1):
        return any(_family(user) in (aten.mean, aten.sum) for user in node.users)
    if node.target is aten._to_copy.default and is_float(node):
        return dtype_of(arg(node)) in (torch.int32, torch.int64)
    if node.target is aten.clamp.default:
        constants = [torch.tensor(bound) for bound in node.args[1:] if bound is not None]
    elif torch.Tag.pointwise in getattr(node.target, "tags", ()):
        constants = [editor.constants[s] for s in node.all_input_nodes if s in editor.constants]
    else:
        return False
    return any(c.is_floating_point() and not fits_half(c, HALF_SMALLEST) for c in constants)


def _is_abrupt(node: Node) -> bool:
    if _family(node) in _ABRUPT or node.target is aten.div.Tensor_mode:
        return True
    decides = any(not dtype.is_floating_point for dtype in _result_types(node))
    return decides and any(map(is_float, node.all_input_nodes))


def mark_int64(editor: Editor) -> None:
    """Estimate how large each int64 value gets, and mark the ops that touch one beyond int32."""
    sizes: dict[Node, float] = {}
    examples = pytree.tree_leaves(editor.program.example_inputs or ())
    known = dict(zip(user_inputs(editor.program), examples, strict=False))
    for node in editor.graph.nodes:
        if is_tensor(node) and dtype_of(node) == torch.int64:
            if node in editor.constants:
                sizes[node] = _largest(editor.constants[node])
            elif node.op == "placeholder":
                sizes[node] = max(_largest(known.get(node)), _USUAL_INTEGER)
            else:
                sizes[node] = _estimate(node, sizes)
        touched = (sizes.get(each, 0) for each in (node, *node.all_input_nodes))
        if node.op == "call_function" and max(touched) > INT32_MAX:
            mark(node, NEEDS_INT64)


def _largest(data: Any) -> float:
    is_real = type(data) in (torch.Tensor, torch.nn.Parameter) and not data.is_meta
    return data.double().abs().max().item() if is_real and data.numel() else 0


def _estimate(node: Node, sizes: dict[Node, float]) -> float:
    family = _family(node)
    operands = [sizes[x] for x in leaves(node.args) if isinstance(x, Node) and x in sizes]
    if not operands:
        sources = [source for source in node.all_input_nodes if is_tensor(source)]
        from_flags = sources and all(dtype_of(source) == torch.bool for source in sources)
        return 1 if from_flags and family is aten._to_copy else _USUAL_INTEGER
    if family in (aten.add, aten.sub):
        return sum(operands)
    if family in (aten.mul, aten.matmul, aten.linear):
        return math.prod(operands)
    if family in (aten.sum, aten.cumsum):
        # Terms are rarely all at their largest, so this is the size of a random walk.
        return operands[0] * math.sqrt(example_numel(shape_of(arg(node))))
    if family in (aten.pow, aten.prod, aten.cumprod, aten.bitwise_left_shift, aten.__lshift__):
        return math.inf
    if family in (aten.argmax, aten.argmin):
        return _USUAL_INTEGER
    return operands[-1] if family in (aten.remainder, aten.fmod) else max(operands)
