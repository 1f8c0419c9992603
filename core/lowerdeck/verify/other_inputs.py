"""Makes up inputs that are like the example, since one example can be right by luck."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from lowerdeck.formats.half import largest_finite
from lowerdeck.ir.buckets import continued, counts_up, repeated
from lowerdeck.ir.guards import Guards, dynamic_sizes
from lowerdeck.quantize.calibration import Calibration
from lowerdeck.quantize.masks import MASKED_BELOW

Inputs = list[Any]
_JITTER = 0.02
_MOST_TRIES = 4096
_CALIBRATION_BATCHES = 2


def other_values(example: Sequence[Any]) -> list[list[Inputs]]:
    """Two calls, each as some candidates. The first that PyTorch takes is the one to use."""
    dice = torch.Generator().manual_seed(0)

    def call(of_floats: Any, *of_integers: Any) -> list[Inputs]:
        floats = [of_floats(x, dice) if _is_inexact(x) else x for x in example]
        options = [
            [change(x) if isinstance(x, Tensor) and not _is_inexact(x) else x for x in floats]
            for change in of_integers
        ]
        return [*options, floats]

    if not any(isinstance(value, Tensor) and value.numel() for value in example):
        return []
    return [call(_drawn_afresh, _following, _turned), call(_shuffled, _turned)]


def calibration_batches(data: Calibration, example: Sequence[Any] | None) -> list[Inputs]:
    """Of the first few that are not the example over again, those with the largest values."""

    def differs(batch: Inputs) -> bool:
        pairs = zip(batch, example or batch, strict=True)
        return not (example and all(a.equal(b) for a, b in pairs if isinstance(a, Tensor)))

    def peak(batch: Inputs) -> float:
        floats = (x for x in batch if isinstance(x, Tensor) and x.is_floating_point())
        return max(map(largest_finite, floats), default=0)

    batches = sorted(filter(differs, data.first_calls()), key=peak, reverse=True)
    return batches[:_CALIBRATION_BATCHES]


def jittered(inputs: Sequence[Any], count: int) -> Iterator[Inputs]:
    """The same inputs a shade smaller, which rounds them differently and keeps them in range."""
    dice = torch.Generator().manual_seed(0)
    for _ in range(count):
        yield [
            x * (1 - _JITTER * torch.rand(x.shape, generator=dice)).to(x.dtype)
            if isinstance(x, Tensor) and x.is_floating_point()
            else x
            for x in inputs
        ]


def other_sizes(program: ExportedProgram, example: Sequence[Any]) -> list[list[Inputs]]:
    """The example at the least and the greatest sizes that the guards allow, and one beside it."""
    sizes, guards = list(dynamic_sizes(program)), Guards(program)
    own = [example[at] if dim is None else example[at].shape[dim] for at, dim, _ in sizes]
    symbols = list(
        dict.fromkeys(s for *_, expr in sizes for s in sorted(expr.free_symbols, key=str))
    )
    bounds = [program.range_constraints.get(symbol) for symbol in symbols]
    if not sizes or not all(each is not None and each.upper.is_Integer for each in bounds):
        return []
    spans = [range(max(int(b.lower), 1), int(b.upper) + 1) for b in bounds]
    reach = max(int(_MOST_TRIES ** (1 / len(spans))), 2)
    calls, seen = [], [own]
    for starts in (spans, [span[::-1] for span in spans], [s[len(s) // 2 :] for s in spans]):
        for values in itertools.islice(
            itertools.product(*(s[:reach] for s in starts)), _MOST_TRIES
        ):
            lengths = [int(e.xreplace(dict(zip(symbols, values, strict=True)))) for *_, e in sizes]
            shapes = _resized(example, sizes, lengths, _without_data)
            if min(lengths) < 1 or guards.broken_by(shapes):
                continue
            if lengths not in seen:
                seen.append(lengths)
                ways = (continued, repeated)
                calls.append([_resized(example, sizes, lengths, w) for w in ways])
            break
    return calls


def with_size_one(program: ExportedProgram, example: Sequence[Any]) -> Iterator[tuple[str, Inputs]]:
    """The example with each size set to 1 that export bounds by 2, and how a guard names it."""
    sizes, guards = (
        [each for each in dynamic_sizes(program) if each[1] is not None],
        Guards(program),
    )
    for symbol, (position, dim) in {expr: place for *place, expr in reversed(sizes)}.items():
        if getattr(program.range_constraints.get(symbol), "lower", None) == 2 and symbol.is_Symbol:
            tied = [each for each in sizes if each[2] == symbol]
            inputs = _resized(example, tied, [1] * len(tied), continued)
            if not guards.broken_by(inputs):
                yield f"{guards.names[position]}.shape[{dim}]", inputs


def _resized(example: Sequence[Any], sizes: Any, lengths: list[int], way: Any) -> Inputs:
    inputs = list(example)
    for (position, dim, _), length in zip(sizes, lengths, strict=True):
        inputs[position] = length if dim is None else way(inputs[position], dim, length)
    return inputs


def _without_data(x: Tensor, dim: int, length: int) -> Tensor:
    return x.new_zeros([]).expand(*x.shape[:dim], length, *x.shape[dim + 1 :])


def _is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _is_mask(x: Tensor) -> bool:
    return bool((x <= MASKED_BELOW).any())


def _drawn_afresh(x: Tensor, dice: torch.Generator) -> Tensor:
    """Normal noise with the example's mean and spread, within its range."""
    if x.is_complex() or not x.numel() or _is_mask(x):
        return x
    known, noise = x[x.isfinite()].double(), torch.randn(x.shape, generator=dice).double()
    if not known.any():
        return noise.to(x.dtype)
    low, high = known.aminmax()
    if low == high:
        return (low * (1 - noise.sigmoid() / 2)).to(x.dtype)
    return (noise * known.std() + known.mean()).clamp(low, high).to(x.dtype)


def _shuffled(x: Tensor, dice: torch.Generator) -> Tensor:
    if x.is_complex() or not x.numel() or _is_mask(x):
        return x
    if (x == x.flatten()[0]).all() or not x.isfinite().all():
        return _drawn_afresh(x, dice)
    return x.flatten()[torch.randperm(x.numel(), generator=dice)].reshape(x.shape)


def _turned(x: Tensor) -> Tensor:
    """Each row keeps its values, so indices stay valid and distinct, and masks leave as much."""
    return x.roll(1, -1) if x.ndim else x


def _following(x: Tensor) -> Tensor:
    """The positions of the next step, which shows whether a cache kept this one's."""
    if x.dtype == torch.bool and x.numel() == 1:
        return ~x
    row = torch.atleast_1d(x)
    return x + row.shape[-1] if counts_up(row, -1) else _turned(x)
