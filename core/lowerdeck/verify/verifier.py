"""Runs emitted methods against PyTorch, on the example and on other inputs like it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from lowerdeck.errors import InputError
from lowerdeck.ir.evaluate import Evaluator, ModelRefuses
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.quantize import pt2e
from lowerdeck.quantize.loss import layer_losses
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.report import Check, LayerLoss, OutputCheck
from lowerdeck.util import compare
from lowerdeck.verify import figures, other_inputs, rounding
from lowerdeck.verify.judgement import Output, judge
from lowerdeck.verify.references import Call, Chain, Subject

# Gives a call's outputs, and then the inputs that it wrote to.
Run = Callable[[LoweredMethod, Sequence[Any]], list[Any]]
Request = tuple[LoweredMethod, list[Any]]
_LAYERS_SHOWN = 5
_CALIBRATION = "a calibration batch"
# The noise in a handful of numbers is too uneven to judge to 3 dB, so more inputs are pooled.
_ENOUGH_VALUES, _MOST_RUNS = 1000, 64


class Verifier:
    """The calls are made in order on one loaded program, so that its state is checked too."""

    def __init__(self, methods: Sequence[LoweredMethod], run: Run) -> None:
        self._subjects, self._run = {each.name: Subject(each) for each in methods}, run
        subjects = self._subjects.values()
        self._stateful = any(each.has_state for each in subjects)
        # What one method rounds, another may read from their state.
        self._references = []
        if any(each.is_quantized for each in subjects):
            self._references.append(Chain(lambda each: Evaluator(each.final)))
        if any(each.came_quantized for each in subjects):
            self._references.append(Chain(lambda each: each.method.pytorch()))
        self._needed_db = min(each.needed_db for each in subjects)
        self._made: list[Call] = []
        self._float = Chain(Subject.exact)
        self._left_out: dict[str, list[str]] = {}
        # The first wrong call, after the earlier ones if they matter.
        self.failing_calls: list[Call] = []

    def check(self, calls: list[Call]) -> list[Check]:
        """One for each method that was called before anything went wrong."""
        checks = self._check_calls(calls)
        for check in checks if self._references else ():
            call = next(each for each in calls if each.subject.method.name == check.method)
            losses = layer_losses(call.subject.final, call.inputs)[:_LAYERS_SHOWN]
            check.worst_layers = [LayerLoss(o.op, o.module, o.source, db) for o, db in losses]
        return checks

    def problem(self, calls: list[Call]) -> str | None:
        """What is wrong in these calls, which another verifier of these methods may have made."""
        outputs = (each for check in self._check_calls(calls) for each in check.outputs)
        wrong = (f"{each.name} {each.problem}" for each in outputs if each.problem)
        return next(wrong, None) if self.failing_calls else None

    def _check_calls(self, calls: list[Call]) -> list[Check]:
        earlier = [*self._own_rounding_problems(calls), *self._unrounded_problems(calls)]
        checks: dict[str, list[list[OutputCheck]]] = {}
        for position, call in enumerate(calls):
            found = self._check_call(call)
            for problems in earlier[position :: len(calls)]:
                for each, problem in zip(found, problems, strict=False):
                    each.problem = problem or each.problem
            checks.setdefault(call.subject.method.name, []).append(found)
            if wrong := [each for each in found if each.problem]:
                self.failing_calls = calls[0 if self._stateful else position : position + 1]
                for each in wrong:
                    each.problem = f"{each.problem}{call.label and ' on '}{call.label}"
                break
        return [self._summary(name, rows, calls) for name, rows in checks.items()]

    def _summary(self, name: str, rows: list[list[OutputCheck]], calls: list[Call]) -> Check:
        given = sum(not each.label for each in calls if each.subject.method.name == name)
        outputs = [figures.summary(column, given) for column in zip(*rows, strict=False)]
        made = sum(each.subject.method.name == name for each in self._made)
        left_out = list(dict.fromkeys(self._left_out.get(name, ())))
        return Check(name, outputs, [], calls=made, left_out=left_out)

    def calls(self, given: Sequence[Request], vary: bool, repeat: bool = True) -> list[Call]:
        """With `vary`, other inputs like these follow. With `repeat`, state has them given twice.

        PyTorch goes first, since it says which of the made-up inputs the model takes at all.
        """
        calls = []
        # A second call shows whether the first one's state was kept.
        for method, inputs in [*given] * (1 + (repeat and self._stateful)):
            subject = self._subjects[method.name]
            try:
                calls.append(Call(subject, inputs, self._float(subject, inputs)))
            except ModelRefuses as why:
                raise InputError(f"PyTorch cannot run the model on these inputs: {why}") from why
        for method, inputs in given if vary else ():
            for label, candidates in _others(method, inputs):
                calls += self._first_taken(self._subjects[method.name], candidates, label, calls)
        return calls

    def _first_taken(
        self, subject: Subject, candidates: list[list[Any]], label: str, before: list[Call]
    ) -> list[Call]:
        refusals = []
        for inputs in candidates:
            try:
                expected = self._float(subject, inputs)
            except ModelRefuses as why:
                refusals.append(f"{label}: {why}")
                # The call may have written to the state before it stopped.
                self._float = Chain(Subject.exact)
                for call in before if self._stateful else ():
                    self._float(call.subject, call.inputs)
            else:
                return [Call(subject, inputs, expected, label, label != _CALIBRATION)]
        self._left_out.setdefault(subject.method.name, []).extend(refusals[:1])
        return []

    def _check_call(self, call: Call) -> list[OutputCheck]:
        outputs, subject = self._make(call), call.subject
        if len(call.expected) != len(subject.results):
            counts = f"{len(subject.results)} outputs, but PyTorch gives {len(call.expected)}"
            return [OutputCheck(f"is one of {counts}", None, None, subject.name(0))]
        verdicts = [judge(output) for output in outputs]
        small = [
            output.expected.numel()
            for output, verdict in zip(outputs, verdicts, strict=True)
            if verdict.problem and verdict.reference_snr_db is not None
        ]
        if small and not call.is_made_up and 0 < min(small) <= _ENOUGH_VALUES:
            pooled = self._pooled(call, outputs, min(_ENOUGH_VALUES // min(small), _MOST_RUNS))
            verdicts = [
                judge(more) if old.problem and old.reference_snr_db is not None else old
                for old, more in zip(verdicts, pooled, strict=True)
            ]
        return [
            figures.of_output(subject.name(index), output, verdict)
            for index, (output, verdict) in enumerate(zip(outputs, verdicts, strict=True))
        ]

    def _make(self, call: Call) -> list[Output]:
        self._made.append(call)
        subject = call.subject
        actual = self._run(subject.method, call.inputs)
        references = [run(subject, call.inputs) for run in self._references]
        others = self._rounded_otherwise(lambda each: each.final, self._made)
        return [
            Output(
                actual[index] if index < len(actual) else None,
                expected,
                self._needed_db,
                functools.partial(others, index),
                [each[index] for each in references],
                subject.step(index),
                subject.is_choice(index),
                call.is_made_up,
                subject.picked_axis(index),
            )
            for index, expected in enumerate(call.expected[: len(subject.results)])
        ]

    def _rounded_otherwise(
        self, graph: Callable[[Subject], ExportedProgram], calls: Sequence[Call]
    ) -> Callable[[int], Iterable[Any]]:
        """A function that gives one output of the last call, from each randomly rounded run."""
        calls = list(calls if self._stateful else calls[-1:])

        @functools.cache
        def last_outputs(run: int) -> list[Any]:
            chain = Chain(lambda each: rounding.RandomRounding(graph(each), run))
            return [chain(call.subject, call.inputs) for call in calls][-1]

        return lambda index: (last_outputs(run)[index] for run in range(rounding.RUNS))

    def _pooled(self, call: Call, first: list[Output], count: int) -> list[Output]:
        """The same outputs, each stacked with those of slightly smaller inputs."""
        if self._stateful:
            # These calls would come between those that PyTorch has already made.
            return [dataclasses.replace(output, is_made_up=True) for output in first]
        subject = call.subject
        more = other_inputs.jittered(subject.method.source, call.inputs, count)
        taken = (self._first_taken(subject, [x], "slightly smaller inputs", []) for x in more)
        runs = [first, *(self._make(Call(subject, c.inputs, c.expected)) for t in taken for c in t)]
        return [_stacked(column) for column in zip(*runs, strict=True)]

    def _own_rounding_problems(self, calls: list[Call]) -> Iterator[list[str | None]]:
        """A 16-bit model is run in fp32 for its yardstick, which must be within its rounding."""
        if not any(s.method.was_widened and not s.came_quantized for s in self._subjects.values()):
            return
        model = Chain(lambda each: each.method.pytorch())
        for position, call in enumerate(calls):
            own = model(call.subject, call.inputs)
            others = self._rounded_otherwise(lambda each: each.in_own_types, calls[: position + 1])
            excusable = dataclasses.replace(call, expected=own, is_made_up=True)
            problems = _problems(call.expected, excusable, compare.FP16_DB, others)
            yield [each and f"{each}, when the model is computed in fp32" for each in problems]

    def _unrounded_problems(self, calls: list[Call]) -> Iterator[list[str | None]]:
        """A wrong pass spoils the quantized reference too, and would pass for poor quantization."""
        subjects = self._subjects.values()
        if not self._references and all(self._needed_db >= each.float_db for each in subjects):
            return
        unrounded = Chain(lambda each: UnroundedRun(pt2e.without_rounding(each.final)))
        unclamped = Chain(lambda each: Evaluator(each.method.without_own_rounding(False)))
        for position, call in enumerate(calls):
            actual = unrounded(call.subject, call.inputs)
            if any(each.came_quantized for each in subjects):
                call = dataclasses.replace(call, expected=unclamped(call.subject, call.inputs))
            so_far = calls[: position + 1]
            others = self._rounded_otherwise(lambda each: each.method.pipeline.canonical, so_far)
            problems = _problems(actual, call, call.subject.float_db, others)
            yield [each and f"{each}, even before it is rounded" for each in problems]


def _problems(
    actual: list[Any], call: Call, needed_db: float, others: Callable[[int], Iterable[Any]]
) -> Iterator[str | None]:
    for index, pair in enumerate(zip(actual, call.expected, strict=False)):
        output = Output(*pair, needed_db, functools.partial(others, index))
        output.is_choice, output.is_made_up = call.subject.is_choice(index), call.is_made_up
        output.picked_axis = call.subject.picked_axis(index)
        yield judge(output).problem


def _others(method: LoweredMethod, inputs: Sequence[Any]) -> list[tuple[str, list[list[Any]]]]:
    values = other_inputs.other_values(method.source, inputs)
    others = [("other values like the example's", each) for each in values]
    for each in other_inputs.other_sizes(method.source, inputs):
        sizes = [list(x.shape) if isinstance(x, Tensor) else x for x in each[0]]
        others.append((f"inputs of sizes {', '.join(map(str, sizes))}", each))
    batches = other_inputs.calibration_batches(method.pipeline.calibration, inputs)
    others += [(_CALIBRATION, [batch]) for batch in batches]
    allowed = method.guards.broken_by
    return [(label, [c for c in each if allowed(c) is None]) for label, each in others]


def _stacked(column: Sequence[Output]) -> Output:
    first = column[0]
    is_even = isinstance(first.expected, Tensor) and not any(
        compare.form_problem(x, first.expected)
        for each in column
        for x in (each.actual, each.expected, *each.references)
    )
    if not is_even or first.picked_axis is not None:
        return first
    return dataclasses.replace(
        first,
        actual=torch.stack([each.actual for each in column]),
        expected=torch.stack([each.expected for each in column]),
        references=list(map(torch.stack, zip(*(each.references for each in column), strict=True))),
        rounded_otherwise=lambda: list(
            map(torch.stack, zip(*(each.rounded_otherwise() for each in column), strict=True))
        ),
    )
