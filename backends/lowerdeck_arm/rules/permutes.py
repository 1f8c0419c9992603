"""The rule for permutes, which the U85 may do far sooner as a convolution."""

import functools
import math

import torch

from lowerdeck.ir.axes import joined_for_permute
from lowerdeck.ir.nodes import aten
from lowerdeck.rules import Op, Rules
from lowerdeck_arm.builder import MAX_AXIS, Builder, Form
from lowerdeck_arm.rules.windows import Axis, Kernel, convolve
from lowerdeck_arm.tosa import Tensor

PERMUTE_RULES = rules = Rules()
# The U85 reads a pixel's channels in bricks of this many, and its transposes do not fill them.
_BRICK = 16


@rules.add(aten.permute.default)
def permute(op: Op, out: Builder) -> None:
    x, dims = out.read(op.input), op.dims
    forms: list[Form] = [lambda out, x: out.transpose(x, dims)]
    sizes, order = joined_for_permute(x.shape, dims)
    is_on_u85 = out.profile.npu and not out.profile.u55 and x.encoding and x.data is None
    if is_on_u85 and order in ([1, 0], [0, 2, 1]):
        *batch, planes, pixels = sizes
        # Around a padded batch, Vela also splits up other transposes.
        if planes < _BRICK <= pixels <= _BRICK * MAX_AXIS and not (batch and pixels % _BRICK):
            forms.append(functools.partial(_planes_to_pixels, planes, pixels))
    out.write(op, out.cheapest(x, forms))


def _planes_to_pixels(planes: int, pixels: int, out: Builder, x: Tensor) -> Tensor:
    """A window takes a brick of pixels from each plane, and weights of one put them in order."""
    bricks = math.ceil(pixels / _BRICK)
    rows = out.window(out.reshape(x, (1, 1, -1, pixels)), 3, 0, bricks * _BRICK)
    image = out.reshape(rows, (-1, planes, bricks, _BRICK))
    ones = torch.eye(planes * _BRICK, dtype=torch.int8).reshape(-1, _BRICK, 1, planes)
    kernel = Kernel(ones.transpose(1, 3), None, 1.0, depthwise=False)
    y = convolve(out, image, kernel, [Axis(1, planes), Axis(bricks)], x.encoding)
    return out.slice(out.reshape(y, (1, 1, y.shape[0], -1)), 3, 0, pixels * planes)
