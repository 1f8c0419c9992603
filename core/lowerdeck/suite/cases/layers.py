"""Convolutions, linear layers, pooling, resizing, norms, attention and recurrent layers."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lowerdeck.suite.cases.tools import Group, Input, Lambda, booleans

_INPUTS = {1: (2, 4, 13), 2: (2, 4, 9, 8), 3: (1, 4, 6, 7, 8)}
_CONVOLUTIONS: dict[str, dict[str, Any]] = {
    "plain": {},
    "stride": {"stride": 2},
    "dilation": {"dilation": 2},
    "groups": {"groups": 2},
    "depthwise": {"groups": 4, "out_channels": 4},
    "zero_padding": {"padding": 1},
    "reflect_padding": {"padding": 1, "padding_mode": "reflect"},
    "replicate_padding": {"padding": 1, "padding_mode": "replicate"},
    "circular_padding": {"padding": 1, "padding_mode": "circular"},
}
_TRANSPOSED: dict[str, dict[str, Any]] = {
    **{name: _CONVOLUTIONS[name] for name in ("plain", "stride", "groups", "depthwise")},
    "padding": {"padding": 1},
    "output_padding": {"stride": 2, "output_padding": 1},
}
_SIZES = {"in_channels": 4, "out_channels": 6, "kernel_size": 3}

_convolutions = {rank: Group(f"conv{rank}d") for rank in _INPUTS}
for rank, group in _convolutions.items():
    for kind, prefix, variants in (
        ("Conv", "", _CONVOLUTIONS),
        ("ConvTranspose", "transposed_", _TRANSPOSED),
    ):
        for name, options in variants.items():
            group.module(
                prefix + name,
                partial(getattr(nn, f"{kind}{rank}d"), **_SIZES | options),
                _INPUTS[rank],
            )


def _with_one_large_weight(layer: Any) -> nn.Module:
    """The weight reads a dead input, so all it does is coarsen the scale that it is part of."""
    weights = layer.weight.detach().view(-1)
    weights[0] = 32 * weights.max()
    return layer


def _first_channel_dead(*shape: int) -> Input:
    return lambda: torch.randn(shape).index_fill(1, torch.tensor(0), 0)


_layers = Group("layer")
layer, IMAGE, VOLUME, TOKENS = _layers.module, _INPUTS[2], _INPUTS[3], (2, 6, 32)
layer("conv_channel_multiplier", lambda: nn.Conv2d(4, 8, 3, groups=4, bias=False), IMAGE)
layer("conv_uneven", lambda: nn.Conv2d(4, 5, (2, 4), (3, 1), (0, 2)), IMAGE)
layer("conv_unbatched", lambda: nn.Conv2d(4, 5, 3), IMAGE[1:])
layer("conv_transposed_dilated", lambda: nn.ConvTranspose2d(4, 3, 3, 2, 1, dilation=2), IMAGE)
layer(
    "conv_batch_norm_relu",
    lambda: nn.Sequential(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.ReLU6()),
    IMAGE,
)
layer("linear", lambda: nn.Linear(32, 10), (3, 32))
layer("linear_rank_3", lambda: nn.Linear(32, 7, bias=False), TOKENS)
layer("linear_vector", lambda: nn.Linear(9, 5), (9,))
for name, make, shape in (
    ("linear", partial(nn.Linear, 64, 64), (4, 64)),
    ("conv", partial(nn.Conv2d, 8, 48, 3), (1, 8, 6, 6)),
    ("depthwise", partial(nn.Conv2d, 8, 8, 3, groups=8), (1, 8, 9, 8)),
):
    layer(
        f"{name}_uneven_weights",
        lambda make=make: _with_one_large_weight(make()),  # type: ignore[misc]
        _first_channel_dead(*shape),
    )
layer("max_pool1d", lambda: nn.MaxPool1d(3, 2, 1), _INPUTS[1])
layer("max_pool2d", lambda: nn.MaxPool2d(3, 2, 1), IMAGE)
layer("max_pool2d_ceil", lambda: nn.MaxPool2d(2, ceil_mode=True), IMAGE)
layer("max_pool2d_dilated", lambda: nn.MaxPool2d(3, 1, 1, dilation=2), IMAGE)
layer("max_pool3d", lambda: nn.MaxPool3d(3, 2, 1), VOLUME)
layer("avg_pool1d", lambda: nn.AvgPool1d(3), _INPUTS[1])
layer("avg_pool2d", lambda: nn.AvgPool2d(2), IMAGE)
layer("avg_pool2d_padded", lambda: nn.AvgPool2d(3, 2, 1), IMAGE)
layer("avg_pool2d_uncounted_padding", lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), IMAGE)
layer("avg_pool2d_ceil", lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True), IMAGE)
layer("avg_pool3d", lambda: nn.AvgPool3d(2), VOLUME)
layer("adaptive_avg_pool_global", lambda: nn.AdaptiveAvgPool2d(1), IMAGE)
layer("adaptive_avg_pool_uneven", lambda: nn.AdaptiveAvgPool2d((4, 3)), IMAGE)
layer("adaptive_max_pool_uneven", lambda: nn.AdaptiveMaxPool2d((4, 3)), IMAGE)
layer("resize_nearest", lambda: nn.Upsample(scale_factor=2), IMAGE)
layer("resize_nearest_uneven", lambda: nn.Upsample((13, 5)), IMAGE)
layer("resize_bilinear", lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGE)
layer(
    "resize_bilinear_corners",
    lambda: nn.Upsample((12, 11), mode="bilinear", align_corners=True),
    IMAGE,
)
layer("resize_bicubic", lambda: nn.Upsample(scale_factor=1.5, mode="bicubic"), IMAGE)
layer("batch_norm", lambda: nn.BatchNorm2d(4), IMAGE)
layer("layer_norm", lambda: nn.LayerNorm(32), TOKENS)
layer("layer_norm_two_dims", lambda: nn.LayerNorm([9, 8]), IMAGE)
layer("group_norm", lambda: nn.GroupNorm(2, 4), IMAGE)
layer("instance_norm", lambda: nn.InstanceNorm2d(4, affine=True), IMAGE)
layer("rms_norm", lambda: nn.RMSNorm(32), TOKENS)
layer("lstm", lambda: nn.LSTM(32, 8, batch_first=True), TOKENS)
layer("lstm_bidirectional", lambda: nn.LSTM(32, 8, 2, bidirectional=True), (3, 2, 32))
layer("gru", lambda: nn.GRU(32, 8, batch_first=True), TOKENS)
layer(
    "multi_head_attention",
    lambda: Lambda(
        lambda x, attend: attend(x, x, x)[0], attend=nn.MultiheadAttention(32, 4, batch_first=True)
    ),
    TOKENS,
)
_HEADS = [(2, 3, 6, 8)] * 3
_layers.function("attention", F.scaled_dot_product_attention, *_HEADS)
_layers.function(
    "attention_causal", partial(F.scaled_dot_product_attention, is_causal=True), *_HEADS
)
_layers.function("attention_masked", F.scaled_dot_product_attention, *_HEADS, booleans(2, 1, 6, 6))
_layers.function(
    "attention_additive_mask",
    lambda q, k, v, mask: (q @ k.transpose(-1, -2) / 3 + mask).softmax(-1) @ v,
    *_HEADS,
    lambda: torch.full((6, 6), -1e9).triu(1),
)

CASES = [*_layers, *(case for group in _convolutions.values() for case in group)]
