"""Small models, in which ops have to work together."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowerdeck.suite.cases.tools import Group, Lambda, integers

CASES = Group("model")


def _unit(
    inputs: int, outputs: int, kernel: int, activation: type = nn.ReLU, **options: int
) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)  # type: ignore[arg-type]
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def _classifier() -> nn.Module:
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    return nn.Sequential(_unit(3, 8, 3), nn.MaxPool2d(2), _unit(8, 16, 3, stride=2), *head)


def _inverted_residual() -> nn.Module:
    def forward(x: Tensor, grow: nn.Module, gate: nn.Module, shrink: nn.Module) -> Tensor:
        wide = grow(x)
        return x + shrink(wide * gate(wide.mean((2, 3), keepdim=True)))

    return Lambda(
        forward,
        grow=nn.Sequential(
            _unit(8, 24, 1, nn.Hardswish), _unit(24, 24, 3, nn.Hardswish, groups=24)
        ),
        gate=nn.Sequential(nn.Conv2d(24, 6, 1), nn.ReLU(), nn.Conv2d(6, 24, 1), nn.Hardsigmoid()),
        shrink=_unit(24, 8, 1, nn.Identity),
    )


def _u_net() -> nn.Module:
    def forward(x: Tensor, down: nn.Module, middle: nn.Module, up: nn.Module) -> Tensor:
        skip = down(x)
        return up(
            torch.cat([F.interpolate(middle(F.max_pool2d(skip, 2)), scale_factor=2), skip], 1)
        )

    return Lambda(forward, down=_unit(2, 6, 3), middle=_unit(6, 6, 3), up=nn.Conv2d(12, 2, 1))


def _channels_last_norm() -> nn.Module:
    def forward(x: Tensor, spatial: nn.Module, mix: nn.Module) -> Tensor:
        return x + mix(spatial(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    mix = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
    return Lambda(forward, spatial=nn.Conv2d(8, 8, 5, padding=2, groups=8), mix=mix)


def _sensor() -> nn.Module:
    first, second = nn.Conv1d(3, 8, 5, padding=2), nn.Conv1d(8, 8, 3, dilation=2)
    return nn.Sequential(
        first, nn.BatchNorm1d(8), nn.ReLU(), second, nn.Tanh(), nn.Flatten(), nn.Linear(160, 6)
    )


def _encoder() -> nn.Module:
    return nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)


class _RunningSum(nn.Module):
    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(6, 6)
        self.register_buffer("total", torch.randn(2, 6))

    def forward(self, x: Tensor) -> Tensor:
        self.total.mul_(0.5).add_(self.project(x))
        return self.total + x


def _branches() -> nn.Module:
    def forward(x: Tensor, flag: Tensor, before: nn.Module, inside: nn.Module) -> Tensor:
        return torch.cond(
            flag.sum() > 0, lambda y: inside(y) + 1, lambda y: y * 2, (before(x),)
        ).relu()

    return Lambda(forward, before=nn.Linear(6, 6), inside=nn.Linear(6, 6))


def _host_op_between() -> nn.Module:
    return Lambda(
        lambda x, y, a, b: (b(a(x).cumsum(1)) + y, a(y)), a=nn.Linear(8, 8), b=nn.Linear(8, 8)
    )


CASES.module("classifier", _classifier, (2, 3, 16, 16))
CASES.module("classifier_dynamic_batch", _classifier, (4, 3, 16, 16), dynamic={0: 8})
CASES.module(
    "classifier_channels_last",
    _classifier,
    lambda: torch.randn(2, 3, 16, 16).to(memory_format=torch.channels_last),
)
CASES.module("inverted_residual", _inverted_residual, (1, 8, 10, 10))
CASES.module("u_net", _u_net, (1, 2, 12, 12))
CASES.module("channels_last_norm", _channels_last_norm, (1, 8, 6, 6))
CASES.module("sensor", _sensor, (2, 3, 24))
CASES.module("encoder", _encoder, (1, 10, 32))
CASES.module("encoder_dynamic_length", _encoder, (1, 10, 32), dynamic={1: 24})
CASES.module(
    "text",
    lambda: nn.Sequential(nn.Embedding(30, 32), _encoder(), nn.Linear(32, 5)),
    integers(0, 30, 2, 7),
)
CASES.module("mutable_buffer", _RunningSum, (2, 6))
CASES.module("cond", _branches, (3, 6), integers(1, 3, 1))
CASES.module("host_op_between", _host_op_between, (3, 8), (3, 8))
