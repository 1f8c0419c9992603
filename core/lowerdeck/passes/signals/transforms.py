"""Keeps a Fourier transform's signal and waves as precise as its format, on a quantized target."""

import functools
from typing import Any

from torch import Tensor
from torch.fx import Node

from lowerdeck.forms import FORMS
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg
from lowerdeck.ir.opsets import HEAVY, LAYERS
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.tracer import Tracer, emit
from lowerdeck.ir.treatments import suggest_precision, treatment_of


def keep_transforms_precise(editor: Editor, precision: str) -> None:
    """`precision` is the format that the transforms have been given."""
    tracer, computed = Tracer(editor, FORMS), set[Node]()
    transforms = [node for node in editor.graph.nodes if _is_transform(editor, node, precision)]
    for node in editor.graph.nodes:
        if node.target in HEAVY or not computed.isdisjoint(node.all_input_nodes):
            computed.add(node)
    # Padding, framing or windowing raw sound in 8 bits would lose all that is quiet.
    raw = {arg(node) for node in transforms} - computed
    for node in reversed(editor.graph.nodes):
        if node in raw and node.op == "call_function":
            suggest_precision(node, precision)
            raw.update(node.all_input_nodes)
    for node in transforms if precision != "float" else ():
        halves = functools.partial(_with_finer_weights, node.target)
        editor.replace(node, tracer.expand(node, halves)[0])


def _is_transform(editor: Editor, node: Node, precision: str) -> bool:
    if node.target not in LAYERS or arg(node, 1) not in editor.constants:
        return False
    op = origin_of(node).op
    return ("stft" in op or "fft" in op) and treatment_of(node).precision == precision


def _with_finer_weights(op: Any, x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
    """Waves of 8 bits spill a loud tone into every bin, so a second layer has what they lack."""
    step = weight.abs().amax(list(range(1, weight.ndim)), keepdim=True) / 127
    coarse = (weight / step).nan_to_num().round() * step
    return emit(op, x, coarse, bias, *options) + emit(op, x, weight - coarse, None, *options)
