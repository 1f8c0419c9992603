"""Quantizes the weights and biases of convolutions and linear layers, and embedding tables."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.formats.encodings import Encoding
from lowerdeck.formats.schemes import Weights
from lowerdeck.formats.weights import BIAS, WEIGHT, scale_shape, weight_position
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg
from lowerdeck.ir.shapes import TensorType
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.quantize.tuning import Tuning
from lowerdeck.util import pieces

# Marks a layer that came quantized, in a way that its scheme cannot hold.
ROUNDED_AGAIN = "rounded_again"
# On a quantized weight: the `Weights` that it is in.
WEIGHT_FORMAT = "weight_format"
# Half of int32 is left for the sum of products.
_LARGEST_BIAS = 2**30
# Integer kernels cannot multiply by less. So small a weight adds nothing to the output anyway.
_SMALLEST_RESCALE = 2.0**-28


@dataclass
class WeightStore:
    """The weights of one graph that are quantized so far, so that shared ones stay shared."""

    tuning: Tuning
    done: dict[tuple[Node, Weights], tuple[Tensor, Node]] = field(default_factory=dict)


def quantize_layer(
    editor: Editor,
    layer: Node,
    weights: Weights,
    edges: tuple[Encoding, Encoding] | None,
    store: WeightStore,
) -> None:
    """`edges` are the input's and the output's encodings, for a layer that computes in integers."""
    position, counts, done = weight_position(layer), scale_shape(layer, weights), store.done
    source = arg(layer, position)
    data = editor.constants[source]
    bias = editor.constants.get(arg(layer, BIAS)) if position == WEIGHT else None
    given = _given_scale(layer, data, counts, weights)
    tuned, shift = store.tuning.for_layer(layer, data, weights)
    scale = (
        tuned.scale if tuned else fitted_scale(data, counts, weights) if given is None else given
    )
    layer.meta[ROUNDED_AGAIN] = given is None and treatment_of(layer).given_weights is not None
    integer_bias = edges is not None and weights.granularity != "block"
    if edges is not None and integer_bias:
        floor = torch.full(counts, _SMALLEST_RESCALE * edges[1].scale / edges[0].scale)
        if bias is not None:
            needed = bias.abs().reshape(floor.numel(), -1).amax(1) / (
                edges[0].scale * _LARGEST_BIAS
            )
            floor = floor.maximum(needed.reshape(counts))
        scale = scale.maximum(floor)
    scale = storable(scale, weights)
    key = (source, weights)
    if key not in done or not torch.equal(done[key][0], scale):
        if tuned and torch.equal(tuned.scale, scale):
            integers = tuned.integers
        else:
            aim = ops.DEQUANTIZE_CONSTANT(tuned.integers, tuned.scale, 0, 0) if tuned else data
            least, most = integer_range(weights)
            least = -most - 1 if given is not None and edges is None else least
            blocks, per_block = ops.in_blocks(aim, counts)
            integers = _rounded(blocks, scale.reshape(per_block), least, most).reshape(data.shape)
        node = quantized_constant(editor, layer, data, integers, scale, 0, weights.bits)
        node.meta[WEIGHT_FORMAT], done[key] = weights, (scale, node)
    if done[key][1] > layer:
        layer.prepend(done[key][1])  # A table comes before the output layer that it is tied to.
    layer.update_arg(position, done[key][1])
    if edges is not None and integer_bias and bias is not None:
        bias_scale = scale.reshape(-1) * edges[0].scale
        aim = bias.double() if shift is None else bias.double() + shift
        integers = (aim / bias_scale).round().to(torch.int32)
        layer.update_arg(BIAS, quantized_constant(editor, layer, bias, integers, bias_scale, 0, 32))


def _rounded(data: Tensor, scale: Tensor, least: int, most: int) -> Tensor:
    return pieces.elementwise(
        lambda part, step: (part / step).round_().clamp_(least, most), torch.int8, data, scale
    )


def integer_range(weights: Weights) -> tuple[int, int]:
    """Some kernels that compute wholly in int8 cannot take -128."""
    limit = 2 ** (weights.bits - 1)
    return -min(limit, 127), limit - 1


def storable(scale: Tensor, weights: Weights) -> Tensor:
    """The nearest scales that the format can hold."""
    scale = scale.clamp(min=torch.finfo(weights.scale_dtype).tiny).to(weights.scale_dtype).float()
    if not weights.scale_steps:
        return scale
    unit = scale.amax(1, keepdim=True) / weights.scale_steps
    unit = unit.clamp(min=torch.finfo(torch.float32).tiny)
    return (scale / unit).round().clamp(1, weights.scale_steps) * unit


def quantized_constant(
    editor: Editor,
    user: Node,
    exact: Tensor,
    integers: Tensor,
    scale: Tensor,
    zero_point: int,
    bits: int,
) -> Node:
    with editor.graph.inserting_before(user):
        result = TensorType(tuple(exact.shape), torch.float32)
        node = editor.call(
            ops.DEQUANTIZE_CONSTANT, (integers, scale, zero_point, bits), {}, user, result
        )
    node.meta["exact"] = exact
    return node


def fitted_scale(data: Tensor, counts: list[int], weights: Weights) -> Tensor:
    blocks, _ = ops.in_blocks(data, counts)
    within = list(range(1, blocks.ndim, 2))
    low, high = blocks.amin(within), blocks.amax(within)
    if weights.bits == 8:
        return torch.maximum(-low, high) / 127
    # Clipping by half a step costs no more than rounding does, and makes every step finer.
    limit = 2 ** (weights.bits - 1)
    return torch.maximum(-low / (limit + 0.5), high / (limit - 0.5))


def _given_scale(layer: Node, data: Tensor, counts: list[int], weights: Weights) -> Tensor | None:
    """The scale that the user's quantizer chose, if this layer's weights can keep it."""
    given = treatment_of(layer).weight_scale
    wanted = torch.Size(counts).numel()
    if given is None or wanted % given.numel():
        return None
    blocks, per_block = ops.in_blocks(data, counts)
    times, limit = wanted // given.numel(), 2 ** (weights.bits - 1)
    for scale in (given.repeat_interleave(times), given.reshape(-1).repeat(times)):
        steps = blocks / scale.reshape(per_block)
        whole = steps.round()
        if (steps - whole).abs().max() < 0.01 and -limit <= whole.min() and whole.max() < limit:
            return scale.reshape(counts)
    return None
