"""Compares what a program computes with PyTorch, on the example and on other inputs like it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from lowerdeck.errors import ExecutionError, InputError, MissingExecutor
from lowerdeck.ir.evaluate import Evaluator, ModelRefuses
from lowerdeck.pipeline.cost_model import operations
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.quantize import pt2e
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.report import Check, OutputCheck
from lowerdeck.util import compare, progress
from lowerdeck.verify import figures, other_inputs, rounding, ties
from lowerdeck.verify.judgement import Output, is_as_accurate, judge
from lowerdeck.verify.references import Call, Chain, Replay, Subject

# Gives a call's outputs, and then the inputs that it wrote to.
Run = Callable[[Subject, Sequence[Any]], list[Any]]
Request = tuple[LoweredMethod, list[Any]]
Graph = Callable[[Subject], ExportedProgram]
_CALIBRATION = "a calibration batch"
# The noise in a handful of numbers is too uneven to judge to 3 dB, so more inputs are pooled.
_ENOUGH_VALUES, _MOST_RUNS = 1000, 64
# In multiply-adds. A call that computes so many values is seldom right by luck, so fewer are made.
_MUCH_WORK = 2**24


@dataclasses.dataclass
class Findings:
    """One check for each method that was called before anything went wrong."""

    checks: list[Check]
    # The first wrong call, after the earlier ones if they matter.
    failing_calls: list[Call]
    crash: ExecutionError | None = None  # if the last of those did not run

    @property
    def problem(self) -> str | None:
        if self.crash:
            return f"it does not run: {self.crash}"
        outputs = (each for check in self.checks for each in check.outputs)
        wrong = (f"{each.name} {each.problem}" for each in outputs if each.problem)
        return next(wrong, None) if self.failing_calls else None


class Verifier:
    """A sequence of calls to methods that share state, and PyTorch's results for them.

    Those results are kept, so judging another program for the same plans costs only its own runs.
    """

    def __init__(self, methods: Sequence[LoweredMethod]) -> None:
        self.subjects = {each.name: Subject(each) for each in methods}
        self.calls: list[Call] = []
        subjects = self.subjects.values()
        self._stateful = any(each.has_state for each in subjects)
        # What one method rounds, another may read from their state.
        self._references = []
        if any(each.is_quantized for each in subjects):
            self._references.append(Replay(lambda each: Evaluator(each.final)))
        if any(each.came_quantized for each in subjects):
            self._references.append(Replay(lambda each: each.method.pytorch()))
        self._needed_db = min(each.needed_db for each in subjects)
        self._float = Chain(Subject.exact)
        self._in_own_types = Replay(lambda each: each.method.pytorch())
        self._unrounded = Replay(lambda each: UnroundedRun(pt2e.without_rounding(each.final)))
        self._unclamped = Replay(lambda each: Evaluator(each.method.without_own_rounding(False)))
        self._random_runs: dict[tuple[Any, ...], list[Any]] = {}
        self._pools: dict[Call, list[Call]] = {}
        self._left_out: dict[str, list[str]] = {name: [] for name in self.subjects}

    @property
    def is_quantized(self) -> bool:
        return bool(self._references)

    def add_calls(self, given: Sequence[Request], repeat: bool = False) -> None:
        """With `repeat`, a model with state gets them twice, which shows whether it is kept."""
        for method, inputs in [*given] * (1 + (repeat and self._stateful)):
            if refusal := self._add(self.subjects[method.name], [inputs], ""):
                raise InputError(f"PyTorch cannot run the model on these inputs: {refusal}")

    def add_examples(self) -> None:
        """Adds each method's example, inputs that are like it, and calibration batches."""
        subjects = self.subjects.values()
        wanted = [(x, "", [example]) for x in subjects if (example := x.method.example) is not None]
        wanted *= 1 + self._stateful
        wanted += [(each, *other) for each in subjects for other in _others(each.method)]
        for subject, label, candidates in wanted:
            if refusal := self._add(subject, candidates, label):
                self._left_out[subject.method.name].append(f"{label or 'the example'}: {refusal}")
        for name in self.subjects.keys() - {call.subject.method.name for call in self.calls}:
            raise InputError(
                f"PyTorch cannot run {name}, so it cannot be verified: {self._left_out[name][0]}"
            )

    def _add(self, subject: Subject, candidates: list[list[Any]], label: str) -> str | None:
        """Adds a call on the first inputs that the model takes, or says why it takes none."""
        refusals, earlier = [], tuple(self.calls if self._stateful else ())
        for inputs in candidates:
            try:
                expected = self._float(subject, inputs)
            except ModelRefuses as why:
                refusals.append(str(why))
                # The call may have written to the state before it stopped.
                self._float = Chain(Subject.exact)
                for call in earlier:
                    self._float(call.subject, call.inputs)
            else:
                is_made_up = label not in ("", _CALIBRATION)
                self.calls.append(Call(subject, inputs, expected, earlier, label, is_made_up))
                return None
        return next(iter(refusals), None)

    def judge(self, run: Run, calls: Sequence[Call] | None = None) -> Findings:
        """Makes the calls in order, by default all of them, and stops at the first wrong one."""
        rows: dict[str, list[tuple[Call, list[OutputCheck]]]] = {}
        failing, crash = list[Call](), None
        yardsticks: dict[Any, list[Output]] = {}
        for call in progress.track(self.calls if calls is None else calls, "verifying"):
            try:
                found = self._check_call(run, call, yardsticks)
            except MissingExecutor:
                raise
            except ExecutionError as error:
                failing, crash = [*call.earlier, call], error
                break
            rows.setdefault(call.subject.method.name, []).append((call, found))
            if wrong := [each for each in found if each.problem]:
                failing = [*call.earlier, call]
                for each in wrong:
                    each.problem = f"{each.problem}{call.label and ' on '}{call.label}"
                break
        return Findings([self._summary(*each) for each in rows.items()], failing, crash)

    def _summary(self, name: str, rows: list[tuple[Call, list[OutputCheck]]]) -> Check:
        given = sum(not call.label for call, _ in rows)
        columns = zip(*(found for _, found in rows), strict=False)
        outputs = [figures.summary(column, given) for column in columns]
        made = sum(1 + len(self._pools.get(call, ())) for call, _ in rows)
        left_out = list(dict.fromkeys(self._left_out[name]))
        return Check(name, outputs, [], calls=made, left_out=left_out)

    def _check_call(
        self, run: Run, call: Call, yardsticks: dict[Any, list[Output]]
    ) -> list[OutputCheck]:
        """`yardsticks` holds the outputs of each shape's first call, which is judged in full."""
        subject, actual = call.subject, run(call.subject, call.inputs)
        if len(call.expected) != len(subject.results):
            counts = f"{len(subject.results)} outputs, but PyTorch gives {len(call.expected)}"
            return [OutputCheck(f"is one of {counts}", None, None, subject.name(0))]
        shapes = (subject, *(getattr(each, "shape", None) for each in call.inputs))
        if call.label and shapes in yardsticks:
            plain = self._outputs(call, actual, [])
            if all(map(is_as_accurate, plain, yardsticks[shapes])):
                return [figures.passed(subject.name(at), each) for at, each in enumerate(plain)]
        outputs = self._with_references(call, actual)
        found = [
            figures.of_output(subject.name(index), *pair)
            for index, pair in enumerate(
                zip(outputs, self._verdicts(run, call, outputs), strict=True)
            )
        ]
        if not any(each.unverified for each in found):
            yardsticks.setdefault(shapes, outputs)
        for problems in (self._own_rounding_problems(call), self._unrounded_problems(call)):
            for each, problem in zip(found, problems, strict=False):
                each.problem = problem or each.problem
        return found

    def _verdicts(self, run: Run, call: Call, outputs: list[Output]) -> list[compare.Verdict]:
        verdicts = list(map(judge, outputs))
        is_noisy = [each.problem and each.reference_snr_db is not None for each in verdicts]
        small = [x.expected.numel() for x, noisy in zip(outputs, is_noisy, strict=True) if noisy]
        if not small or call.is_made_up or not 0 < min(small) <= _ENOUGH_VALUES:
            return verdicts
        pooled = self._pooled(run, call, outputs, min(_ENOUGH_VALUES // min(small), _MOST_RUNS))
        rows = zip(verdicts, pooled, is_noisy, strict=True)
        return [judge(more) if noisy else old for old, more, noisy in rows]

    def _with_references(self, call: Call, actual: list[Any]) -> list[Output]:
        return self._outputs(call, actual, [replay(call) for replay in self._references])

    def _outputs(self, call: Call, actual: list[Any], references: list[list[Any]]) -> list[Output]:
        subject = call.subject
        return [
            Output(
                actual[index] if index < len(actual) else None,
                expected,
                self._needed_db,
                functools.partial(self._rounded_otherwise, _final, call, index),
                [each[index] for each in references],
                subject.step(index),
                subject.is_choice(index),
                call.is_made_up,
                subject.picked_axis(index),
                self._untying(call, index),
                self._needed_db < subject.float_db,
            )
            for index, expected in enumerate(call.expected[: len(subject.results)])
        ]

    def _rounded_otherwise(self, graph: Graph, call: Call, index: int) -> Iterable[Any]:
        """One output of the call, from each run of the graph that rounds at random."""
        return self._at_random(rounding.RandomRounding, graph, call, index)

    def _untying(self, call: Call, index: int) -> Callable[[Any], Any] | None:
        if not any(ties.may_tie(_canonical(each)) for each in self.subjects.values()):
            return None
        runs = functools.partial(self._at_random, ties.RandomTies, _canonical, call, index)
        return functools.partial(ties.in_pytorchs_order, call, index, runs)

    def _at_random(self, kind: Any, graph: Graph, call: Call, index: int) -> Iterator[Any]:
        for number in range(rounding.RUNS):
            if (kind, graph, number, call) not in self._random_runs:
                replay = Replay(lambda each, number=number: kind(graph(each), number))  # type: ignore[misc]
                # With state, one pass over all the calls is cheaper than one for each.
                for each in self.calls if self._stateful else [call]:
                    self._random_runs[kind, graph, number, each] = replay(each)
            yield self._random_runs[kind, graph, number, call][index]

    def _pooled(self, run: Run, call: Call, first: list[Output], count: int) -> list[Output]:
        """The same outputs, each stacked with those of slightly smaller inputs."""
        has_floats = any(torch.is_tensor(x) and x.is_floating_point() for x in call.inputs)
        if self._stateful or not has_floats:
            # Calls would come between those that PyTorch has made, and tokens would only repeat.
            return [dataclasses.replace(output, is_made_up=True) for output in first]
        if call not in self._pools:
            self._pools[call] = list(self._taken(call, other_inputs.jittered(call.inputs, count)))
        more = (self._with_references(c, run(c.subject, c.inputs)) for c in self._pools[call])
        return [_stacked(column) for column in zip(first, *more, strict=True)]

    def _taken(self, like: Call, candidates: Iterable[list[Any]]) -> Iterator[Call]:
        for inputs in candidates:
            try:
                yield Call(like.subject, inputs, self._float(like.subject, inputs))
            except ModelRefuses as why:
                self._left_out[like.subject.method.name].append(f"slightly smaller inputs: {why}")

    def _own_rounding_problems(self, call: Call) -> Iterator[str | None]:
        """A 16-bit model is run in fp32 for its yardstick, which must be within its rounding."""
        if any(s.method.was_widened and not s.came_quantized for s in self.subjects.values()):
            own = self._in_own_types(call)
            for output in self._in_float(call, call.expected, own, compare.FP16_DB, _in_own_types):
                problem = judge(dataclasses.replace(output, is_made_up=True)).problem
                yield problem and f"{problem}, when the model is computed in fp32"

    def _unrounded_problems(self, call: Call) -> Iterator[str | None]:
        """A wrong pass spoils the quantized reference too, and would pass for poor quantization."""
        subjects = self.subjects.values()
        if self._references or any(self._needed_db < each.float_db for each in subjects):
            came_quantized = any(each.came_quantized for each in subjects)
            pair = self._unrounded(call), self._unclamped(call) if came_quantized else call.expected
            for output in self._in_float(call, *pair, call.subject.float_db, _canonical):
                problem = judge(output).problem
                yield problem and f"{problem}, even before it is rounded"

    def _in_float(
        self, call: Call, actual: list[Any], expected: list[Any], needed_db: float, graph: Graph
    ) -> Iterator[Output]:
        """Outputs that compare two runs in PyTorch, neither of which is quantized."""
        for index, output in enumerate(self._outputs(call, actual, [])):
            others = functools.partial(self._rounded_otherwise, graph, call, index)
            yield dataclasses.replace(
                output,
                expected=expected[index],
                needed_db=needed_db,
                step=None,
                rounded_otherwise=others,
            )


def _final(subject: Subject) -> ExportedProgram:
    return subject.final


def _canonical(subject: Subject) -> ExportedProgram:
    return subject.method.pipeline.canonical


def _in_own_types(subject: Subject) -> ExportedProgram:
    return subject.in_own_types


def _others(method: LoweredMethod) -> list[tuple[str, list[list[Any]]]]:
    """Each further call's label, and some inputs of which the model may take one."""
    batches = other_inputs.calibration_batches(method.pipeline.calibration, method.example)
    like = batches[0] if batches and method.example is None else method.trial_inputs
    values = other_inputs.other_values(like) or [[like]] * (method.example is None)
    if batches and sum(map(operations, method.pipeline.canonical.graph.nodes)) > _MUCH_WORK:
        values, batches = values[:1], batches[:1]
    others = [("other values like the example's", each) for each in values]
    for each in other_inputs.other_sizes(method.source, like):
        sizes = [list(x.shape) if isinstance(x, Tensor) else x for x in each[0]]
        others.append((f"inputs of sizes {', '.join(map(str, sizes))}", each))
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
        untie=None,
    )
