"""Checks the choices among an op's forms, over random shapes: `python -m benchmarks.forms`.

Each form is forced in turn, and the whole program is timed on XNNPACK, or estimated by Vela. The
figures are the chosen form's cost over the cheapest one's, so 1 is a perfect choice.
"""

import argparse
import contextlib
import dataclasses
import functools
import math
import random
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime
from torch import Tensor, nn

import lowerdeck
from benchmarks.stock_xnnpack import medians
from lowerdeck.cli.session import session
from lowerdeck.errors import Refusal
from lowerdeck.pipeline.contest import Contest
from lowerdeck.util import progress
from lowerdeck_arm.builder import Builder
from lowerdeck_xnnpack import passes, targets

Case = tuple[Callable[[Tensor], Tensor], Sequence[int]]
Forcing = Callable[[int], contextlib.AbstractContextManager[Any]]


class _Between(nn.Module):
    """The op, before another that is delegated, as in a real model."""

    def __init__(self, op: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.op = op

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x).tanh()


def _size(rng: random.Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _around_an_axis(rng: random.Random, longest: int) -> list[int]:
    while True:
        shape = [_size(rng, 1, 512), _size(rng, 2, longest), rng.choice([1, _size(rng, 2, 2048)])]
        if 4_000 <= math.prod(shape) <= 400_000:
            return shape


def _expand(rng: random.Random) -> Case:
    before, copies, after = _around_an_axis(rng, 48)
    return (lambda x: x.expand(before, copies, after)), (before, 1, after)


def _cumsum(rng: random.Random) -> Case:
    return (lambda x: x.abs().cumsum(1)), _around_an_axis(rng, 1024)


def _gather(rng: random.Random) -> Case:
    shape = _size(rng, 1, 64), _size(rng, 4, 48), _size(rng, 1, 256)
    repeats = [at for at in range(shape[1]) for _ in range(2)]
    index = torch.tensor(rng.choice([repeats, rng.sample(range(shape[1]), shape[1])]))
    return (lambda x: x.index_select(1, index)), shape


def _first_layer(rng: random.Random) -> Case:
    stride, channels = rng.choice([1, 2, 2, 2, 4]), rng.choice([1, 2, 3, 3, 3, 4])
    kernel = rng.choice([3, 5, 7]) if stride < 4 else 4
    layer = nn.Conv2d(channels, 8 * rng.randint(1, 8), kernel, stride, kernel // 2 * (stride < 4))
    head = nn.Sequential(layer, nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
    return head, (1, channels, 8 * rng.randint(4, 24), 8 * rng.randint(4, 24))


def _planes(rng: random.Random) -> Case:
    return (lambda x: x.transpose(1, 2)), (
        rng.choice([1, 1, 2]),
        _size(rng, 2, 15),
        _size(rng, 16, 30_000),
    )


def _rewrite(position: int) -> Any:
    """The rivals in order, then the op itself, or the host if the target does not take it."""

    def quickest(_: Contest, node: Any, fits_whole: bool, rivals: Sequence[Any]) -> Any:
        if position >= len(rivals) and not fits_whole:
            raise Refusal("the host is being timed")
        return rivals[position] if position < len(rivals) else None

    return mock.patch.object(Contest, "quickest", quickest)


def _tosa_form(position: int) -> Any:
    """For a layer's own choice, or a lone permute's. The permute before a layer is as usual."""
    cheapest = Builder.cheapest

    def forced(out: Builder, x: Any, forms: Sequence[Any]) -> Any:
        is_layer = isinstance(forms[0], functools.partial)
        chosen = forms[min(position, len(forms) - 1)]
        return chosen(out, x) if is_layer or x.rank == 3 else cheapest(out, x, forms)

    return mock.patch.object(Builder, "cheapest", forced)


def _pixels(position: int) -> Any:
    fold = functools.partial(passes.fold_input_width, pixels=2**position)
    return mock.patch.object(targets, "fold_input_width", fold if position else lambda editor: None)


@dataclasses.dataclass(frozen=True)
class _Choice:
    name: str
    target: str
    case: Callable[[random.Random], Case]
    forcing: Forcing
    forms: int


_CHOICES = (
    _Choice("expand", "xnnpack-fp32", _expand, _rewrite, 2),
    _Choice("cumsum", "xnnpack-fp32", _cumsum, _rewrite, 3),
    _Choice("gather by constants", "xnnpack-fp32", _gather, _rewrite, 2),
    _Choice("first layer", "xnnpack-int8", _first_layer, _pixels, 4),
    _Choice("gather by constants", "ethos-u55", _gather, _rewrite, 2),
    _Choice("gather by constants", "ethos-u85", _gather, _rewrite, 3),
    _Choice("first layer", "ethos-u55", _first_layer, _tosa_form, 4),
    _Choice("first layer", "ethos-u85", _first_layer, _tosa_form, 4),
    _Choice("planes to pixels", "ethos-u85", _planes, _tosa_form, 2),
)


def costs_of(choice: _Choice, case: Case) -> list[float]:
    """Of the form that is chosen, and then of each one."""
    x = torch.randn(*case[1])
    program, lowered = torch.export.export(_Between(case[0]).eval(), (x,)), []
    for forcing in (contextlib.nullcontext(), *map(choice.forcing, range(choice.forms))):
        with forcing:
            lowered.append(
                lowerdeck.lower(program, target=choice.target, calibration="example", verify=False)
            )
    if "cycles" in lowered[0].report.cost:
        # Vela's cycles say nothing of an op that is left on the host.
        return [math.inf if x.report.fallbacks else x.report.cost["cycles"] for x in lowered]
    # The same program counts once, or its noise would pass for a wrong choice.
    loaded = {x.buffer: Runtime.get().load_program(x.buffer) for x in lowered}
    runs = [functools.partial(each.load_method("forward").execute, [x]) for each in loaded.values()]
    times = dict(zip(loaded, medians(runs, 30), strict=True))
    return [times[each.buffer] for each in lowered]


def _rows(count: int, seed: int) -> Iterator[str]:
    yield "| choice | target | chosen, mean | chosen, worst | always the first form, mean |"
    yield "|---|---|---|---|---|"
    for choice in _CHOICES:
        rng = random.Random(seed)
        found = [costs_of(choice, choice.case(rng)) for _ in range(count)]
        found = [each for each in found if math.isfinite(each[0] + each[1])]
        chosen, first = ([each[at] / min(each) for each in found] for at in (0, 1))
        figures = statistics.geometric_mean(chosen), max(chosen), statistics.geometric_mean(first)
        yield f"| {choice.name} | `{choice.target}` | {' | '.join(f'{x:.2f}' for x in figures)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=40, help="for each choice")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    portable_lib._unsafe_reset_threadpool(1)
    with session() as out, progress.hidden():
        for row in _rows(options.shapes, options.seed):
            out.text(row)


if __name__ == "__main__":
    main()
