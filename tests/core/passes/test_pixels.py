"""A camera's uint8 frame enters a quantized partition as it is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerdeck.ir.nodes import aten
from lowerdeck.suite.cases.tools import Lambda
from toolkit import assert_matches, final_graph, lowered_and_verified, target_or_skip

MEAN, SPREAD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
FRAME = torch.arange(16 * 20 * 3).mul(97).remainder(256).to(torch.uint8).reshape(1, 16, 20, 3)
ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def normalized(frame):
    return (frame.permute(0, 3, 1, 2).float() / 255 - MEAN) / SPREAD


def lowered_with(prepare, layer, target="xnnpack-int8", **options):
    torch.manual_seed(0)
    model = Lambda(lambda frame, layer: layer(prepare(frame)), layer=layer())
    lowered = lowered_and_verified(model, FRAME, target=target_or_skip(target), **options)
    assert_matches(lowered.run(FRAME), model(FRAME), db=36)
    return lowered


def steps_left(lowered):
    return sum(node.target in ARITHMETIC for node in final_graph(lowered).graph.nodes)


@pytest.mark.parametrize("target", ["xnnpack-int8", "ethos-u55", "qnn-8a8w"])
def test_frame_needs_no_kernel_and_no_arithmetic(target):
    lowered = lowered_with(normalized, lambda: nn.Conv2d(3, 8, 3, 2), target)
    assert not lowered.report.fallbacks and not steps_left(lowered)
    assert set(lowered.report.kernels) <= {"quantized_decomposed::dequantize_per_tensor.out"}


@pytest.mark.parametrize(
    ("prepare", "layer", "steps"),
    [
        (normalized, lambda: nn.Conv2d(3, 6, 3, padding=1, groups=3), 1),
        (lambda x: x.permute(0, 3, 1, 2) / 255, lambda: nn.Conv2d(3, 4, 3, padding=1), 0),
        (lambda x: (1 - x[0] / 127.5).permute(2, 0, 1)[None], lambda: nn.Conv2d(3, 4, 1), 0),
        (lambda x: (x.float() - 100).flatten(1), lambda: nn.Linear(960, 32, bias=False), 0),
        (lambda x: normalized(x) * torch.linspace(1, 2, 20), lambda: nn.Conv2d(3, 4, 1), 4),
        (
            lambda x: F.interpolate(x.permute(0, 3, 1, 2).float(), (8, 10), mode="bilinear"),
            lambda: nn.Conv2d(3, 4, 1),
            0,
        ),
    ],
)
def test_what_does_not_fold_stays_in_the_partition(prepare, layer, steps):
    lowered = lowered_with(prepare, layer)
    assert not lowered.report.kernels and steps_left(lowered) == steps


def test_float_layer_still_gets_floats():
    lowered_with(normalized, lambda: nn.Conv2d(3, 8, 3), precision={"layer": "float"})
