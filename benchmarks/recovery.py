"""What mending, `recover=True` and a floor win on pretrained models, beside other tools.

python -m benchmarks.recovery [MODEL[:TARGET]]... [--way WAY]...
"""

import argparse
import functools
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import lowerdeck
from benchmarks import other_quantizers, stock_xnnpack
from benchmarks.measure import timed
from benchmarks.real_data import SUBJECTS, Subject

_ROWS = (
    "vit:xnnpack-int8",
    "dinov2:xnnpack-int8",
    "dinov2:ethos-u85",
    "smollm2:xnnpack-8da4w",
    "resnet18:xnnpack-int8",
    "resnet18:cadence-int8",
    "minilm:xnnpack-int8",
    "distilbert:xnnpack-int8",
    "distilgpt2:xnnpack-8da4w",
)
_OURS: dict[str, dict[str, Any]] = {
    "unchecked": {"verify": False},
    "default": {},
    "recover": {"recover": True, "min_snr_db": -math.inf},
    "floor": {"min_snr_db": 25},
}
_THEIRS = {"stock": other_quantizers.stock, "nncf": other_quantizers.nncf}


@torch.no_grad()
def _figures(run: Callable[..., Tensor], subject: Subject, expected: list[Tensor]) -> str:
    """Computed here, so that every tool is judged by the same few lines."""
    sums = torch.zeros(5)
    for inputs, exact in zip(subject.unseen, expected, strict=True):
        rough = run(*inputs)
        theirs, ours = exact.log_softmax(-1), rough.log_softmax(-1)
        divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean()
        same = (rough.argmax(-1) == exact.argmax(-1)).float().mean()
        cosine = torch.cosine_similarity(rough, exact, -1).mean()
        error = (rough - exact).square().sum()
        sums += torch.stack([exact.square().sum(), error, same, divergence, cosine])
    signal, noise, same, divergence, cosine = sums / len(expected)
    ratio = 10 * (signal / noise).log10()
    return f"{ratio:.1f} dB, top class {same:.1%}, KL {divergence:.3f}, cosine {cosine:.4f}"


def _first(run: Callable[..., list[Tensor]]) -> Callable[..., Tensor]:
    return lambda *inputs: run(*inputs)[0]


def _measure(row: str, ways: list[str]) -> None:
    name, target = row.split(":")
    subject, programs = SUBJECTS[name](), {}
    with torch.no_grad():
        expected = [subject.model(*inputs) for inputs in subject.unseen]
    example, data = subject.calibration[0], subject.calibration
    for way in ways:
        start = time.process_time()
        if way in _OURS:
            options = {"calibration": data, **_OURS[way]}
            work = functools.partial(lowerdeck.lower, subject.model, example, target, **options)
            lowered, _, peak = timed(work)
            programs[way], run = lowered, _first(lowered.run)
            more = f", peak {peak >> 20} MiB, {len(lowered.buffer):,} bytes"
            more += "".join(f", {kind} {count:,}" for kind, count in lowered.report.cost.items())
            shown = ("recover", "widened", "accuracy", "warning")
            lines = [line for line in str(lowered.report).split("\n") if line.startswith(shown)]
            lines.append(", ".join(f"{k} {x:.1f} s" for k, x in lowered.report.seconds.items()))
            more += "".join(f"\n    {line}" for line in lines)
        else:
            run, more = _THEIRS[way](subject, target), ""
        seconds = time.process_time() - start
        print(f"{row} {way}: {_figures(run, subject, expected)}, {seconds:.1f} s{more}", flush=True)
    if target.startswith("xnnpack") and len(programs) > 1:
        runs = [functools.partial(each.run, *example) for each in programs.values()]
        times = stock_xnnpack.medians(runs, 15, time.process_time)
        print(
            f"{row} latency, ms:",
            *(f"{way} {ms:.1f}" for way, ms in zip(programs, times, strict=True)),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=_ROWS, metavar="MODEL:TARGET")
    parser.add_argument("--way", action="append", choices=[*_OURS, *_THEIRS])
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    stock_xnnpack.portable_lib._unsafe_reset_threadpool(1)
    for row in given.rows:
        _measure(row, given.way or ["unchecked", "default"])


if __name__ == "__main__":
    main()
