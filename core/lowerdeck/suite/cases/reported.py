"""Shapes of models that have broken other lowering tools, from their public bug reports."""

import torch
import torch.nn.functional as F
from torch import nn

from lowerdeck.suite.cases.tools import Group, Lambda, booleans, integers

CASES = Group("reported")
module, function = CASES.module, CASES.function


def _conv_into_rank_5(x: torch.Tensor, conv: nn.Module) -> torch.Tensor:
    return F.relu(conv(x)).movedim(1, -1).reshape(1, 1, 4, 4, 6).transpose(2, 3)


def _residual_after_permute(x: torch.Tensor, conv: nn.Module, mix: nn.Module) -> torch.Tensor:
    tokens = F.relu(conv(x)).mT
    return mix(tokens) + tokens


def _beside_a_fill(x: torch.Tensor, conv: nn.Module) -> torch.Tensor:
    return torch.cat([conv(x), torch.full((1, 3, 4, 6), 0.75)], dim=1)


module(
    "one_channel_channels_last",
    lambda: nn.Conv2d(1, 4, 1),
    lambda: torch.randn(1, 1, 5, 8).contiguous(memory_format=torch.channels_last),
)
function("add_with_alpha", lambda a, b: torch.add(a, b, alpha=-1.75), (4, 6), (4, 6))
module(
    "weight_norm_conv",
    lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 8, 3, groups=2)),
    (1, 4, 17),
)
module("even_kernel_same_padding", lambda: nn.Conv1d(2, 4, 4, padding="same"), (1, 2, 15))
function("pool_without_stride", lambda x: F.max_pool2d(x, kernel_size=[3]), (1, 2, 9, 6))
module(
    "conv_into_rank_5",
    lambda: Lambda(_conv_into_rank_5, conv=nn.Conv2d(3, 6, 3, 2, 1)),
    (1, 3, 8, 8),
)
module(
    "residual_after_permute",
    lambda: Lambda(_residual_after_permute, conv=nn.Conv1d(2, 8, 3), mix=nn.Linear(8, 8)),
    (1, 2, 12),
)
module(
    "transposed_conv_batch_norm",
    lambda: nn.Sequential(nn.ConvTranspose2d(3, 5, 2, 2), nn.BatchNorm2d(5)),
    (1, 3, 4, 6),
)
function("power_of_zero", lambda x: x**0, (2, 7))
module("layer_norm_without_weights", lambda: nn.LayerNorm(10, elementwise_affine=False), (3, 4, 10))
function("inverted_mask", lambda x, mask: torch.where(~mask, x * 2, x), (3, 8), booleans(3, 8))
module("fill_beside_conv", lambda: Lambda(_beside_a_fill, conv=nn.Conv2d(2, 5, 1)), (1, 2, 4, 6))
module("overlapping_unfold", lambda: nn.Unfold(3, padding=1), (1, 3, 4, 5))
module("average_with_divisor", lambda: nn.AvgPool2d(2, divisor_override=5), (1, 3, 4, 6))
function("rank_6", lambda x: 3 * x.view(2, 3, 2, 2, 2, 2), (6, 4, 4))
module("dynamic_batch", lambda: nn.Linear(8, 5), (6, 8), dynamic={0: 16})
function("pad_int8", lambda x: F.pad(x, (1, 3)), integers(-100, 100, 3, 2, 4, dtype=torch.int8))
module("one_input_channel", lambda: nn.Conv1d(1, 5, 3), (1, 1, 14))
function("permute_meets_squeeze", lambda x, y: (x.t() + y.view(6, 2)).t(), (2, 6), (6, 2, 1))
module(
    "name_starts_with_digit",
    lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)),
    (1, 3, 7, 5),
)
module(
    "vector_between_permutes",
    lambda: Lambda(
        lambda x, gain: (x.permute(0, 2, 3, 1) * gain).permute(0, 3, 1, 2), gain=torch.randn(256)
    ),
    (1, 256, 1, 1),
)
