"""Random convolutions and pools, where compilers meet their odd strides, paddings and sizes.

Run them with `lowerdeck suite --cases lowerdeck.suite.cases.windows:cases:FIRST,COUNT`.
"""

import functools
import math
import random
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowerdeck.suite.cases import Case
from lowerdeck.suite.cases.tools import Lambda

_BATCHES = (1, 1, 1, 2, 3)
_CHANNELS = (1, 2, 3, 4, 5, 8, 8, 12, 16, 17, 24, 40, 72)
_KERNELS = (1, 1, 2, 3, 3, 3, 4, 5, 7, 9)
_STRIDES = (1, 1, 1, 2, 2, 2, 3, 4, 5)
_DILATIONS = (1, 1, 1, 1, 2, 2, 3, 4)
_LONGEST = {1: 64, 2: 20, 3: 8}  # an axis, by how many there are
_FEWEST_RESULTS, _MOST_RESULTS = 4, 40_000


class _Draft:
    """Proposes a layer and an input for it. PyTorch says whether they fit."""

    def __init__(self, dice: random.Random) -> None:
        self.dice = dice
        self.rank = dice.choice((1, 2, 2, 2, 2, 2, 2, 3))
        self.channels = dice.choice(_CHANNELS)
        sizes = [dice.randint(1, _LONGEST[self.rank]) for _ in range(self.rank)]
        self.input = torch.randn(dice.choice(_BATCHES), self.channels, *sizes)

    def per_axis(self, choices: tuple[int, ...]) -> list[int]:
        values = self.dice.choices(choices, k=self.rank)
        return values[:1] * self.rank if self.dice.random() < 0.5 else values

    def layer(self, kind: str, **options: Any) -> nn.Module:
        return getattr(nn, f"{kind}{self.rank}d")(**options)

    def convolution_options(self) -> dict[str, Any]:
        groups, outputs = 1, self.dice.choice(_CHANNELS)
        if self.dice.random() < 0.3:
            groups, outputs = self.channels, self.channels * self.dice.choice((1, 1, 2, 3))
        elif self.dice.random() < 0.15:
            groups = math.gcd(self.channels, outputs, 4)
        return {
            "in_channels": self.channels,
            "out_channels": outputs,
            "groups": groups,
            "kernel_size": self.per_axis(_KERNELS),
            "stride": self.per_axis(_STRIDES),
            "padding": self.per_axis((0, 0, 1, 1, 2, 3, 4)),
            "dilation": self.per_axis(_DILATIONS),
            "bias": self.dice.random() < 0.8,
        }

    def convolution(self) -> nn.Module:
        return self.layer("Conv", **self.convolution_options())

    def transposed_convolution(self) -> nn.Module:
        options = self.convolution_options() | {"stride": self.per_axis((1, 2, 2, 3))}
        extra = [self.dice.randrange(stride) for stride in options["stride"]]
        return self.layer("ConvTranspose", output_padding=extra, **options)

    def pool_options(self) -> dict[str, Any]:
        kernel = self.per_axis(_KERNELS)
        return {
            "kernel_size": kernel,
            "stride": self.per_axis(_STRIDES),
            "padding": [self.dice.randint(0, size // 2) for size in kernel],
            "ceil_mode": self.dice.random() < 0.25,
        }

    def max_pool(self) -> nn.Module:
        return self.layer("MaxPool", dilation=self.per_axis((1, 1, 1, 2)), **self.pool_options())

    def average_pool(self) -> nn.Module:
        counted = self.dice.random() < 0.6
        return self.layer("AvgPool", count_include_pad=counted, **self.pool_options())

    def adaptive_pool(self) -> nn.Module:
        kind = self.dice.choice(("AdaptiveAvgPool", "AdaptiveMaxPool"))
        return self.layer(kind, output_size=self.per_axis((1, 1, 2, 3, 4)))

    def reduction(self) -> nn.Module:
        reduce = self.dice.choice((torch.amax, torch.amin, torch.mean, torch.sum))
        dims = self.dice.sample(range(self.input.ndim), self.dice.randint(1, 2))
        keepdim = self.dice.random() < 0.5
        return Lambda(functools.partial(reduce, dim=dims, keepdim=keepdim))

    def before(self) -> nn.Module:
        """Compilers fold a crop or a padding into the window that reads it."""
        sign = self.dice.choice((-1, 1))
        amounts = [sign * amount for amount in self.dice.choices((0, 1, 2), k=2 * self.rank)]
        step = Lambda(functools.partial(F.pad, pad=amounts))
        return step if self.dice.random() < 0.25 else nn.Identity()

    def model(self) -> nn.Module:
        layers = [self.convolution] * 6 + [self.max_pool, self.average_pool] * 2
        layers += [self.transposed_convolution, self.adaptive_pool, self.reduction]
        after = self.dice.choice((nn.Identity, nn.Identity, nn.ReLU, nn.Hardswish))
        return nn.Sequential(self.before(), self.dice.choice(layers)(), after())


def random_window(seed: int) -> tuple[nn.Module, tuple[Tensor, ...]]:
    dice = random.Random(seed)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        while True:
            draft = _Draft(dice)
            model = draft.model().eval()
            try:
                result = model(draft.input)
            except (RuntimeError, IndexError):
                continue
            # A result that hardly varies would hide a window in the wrong place.
            varies = result.isfinite().all() and len(result.unique()) >= _FEWEST_RESULTS
            if varies and result.numel() <= _MOST_RESULTS:
                return model, (draft.input,)


def cases(first: int, count: int) -> Iterator[Case]:
    for seed in range(first, first + count):
        yield Case(f"fuzz/window/{seed}", functools.partial(random_window, seed))
