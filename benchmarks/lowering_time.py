"""Times `lower` beside `torch.export`, for the real models: `python -m benchmarks.lowering_time`.

A cell is Lowerdeck's own seconds, and their ratio to the export's. They leave out what no lowering
can avoid: the vendor's compiler, calibration's forward passes and one copy of the weights.
"""

import argparse
import contextlib
import functools
import gc
import pkgutil
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

import lowerdeck
from benchmarks import real_models
from benchmarks.forking import in_fork
from benchmarks.measure import warm_up
from lowerdeck import registry
from lowerdeck.cli.session import session
from lowerdeck.util import progress

_LANGUAGE_MODEL, _ITS_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct", "xnnpack-8da4w"
_VENDORS = (
    "multiprocessing.connection:Connection.poll",  # the wait for Vela, or for QNN
    "executorch.runtime:Program.load_method",  # XNNPACK compiles as a method loads
    "lowerdeck_coreml.serialize:_optimized_spec",  # coremltools' passes and converter
    "coremltools:utils.save_spec",
)
_FORWARD_PASSES = "lowerdeck.ir.evaluate:Evaluator.call_function"


@contextlib.contextmanager
def _clocked(names: tuple[str, ...]) -> Iterator[list[float]]:
    """The seconds of each call to these functions."""
    seconds: list[float] = []

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result, taken = _timed(functools.partial(function, *args, **kwargs))
            seconds.append(taken)
            return result

        return call

    with contextlib.ExitStack() as patches:
        for name in names:
            owner, _, attribute = name.replace(":", ".").rpartition(".")
            wrapped = clocked(pkgutil.resolve_name(name))
            patches.enter_context(mock.patch(f"{owner}.{attribute}", wrapped))
        yield seconds


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _copy_seconds(model: nn.Module) -> float:
    weights = [each.detach() for each in model.parameters()]
    return min(_timed(lambda: [each.clone() for each in weights])[1] for _ in range(3))


def _own_seconds(
    target: str, lower: Callable[[], lowerdeck.Lowered]
) -> tuple[lowerdeck.Lowered, float]:
    warm_up(target, "unchecked")
    calibrates = registry.make_target(target).schemes[0].activations
    gc.collect()
    with _clocked((*_VENDORS, _FORWARD_PASSES) if calibrates else _VENDORS) as left_out:
        lowered, seconds = _timed(lower)
    return lowered, seconds - sum(left_out)


def _real_model(name: str, targets: list[str], repeat: int) -> tuple[float, list[float]]:
    """The export's seconds, and our own for each target."""
    torch.manual_seed(0)
    model, inputs = real_models.MODELS[name]()
    exports = [in_fork(_export_seconds, model, inputs) for _ in range(repeat)]
    program, own = torch.export.export(model, inputs), []
    copy = _copy_seconds(model)
    for target in targets:
        runs = [in_fork(_lower_seconds, program, target) for _ in range(repeat)]
        own.append(statistics.median(runs) - copy)
    return statistics.median(exports), own


def _export_seconds(model: nn.Module, inputs: Any) -> float:
    gc.collect()
    return _timed(lambda: torch.export.export(model, inputs))[1]


def _lower_seconds(program: torch.export.ExportedProgram, target: str) -> float:
    options = {"target": target, "calibration": "example", "verify": False}
    return _own_seconds(target, lambda: lowerdeck.lower(program, **options))[1]


def _language_model() -> tuple[float, list[float]]:
    from lowerdeck.hub.checkpoints import load_language_model
    from lowerdeck.llm.lowering import LanguageModel

    job = LanguageModel(
        load_language_model(_LANGUAGE_MODEL), registry.make_target(_ITS_TARGET), 2048
    )
    lowered, seconds = _own_seconds(_ITS_TARGET, lambda: job.lower(list(range(16)), verify=False))
    export = lowered.report.seconds["export"]
    return export, [seconds - export - _copy_seconds(job.model)]


def _row(name: str, export: float, own: list[float]) -> str:
    cells = [f"{max(each, 0):.2f} ({max(each, 0) / export:.1f})" for each in own]
    return f"| {name} | {export:.2f} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--target", action="append", help=f"default: {', '.join(real_models.TARGETS)}"
    )
    names = [*real_models.MODELS, "smollm2"]
    parser.add_argument("--model", action="append", choices=names, help="default: all")
    parser.add_argument("--repeat", type=int, default=1, help="runs to take the median of")
    options = parser.parse_args()
    targets = list(options.target or real_models.TARGETS)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with session() as out, progress.hidden():
        for target in targets:
            warm_up(target, "unchecked")
        out.text(f"| model | export | {' | '.join(targets)} |\n|---|---|{'---|' * len(targets)}")
        for name in options.model or names:
            if name == "smollm2":
                out.text(_row(f"{name}, on {_ITS_TARGET}", *_language_model()))
            else:
                out.text(_row(name, *in_fork(_real_model, name, targets, options.repeat)))


if __name__ == "__main__":
    main()
