"""Judges the emitted program against the float model, over a data set."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from lowerdeck.accuracy.judged import returned_values
from lowerdeck.accuracy.tally import Tally
from lowerdeck.errors import InputError
from lowerdeck.execute.batches import choose_bucket
from lowerdeck.execute.stock import Executor
from lowerdeck.ir.buckets import method_of
from lowerdeck.ir.signature import named_call
from lowerdeck.options import Metric
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pte import choose_method
from lowerdeck.quantize.calibration import checked_calls
from lowerdeck.report import Evaluation
from lowerdeck.util import progress
from lowerdeck.verify.references import Chain, Subject


def evaluate(
    methods: Mapping[str, LoweredMethod],
    executor: Executor,
    calls: Iterable[tuple[str, Any]],
    metrics: Mapping[str, Metric | None],
) -> dict[str, Evaluation]:
    """Makes the calls in order, from the first state, and judges the methods in `metrics`."""
    subjects, model = {name: Subject(each) for name, each in methods.items()}, Chain(Subject.exact)
    own = {**{method_of(name): each for name, each in methods.items()}, **methods}
    tallies = {
        name: Tally(name, own[name].source, returned_values(own[name].plan.editor), metric)
        for name, metric in metrics.items()
    }
    sources = {name: each.source for name, each in methods.items()}
    for count, (name, batch) in enumerate(progress.track(calls, "evaluating"), 1):
        method = methods[choose_bucket(sources, name, batch)]
        label = getattr(batch, "label", f"batch {count}")
        for inputs in checked_calls(method.source, batch, label, "test"):
            method.guards.require(inputs)
            actual, _ = method.run(executor, inputs)
            expected = model(subjects[method.name], inputs)[: len(actual)]
            if name in tallies:
                tallies[name].add(actual, list(map(_in_type_of, expected, actual)))
    found = {name: tally.total() for name, tally in tallies.items()}
    if empty := [name for name, each in found.items() if not each.calls]:
        raise InputError(f"the data has no batch for {empty[0]}")
    return found


def named_calls(names: Collection[str], batches: Any, default: str) -> Iterator[tuple[str, Any]]:
    """Each batch with the method that it is for, which it may name itself."""
    if isinstance(batches, Tensor) or not isinstance(batches, Iterable):
        raise InputError("test data must be an iterable of input tuples")
    given = map(named_call, batches)
    return (
        (
            choose_method(list(dict.fromkeys(map(method_of, names))), name or method_of(default)),
            batch,
        )
        for name, batch in given
    )


def _in_type_of(expected: Any, actual: Any) -> Any:
    return expected.to(actual.dtype) if isinstance(expected, Tensor) else expected
