"""Seeded random programs that mix layouts, broadcasts, aliases, shared constants and odd sizes.

Some also keep state, repeat an example tensor, compute on extreme integers, have several conditions
and loops, have a dynamic size, or go through a .pt2 file.
"""

import functools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim

from lowerdeck.suite.cases import Case, Sample, SavedSample
from lowerdeck.suite.cases.control_flow import draw_control_flow
from lowerdeck.suite.cases.integers import IntegerChain
from lowerdeck.suite.cases.tools import trained
from lowerdeck.util.compare import snr_db

# A step computes a new value from the program, which holds its weights, and the values so far.
Step = Callable[["Program", list[Tensor]], Tensor]
_SIZES = (1, 1, 2, 3, 3, 4, 5, 6, 7, 8)
_MOST_ELEMENTS = 4000
# A step is dropped if it is ill-conditioned, since then even PyTorch's answer is not a reference.
_NUDGE, _STABLE_DB = 1e-2, 22.0


class Program(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        self.steps: list[Step] = []
        self.returned: list[int] = []
        self.integers: IntegerChain | None = None  # it takes the last input

    def values(self, *inputs: Tensor) -> list[Tensor]:
        values = list(inputs)
        for step in self.steps:
            values.append(step(self, values))
        return values

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        values = self.values(*inputs[: -1 if self.integers else None])
        integers = [self.integers(inputs[-1])] if self.integers else []
        return (*(values[index] for index in self.returned), *integers)

    def fresh_values(self, inputs: list[Tensor]) -> list[Tensor]:
        """Those of a first call, which leaves no state behind."""
        state = [(data, data.clone()) for name, data in self.named_buffers() if "state" in name]
        try:
            return self.values(*inputs)
        finally:
            for data, first in state:
                data.copy_(first)


class _Draft:
    """Each `make_*` method proposes a step on value `i`. PyTorch says whether it is valid."""

    def __init__(self, seed: int) -> None:
        self.random, self.program = random.Random(seed), Program()
        shape = [
            self.random.choice(_SIZES) for _ in range(self.random.choice((1, 2, 3, 3, 4, 4, 4, 5)))
        ]
        self.inputs = [
            self._input(shape if n == 0 else self._broadcastable(shape))
            for n in range(self.random.randint(1, 3))
        ]
        if self.random.random() < 0.15:
            self.inputs.append(self.inputs[0])
        self.keeps_state = self.random.random() < 0.25
        self.nudged = [x + _NUDGE * torch.randn_like(x) for x in self.inputs]
        self.values = list(self.inputs)

    def _input(self, shape: list[int]) -> Tensor:
        turned = len(shape) == 4 and self.random.random() < 0.2
        return torch.randn(shape).to(
            memory_format=torch.channels_last if turned else torch.contiguous_format
        )

    def _broadcastable(self, shape: Any) -> list[int]:
        kept = list(shape)[self.random.choice((0, 0, self.random.randint(0, len(shape)))) :]
        return [size if self.random.random() < 0.7 else 1 for size in kept]

    def _dim(self, i: int) -> int:
        return self.random.randrange(-self.values[i].ndim, self.values[i].ndim)

    def _layer(self, i: int, module: nn.Module) -> Step:
        layers = self.program.layers
        reused = [n for n, old in enumerate(layers) if type(old) is type(module)]
        if reused and self.random.random() < 0.3:
            index = self.random.choice(reused)
        else:
            index = len(layers.append(trained(module))) - 1
        return lambda program, v: program.layers[index](v[i])

    def make_unary(self, i: int) -> Step:
        function: Any = self.random.choice(
            (F.relu, F.relu6, torch.tanh, torch.sigmoid, torch.abs, torch.neg, F.gelu, F.silu,
             F.hardswish, F.leaky_relu, F.elu, torch.erf, torch.clone,
             lambda x: x.clamp(-0.5, 0.7), lambda x: 1 - x / 2)
        )  # fmt: skip
        return lambda _, v: function(v[i])

    def make_binary(self, i: int) -> Step:
        function: Any = self.random.choice((torch.add, torch.sub, torch.mul, torch.maximum))
        first, second = self.random.sample([i, self.random.randrange(len(self.values))], 2)
        return lambda _, v: function(v[first], v[second])

    def make_constant(self, i: int) -> Step:
        names = [
            name for name, _ in self.program.named_buffers(recurse=False) if "state" not in name
        ]
        name = self.random.choice([*names, f"constant{len(names)}", f"constant{len(names)}"])
        if name not in names:
            self.program.register_buffer(
                name, torch.randn(self._broadcastable(self.values[i].shape))
            )
        function: Any = self.random.choice((torch.add, torch.mul, torch.minimum))
        return lambda program, v: function(v[i], getattr(program, name))

    def make_in_place(self, i: int) -> Step:
        function: Any = self.random.choice(
            (Tensor.relu_, lambda x: x.mul_(1.5), lambda x: x.add_(0.25))
        )
        return lambda _, v: function(v[i])

    def make_state(self, i: int) -> Step:
        if not self.keeps_state:
            return self.make_unary(i)
        name = f"state{len(self.program.steps)}"
        self.program.register_buffer(name, torch.randn(self.values[i].shape))
        write: Any = self.random.choice(
            (
                Tensor.copy_,
                lambda s, x: s.mul_(0.5).add_(x),
                lambda s, x: s[..., :1].copy_(x[..., -1:]),
            )
        )

        def step(program: Program, v: list[Tensor]) -> Tensor:
            result = v[i] - getattr(program, name)
            write(getattr(program, name), v[i])
            return result

        return step

    def make_permute(self, i: int) -> Step:
        order = self.random.sample(range(self.values[i].ndim), self.values[i].ndim)
        return lambda _, v: v[i].permute(order)

    def make_reshape(self, i: int) -> Step:
        left, shape = self.values[i].numel(), []
        for _ in range(self.random.randint(0, 4)):
            shape.append(
                self.random.choice([n for n in range(1, min(left, 12) + 1) if left % n == 0])
            )
            left //= shape[-1]
        shape.insert(self.random.randint(0, len(shape)), left)
        dim = self._dim(i)
        change: Any = self.random.choice(
            (lambda x: x.reshape(shape), lambda x: x.unsqueeze(dim), lambda x: x.squeeze(dim))
        )
        return lambda _, v: change(v[i])

    def make_slice(self, i: int) -> Step:
        dim = self._dim(i) % self.values[i].ndim
        start = self.random.randrange(self.values[i].shape[dim])
        picked = self.random.choice(
            (start, slice(start, None), slice(0, start + 1), slice(start, None, 2))
        )
        return lambda _, v: v[i][(*[slice(None)] * dim, picked)]

    def make_join(self, i: int) -> Step:
        parts = [
            i,
            *self.random.choices(
                [i, self.random.randrange(len(self.values))], k=self.random.randint(1, 2)
            ),
        ]
        join, dim = self.random.choice((torch.cat, torch.cat, torch.stack)), self._dim(i)
        return lambda _, v: join([v[part] for part in parts], dim)

    def make_pad(self, i: int) -> Step:
        amounts = [self.random.randint(0, 2) for _ in range(2 * self.random.randint(1, 3))]
        mode = self.random.choice(("constant", "constant", "reflect", "replicate", "circular"))
        return lambda _, v: F.pad(v[i], amounts, mode)

    def make_along_axis(self, i: int) -> Step:
        dims, keep = (
            sorted({self._dim(i) % self.values[i].ndim for _ in range(2)}),
            self.random.random() < 0.5,
        )
        function: Any = self.random.choice(
            (lambda x: x.mean(dims, keep), lambda x: x.sum(dims[0], keep),
             lambda x: x.amax(dims, keep), lambda x: x.softmax(dims[-1]),
             lambda x: x.flip(dims), lambda x: x.cumsum(dims[0]),
             lambda x: x.unsqueeze(dims[0]).expand(*x.shape[: dims[0]], 3, *x.shape[dims[0] :]) * 1)
        )  # fmt: skip
        return lambda _, v: function(v[i])

    def make_convolution(self, i: int) -> Step:
        channels, pick = self.values[i].shape[1], self.random.choice
        groups, kind = (
            pick((1, 1, channels, math.gcd(channels, 2))),
            pick(("Conv", "Conv", "ConvTranspose")),
        )
        options = {"stride": pick((1, 1, 2)), "padding": pick((0, 1)), "dilation": pick((1, 1, 2))}
        make = getattr(nn, f"{kind}{self.values[i].ndim - 2}d")
        return self._layer(
            i,
            make(
                channels,
                groups * pick((1, 2, 3)),
                pick((1, 2, 3)),
                groups=groups,
                bias=pick((True, False)),
                **options,
            ),
        )

    def make_pool(self, i: int) -> Step:
        pick = self.random.choice
        make = getattr(nn, f"{pick(('Max', 'Avg'))}Pool{self.values[i].ndim - 2}d")
        return self._layer(
            i, make(pick((2, 3)), pick((1, 2)), pick((0, 1)), ceil_mode=pick((True, False)))
        )

    def make_layer(self, i: int) -> Step:
        shape = self.values[i].shape
        makers = (
            lambda: nn.Linear(shape[-1], self.random.choice(_SIZES)),
            lambda: getattr(nn, f"BatchNorm{max(len(shape) - 2, 1)}d")(shape[1]),
            lambda: nn.LayerNorm(shape[-1] if shape[-1] > 3 else 4),
            lambda: nn.PReLU(shape[1]),
            lambda: nn.Upsample(scale_factor=2, mode=self.random.choice(("nearest", "bilinear"))),
        )
        return self._layer(i, self.random.choice(makers)())

    def make_matmul(self, i: int) -> Step:
        other = self.random.randrange(len(self.values))
        return lambda _, v: v[i] @ v[other].transpose(-1, -2)

    def control_flow(self, i: int) -> Step:
        function, other = draw_control_flow(self.random), self.random.randrange(len(self.values))
        return lambda _, v: function(v[i], v[other])

    def try_step(self, name: str | None = None) -> None:
        name = name or self.random.choice(
            [n for n in vars(_Draft) if n.startswith("make_")]
            + ["make_permute", "make_convolution"]
        )
        last, count = len(self.values) - 1, len(self.program.steps)
        try:
            self.program.steps.append(
                getattr(self, name)(
                    last if self.random.random() < 0.7 else self.random.randint(0, last)
                )
            )
            inputs, nudged = ([x.clone() for x in each] for each in (self.inputs, self.nudged))
            values, others = map(self.program.fresh_values, (inputs, nudged))
            untouched = all(map(torch.equal, inputs, self.inputs))
            sound = (
                0 < values[-1].numel() <= _MOST_ELEMENTS
                and values[-1].ndim <= 6
                and values[-1].isfinite().all()
            )
            if (
                untouched
                and sound
                and values[-1].abs().max() > 0.05
                and snr_db(others[-1], values[-1]) > _STABLE_DB
            ):
                self.values = values
                return
        except (RuntimeError, ValueError, IndexError, AttributeError, AssertionError):
            pass
        del self.program.steps[count:]


def random_program(seed: int, control_flow: bool = False) -> tuple[nn.Module, tuple[Tensor, ...]]:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        draft = _Draft(seed)
        wanted = draft.random.randint(2, 14)
        for _ in range(20 * wanted):
            if len(draft.program.steps) < wanted:
                is_control = control_flow and draft.random.random() < 0.3
                draft.try_step("control_flow" if is_control else None)
    count = len(draft.values)
    loud = [index for index in range(count) if draft.values[index].abs().max() > 0.05] or [0]
    draft.program.returned = [
        loud[-1],
        *draft.random.choices(loud, k=draft.random.choice((0, 0, 1, 2))),
    ]
    if draft.random.random() < 0.2:
        draft.program.integers = IntegerChain(draft.random)
        draft.inputs.append(draft.program.integers.example)
    return draft.program.eval(), tuple(draft.inputs)


def random_sample(seed: int) -> Sample:
    control_flow = random.Random(f"whether {seed} branches").random() < 0.15
    model, inputs = random_program(seed, control_flow)
    dice = random.Random(f"how {seed} is exported")
    kind, axis = SavedSample if dice.random() < 0.25 else Sample, -dice.randint(1, 4)
    # Export makes these sizes equal, or fixed, wherever the steps need that.
    sizes = [
        {x.ndim + axis: Dim.AUTO(min=2, max=x.shape[axis] + 3)}
        if x.ndim >= -axis and x.shape[axis] > 1
        else None
        for x in inputs
    ]
    return kind(model, inputs, (tuple(sizes),) if any(sizes) and dice.random() < 0.4 else None)


def cases(first: int, count: int) -> Iterator[Case]:
    for seed in range(first, first + count):
        yield Case(f"fuzz/{seed}", functools.partial(random_sample, seed))
