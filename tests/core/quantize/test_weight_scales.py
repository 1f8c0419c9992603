"""Weight scales against torchao's, on weights so uneven that one scale cannot stand for another.

The quantized reference has the program's own scales, so `verify` cannot see a poor choice of them.
"""

import pytest
import torch
from torch import nn
from torchao.quantization import quant_primitives as torchao

from lowerdeck.formats.schemes import Weights
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg
from lowerdeck.ir.opsets import LAYERS
from lowerdeck.passes import canonicalize
from lowerdeck.quantize.tuning import Tuning
from lowerdeck.quantize.weights import WeightStore, quantize_layer
from lowerdeck.util.compare import snr_db
from toolkit import export, final_graph, lowered_and_verified, needs_target

BLOCK = 32
# Each layer, its input, and the weights that one output channel has.
KINDS = {
    "linear": (lambda: nn.Linear(96, 6), (4, 96), (1, 96)),
    "conv": (lambda: nn.Conv2d(64, 6, (2, 3)), (1, 64, 4, 4), (1, 64, 2, 3)),
    "grouped": (lambda: nn.Conv1d(128, 6, 3, groups=2), (1, 128, 4), (1, 64, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(8, 6, 3), (1, 8, 2, 2), (8, 1, 3, 3)),
    "transposed_grouped": (lambda: nn.ConvTranspose1d(8, 6, 5, groups=2), (1, 8, 2), (4, 1, 5)),
}


def uneven(kind):
    """Sizes differ by up to 30 times along the first axis, and by up to 8 along the second."""
    make, shape, _ = KINDS[kind]
    layer = make()
    rows, columns, *kernel = layer.weight.shape
    by_row = torch.logspace(0, -1.5, rows)[torch.randperm(rows)]
    gains = torch.outer(by_row, torch.logspace(0, -0.9, columns))
    layer.weight.data.normal_().mul_(gains.reshape(rows, columns, *[1] * len(kernel)))
    return layer, torch.randn(shape)


def block_of(kind, weight, granularity):
    channel = KINDS[kind][2]
    blocks = {"tensor": weight.shape, "channel": channel, "block": (1, BLOCK, *channel[2:])}
    return tuple(blocks[granularity])


def assert_like_torchao(found, weight, bits, block, scale_tolerance=1e-6):
    integers, scale = found
    limits = (-127, 127) if bits == 8 else (-8, 7)
    theirs, zero = torchao.choose_qparams_affine(
        weight, torchao.MappingType.SYMMETRIC, block, torch.int8, *limits
    )
    assert scale.numel() == theirs.numel()
    ratios = scale.flatten() / theirs.flatten()
    # In 4 bits ours may be finer, since the negative side has one step more.
    finest = 1 if bits == 8 else 7.5 / 8.5
    assert finest - scale_tolerance <= ratios.min() and ratios.max() <= 1 + scale_tolerance

    def restored(scale):
        steps = torchao.quantize_affine(weight, block, scale, zero, torch.int8, *limits)
        return steps, torchao.dequantize_affine(steps, block, scale, zero, torch.int8, *limits)

    steps, values = restored(scale.reshape(theirs.shape))
    # A value on the border between two steps may go either way.
    assert (steps.int() - integers).abs().max() <= 1 and (steps != integers).float().mean() < 0.01
    assert snr_db(values, weight) > snr_db(restored(theirs)[1], weight) - 0.5


def quantized_weight(editor):
    (layer,) = (node for node in editor.graph.nodes if ops.plain_op(node.target) in LAYERS)
    return [editor.constants[source] for source in arg(layer, 1).args[:2]]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("kind", "granularity"),
    [
        *((kind, granularity) for kind in KINDS for granularity in ("tensor", "channel")),
        *((kind, "block") for kind in ("linear", "conv", "grouped")),
    ],
)
def test_each_layout_of_scales(kind, granularity, bits):
    layer, x = uneven(kind)
    editor = Editor(canonicalize(export(layer, x)))
    (node,) = (node for node in editor.graph.nodes if node.target in LAYERS)
    quantize_layer(editor, node, Weights(bits, granularity, BLOCK), None, WeightStore(Tuning()))
    weight = layer.weight.detach()
    assert_like_torchao(quantized_weight(editor), weight, bits, block_of(kind, weight, granularity))


@pytest.mark.parametrize(
    ("target", "bits", "granularity", "scale_tolerance"),
    [
        pytest.param(target, *rest, marks=needs_target(target))
        for target, *rest in [
            ("xnnpack-int8", 8, "channel", 1e-6),
            ("xnnpack-dynamic-int8", 8, "channel", 1e-6),
            ("xnnpack-8da4w", 4, "block", 2**-8),  # Its scales are bfloat16.
            ("ethos-u55", 8, "channel", 1e-6),
            ("coreml-int8", 8, "channel", 1e-6),
            ("cadence-int8", 8, "tensor", 1e-6),
            ("qnn-8a8w", 8, "channel", 1e-6),
            ("qnn-16a8w", 8, "channel", 1e-6),
            ("qnn-16a4w", 4, "channel", 1e-6),
            ("qnn-16a4w-block", 4, "block", 0.2),  # Each is some 16ths of its channel's largest.
        ]
    ],
)
def test_each_target_has_the_scales_that_it_promises(target, bits, granularity, scale_tolerance):
    layer, x = uneven("linear")
    found = quantized_weight(final_graph(lowered_and_verified(layer, x, target=target)))
    weight = layer.weight.detach()
    block = block_of("linear", weight, granularity)
    assert_like_torchao(found, weight, bits, block, scale_tolerance)
