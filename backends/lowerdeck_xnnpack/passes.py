"""XNNPACK's whole-graph passes."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.errors import Refusal, require
from lowerdeck.formats import placement
from lowerdeck.forms import FORMS
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, shape_of
from lowerdeck.ir.program import results, user_inputs, user_outputs
from lowerdeck.ir.tracer import Tracer, is_constant, result_of
from lowerdeck.passes.canonical.cleanup import placing_constraints
from lowerdeck.rewrites.convolution import Conv, pad_axis

_FEW_CHANNELS = range(2, 5)
_SMALLEST_WIDTH = 32


def copy_returned_inputs(editor: Editor) -> None:
    """An output needs memory of its own. XNNPACK copies as fast as the host, which then needs no
    kernel."""
    nodes, inputs = editor.graph.nodes, user_inputs(editor.program)
    if editor.dynamic or any(map(placement.on_host, nodes)):
        return
    output, returned = editor.graph.output_node(), results(editor.graph)
    if len(user_outputs(editor.program, returned)) < len(returned):
        return
    for index, result in enumerate(returned):
        if result in inputs and _is_plain_fp32(result):
            arguments = (result, list(shape_of(result)))
            with editor.graph.inserting_before(output):
                returned[index] = editor.call(aten.reshape.default, arguments, {}, result)
    output.args = (tuple(returned),)


def _is_plain_fp32(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.dtype == torch.float32 and value.is_contiguous()


def fold_input_width(editor: Editor, pixels: int | None = None) -> None:
    """Fold neighbouring pixels of an input image into channels, for its first convolution.

    Three channels fill neither a vector unit nor a MAC array, and turning them channels-last moves
    one element at a time. With a few pixels to a position, the permute moves whole groups of them,
    and the convolution computes several output pixels at once with the very same products.
    More pixels than its stride add products with zero weights, which pays only from one to two.
    """
    tracer, rewrite = Tracer(editor, FORMS), functools.partial(_folded, pixels)
    for conv in editor.graph.find_nodes(op="call_function", target=aten.convolution.default):
        source = arg(arg(conv)) if arg(conv).target is ops.FAKE_QUANTIZE else arg(conv)
        if (
            source.op == "placeholder"
            and len(arg(conv).users) == 1
            and not any(placing_constraints(conv))
        ):
            with contextlib.suppress(Refusal):
                editor.replace(conv, tracer.expand(conv, rewrite)[0])


def _folded(pixels: int | None, x: Tensor, *options: Any) -> Tensor:
    conv = Conv(*options)
    plain = x.ndim == 4 and conv.groups == 1 and not conv.transposed and is_constant(conv.weight)
    require(plain and all(isinstance(size, int) for size in x.shape[1:]), "not a plain 2-D one")
    (batch, channels, height, width), stride = x.shape, conv.stride[1]
    require(channels in _FEW_CHANNELS and width >= _SMALLEST_WIDTH, "nothing to gain")
    (outputs, _, rows, taps), pixels = conv.weight.shape, pixels or max(stride, 2)
    shape = result_of(aten.convolution.default, x, *options).shape
    require(
        width % pixels == pixels % stride == 0 and shape[3] * stride == width, "it does not tile"
    )

    phases = pixels // stride
    columns = torch.arange(phases)[:, None] * stride + torch.arange(taps) * conv.dilation[1]
    columns -= conv.padding[1]
    first, last = int(columns.min()) // pixels, int(columns.max()) // pixels
    spread = conv.weight.new_zeros(phases, outputs, channels, rows, (last - first + 1) * pixels)
    for phase in range(phases):
        spread[phase][..., columns[phase] - first * pixels] = conv.weight
    weight = spread.unflatten(4, (-1, pixels)).permute(0, 1, 2, 5, 3, 4).flatten(2, 3).flatten(0, 1)
    bias = None if conv.bias is None else conv.bias.repeat(phases)

    x = (
        x.reshape(batch, channels, -1, pixels)
        .transpose(1, 2)
        .reshape(batch, height, width // pixels, -1)
    )
    both = min(-first, last)
    x = pad_axis(x, 2, -first - both, last - both).permute(ops.TO_CHANNELS_FIRST)
    y = torch.conv2d(
        x, weight, bias, [conv.stride[0], 1], [conv.padding[0], both], [conv.dilation[0], 1]
    )
    y = y.permute(ops.TO_CHANNELS_LAST).reshape(batch, shape[2], shape[3], outputs)
    return y.permute(ops.TO_CHANNELS_FIRST)
