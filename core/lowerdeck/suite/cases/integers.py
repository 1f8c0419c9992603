"""A random run of integer ops for the fuzzer, on values at the ends of their type's range."""

import random
from typing import Any

import torch
from torch import Tensor

_TYPES = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int32, torch.int64, torch.int64)
# Each takes the values so far, and a small number other than 0 and -1.
_STEPS = (
    *(torch.add, torch.sub, torch.mul, torch.remainder, torch.fmod, torch.floor_divide),
    *(torch.bitwise_and, torch.bitwise_xor, torch.clamp_min, torch.clamp_max),
    lambda x, n: x.div(n, rounding_mode="trunc"),
    lambda x, n: torch.where(x > n, x, x.flip(0)),
    lambda x, n: torch.maximum(x, x.flip(1)),
    lambda x, n: x.sum(1, keepdim=True),
    lambda x, n: x.cumsum(1),
    lambda x, n: x.amax(0, keepdim=True),
    lambda x, n: x.abs(),
    lambda x, n: -x,
    lambda x, n: x.long(),
)


class IntegerChain:
    def __init__(self, dice: random.Random) -> None:
        dtype = dice.choice(_TYPES)
        info = torch.iinfo(dtype)
        # Past 2**24 and 2**53, a kernel that computes in float is found out.
        edges = (info.min, info.min + 1, info.max - 1, info.max, 2**24 + 1, 2**53 + 1, -8, -1, 0, 6)
        usable = [value for value in edges if info.min <= value <= info.max]
        self.example = torch.tensor([dice.choices(usable, k=4) for _ in range(3)], dtype=dtype)
        numbers = (2, 3, 7, 100, *(-2, -7) * bool(info.min))
        self._steps: list[tuple[Any, int]] = [
            (dice.choice(_STEPS), dice.choice(numbers)) for _ in range(dice.randint(1, 3))
        ]

    def __call__(self, x: Tensor) -> Tensor:
        for step, number in self._steps:
            x = step(x, number)
        return x
