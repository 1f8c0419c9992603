"""Which layers have weights to quantize, and how their scales are laid out."""

import torch
from torch.fx import Node

from lowerdeck.errors import require
from lowerdeck.formats.schemes import Weights
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, dtype_of, shape_of
from lowerdeck.ir.opsets import LAYERS

WEIGHT, BIAS = 1, 2  # their positions among a layer's arguments


def has_weights(editor: Editor, node: Node) -> bool:
    is_layer = ops.plain_op(node.target) in LAYERS
    return is_layer and arg(node, WEIGHT) in editor.constants and dtype_of(node) == torch.float32


def has_table(editor: Editor, node: Node) -> bool:
    is_lookup = node.target is aten.embedding.default and arg(node) in editor.constants
    return is_lookup and dtype_of(node) == torch.float32


def weight_position(layer: Node) -> int:
    """A table counts as a linear layer's weight, with a row for each output channel."""
    return 0 if layer.target is aten.embedding.default else WEIGHT


def packed_nibbles(data: torch.Tensor) -> torch.Tensor:
    """Rows of 4-bit integers as bytes: each plus 8, with the first of a pair in the low half."""
    nibbles = (data + 8).to(torch.uint8)
    return nibbles[:, ::2] | (nibbles[:, 1::2] << 4)


def scale_shape(layer: Node, weights: Weights) -> list[int]:
    """How many scales the layer's weight has along each of its axes."""
    shape = shape_of(arg(layer, weight_position(layer)))
    counts = [1] * len(shape)
    transposed = ops.plain_op(layer.target) is aten.convolution.default and arg(layer, 6)
    if weights.granularity == "block":
        require(not transposed, "a transposed convolution cannot have block weights")
        require(
            shape[1] % weights.block_size == 0,
            f"{shape[1]} input channels do not divide into blocks of {weights.block_size}",
        )
        counts[:2] = shape[0], shape[1] // weights.block_size
    elif weights.granularity == "channel":
        counts[:2] = (arg(layer, 8), shape[1]) if transposed else (shape[0], 1)
    return counts
