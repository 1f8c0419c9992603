"""Runs an emitted method against PyTorch, on the example and on other inputs like it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck import constants
from lowerdeck.errors import InputError, first_line
from lowerdeck.formats import placement
from lowerdeck.formats.encodings import encoding_of
from lowerdeck.ir import ops
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.marks import CHOOSES, is_marked
from lowerdeck.ir.nodes import arg, aten, is_float
from lowerdeck.ir.program import results, user_inputs, user_outputs, written_inputs
from lowerdeck.passes.checks import float_bar
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.quantize import pt2e
from lowerdeck.quantize.loss import layer_losses
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.report import Check, LayerLoss, OutputCheck
from lowerdeck.util import compare
from lowerdeck.verify import figures, other_inputs, rounding
from lowerdeck.verify.judgement import Output, judge

# Gives a call's outputs, and then the inputs that it wrote to.
Run = Callable[[Sequence[Any]], list[Any]]
_LAYERS_SHOWN = 5
_CALIBRATION = "a calibration batch"
# The noise in a handful of numbers is too uneven to judge to 3 dB, so more inputs are pooled.
_ENOUGH_VALUES, _MOST_RUNS = 1000, 64
_CHOOSING = (
    aten.argmax.default,
    aten.argmin.default,
    aten.topk.default,
    aten.max.dim,
    aten.min.dim,
)


@dataclass
class Call:
    inputs: Sequence[Any]
    expected: list[Any]
    # Empty for the example, and for inputs that the user gave.
    label: str = ""

    @property
    def is_made_up(self) -> bool:
        return self.label not in ("", _CALIBRATION)


class Verifier:
    """The calls are made in order on one loaded program, so that its state is checked too."""

    def __init__(self, method: LoweredMethod, run: Run) -> None:
        self._method, self._run = method, run
        self._source, self._final = source, final = method.source, method.plan.editor.program
        self._written, self._stateful = written_inputs(final), _has_state(final)
        self._came_quantized, nodes = pt2e.came_quantized(source), list(final.graph.nodes)
        rounds = any(n.target in (ops.FAKE_QUANTIZE, *placement.ATTACHED) for n in nodes)
        self._references: list[Any] = [Evaluator(final)] if rounds or self._came_quantized else []
        self._references += [method.pytorch()] if self._came_quantized else []
        schemes = {placement.scheme_of(n) for n in nodes if placement.on_target(n)}
        self._needed_db = min([float_bar(final), *(scheme.needed_db for scheme in schemes)])
        returned = results(final.graph)
        self._results = user_outputs(final, returned) + [None] * len(self._written)
        self._made: list[Sequence[Any]] = []
        self._float = self._new_float_run()
        # The first wrong call, after the earlier ones if they matter.
        self.failing_calls: list[Call] = []

    def check(self, inputs: Sequence[Any], vary: bool) -> Check:
        """With `vary`, other inputs like these are tried too."""
        check = self._check_calls(self.calls(inputs, vary))
        losses = layer_losses(self._final, inputs)[:_LAYERS_SHOWN] if self._references else []
        check.worst_layers = [LayerLoss(o.op, o.module, o.source, ratio) for o, ratio in losses]
        return check

    def problem(self, calls: list[Call]) -> str | None:
        """What is wrong in these calls, which another verifier of the same method may have made."""
        wrong = (each for each in self._check_calls(calls).outputs if each.problem)
        return next((f"{each.name} {each.problem}" for each in wrong if self.failing_calls), None)

    def _check_calls(self, calls: list[Call]) -> Check:
        rounds = self._references or self._needed_db < float_bar(self._final)
        unrounded = self._unrounded_problems(calls) if rounds else None
        checks: list[list[OutputCheck]] = []
        for position, call in enumerate(calls):
            found = self._check_call(call)
            for each, problem in zip(found, unrounded[position] if unrounded else (), strict=False):
                each.problem = problem or each.problem
            checks.append(found)
            if wrong := [each for each in found if each.problem]:
                self.failing_calls = calls[0 if self._stateful else position : position + 1]
                for each in wrong:
                    each.problem = f"{each.problem}{call.label and ' on '}{call.label}"
                break
        given = sum(not call.label for call in calls)
        return Check(
            self._method.pipeline.method,
            [figures.summary(column, given) for column in zip(*checks, strict=True)],
            [],
            calls=len(self._made),
        )

    def calls(self, inputs: Sequence[Any], vary: bool) -> list[Call]:
        """PyTorch goes first, since it says which of the made-up inputs the model takes at all."""
        calls = []
        # A second call shows whether the first one's state was kept.
        for _ in range(1 + self._stateful):
            try:
                calls.append(Call(inputs, self._outputs_of(self._float, inputs)))
            except Exception as error:
                raise InputError(
                    f"PyTorch cannot run the model on these inputs: {first_line(error)}"
                ) from error
        for label, candidates in self._others(inputs) if vary else ():
            for candidate in candidates:
                try:
                    calls.append(Call(candidate, self._outputs_of(self._float, candidate), label))
                    break
                except Exception:  # The model's own code refuses them, in whatever way it likes.
                    self._float = self._new_float_run()
                    for call in calls if self._stateful else ():
                        self._float(call.inputs)
        return calls

    def _others(self, inputs: Sequence[Any]) -> list[tuple[str, list[list[Any]]]]:
        values = other_inputs.other_values(self._source, inputs)
        others = [("other values like the example's", each) for each in values]
        for each in other_inputs.other_sizes(self._source, inputs):
            sizes = [list(x.shape) if isinstance(x, Tensor) else x for x in each[0]]
            others.append((f"inputs of sizes {', '.join(map(str, sizes))}", each))
        batches = other_inputs.calibration_batches(self._method.pipeline.calibration, inputs)
        others += [(_CALIBRATION, [batch]) for batch in batches]
        allowed = self._method.guards.broken_by
        return [(label, [c for c in each if allowed(c) is None]) for label, each in others]

    def _new_float_run(self) -> Any:
        if self._came_quantized:
            return Evaluator(pt2e.without_rounding(self._source))
        return self._method.pytorch()

    def _outputs_of(self, run: Any, inputs: Sequence[Any]) -> list[Any]:
        return run(inputs) + [run.inputs_after[position] for position in self._written]

    def _check_call(self, call: Call) -> list[OutputCheck]:
        outputs = self._make(call)
        if len(outputs) != len(self._results):
            problem = f"is one of {len(self._results)} outputs, but PyTorch gives {len(outputs)}"
            return [OutputCheck(problem, None, None, self._name(0))]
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
            figures.of_output(self._name(index), output, verdict)
            for index, (output, verdict) in enumerate(zip(outputs, verdicts, strict=True))
        ]

    def _make(self, call: Call) -> list[Output]:
        self._made.append(call.inputs)
        actual = self._run(call.inputs)
        references = [self._outputs_of(run, call.inputs) for run in self._references]
        others = self._rounded_otherwise(self._final, self._made)
        return [
            Output(
                actual[index] if index < len(actual) else None,
                expected,
                self._needed_db,
                functools.partial(others, index),
                [each[index] for each in references],
                _step(result),
                _is_choice(result),
                call.is_made_up,
            )
            for index, expected in enumerate(call.expected)
            for result in self._results[index : index + 1] or [None]
        ]

    def _rounded_otherwise(
        self, program: ExportedProgram, calls: Sequence[Sequence[Any]]
    ) -> Callable[[int], list[Any]]:
        """A function that gives one output of the last call, from each randomly rounded run."""
        calls = list(calls if self._stateful else calls[-1:])

        @functools.cache
        def runs() -> list[list[Any]]:
            evaluators = (rounding.RandomRounding(program, run) for run in range(rounding.RUNS))
            return [[self._outputs_of(each, inputs) for inputs in calls][-1] for each in evaluators]

        return lambda index: [outputs[index] for outputs in runs()]

    def _pooled(self, call: Call, first: list[Output], count: int) -> list[Output]:
        """The same outputs, each stacked with those of slightly smaller inputs."""
        if self._stateful:
            # These calls would come between those that PyTorch has already made.
            return [dataclasses.replace(output, is_made_up=True) for output in first]
        more = other_inputs.jittered(self._source, call.inputs, count)
        runs = [first, *(self._make(Call(x, self._outputs_of(self._float, x))) for x in more)]
        return [_stacked(column) for column in zip(*runs, strict=True)]

    def _unrounded_problems(self, calls: list[Call]) -> list[list[str | None]]:
        """A wrong pass spoils the quantized reference too, and would pass for poor quantization."""
        unrounded, found = UnroundedRun(pt2e.without_rounding(self._final)), []
        unclamped = Evaluator(pt2e.without_rounding(self._source, saturating=False))
        for position, call in enumerate(calls):
            actual = self._outputs_of(unrounded, call.inputs)
            expected = call.expected
            expected = (
                self._outputs_of(unclamped, call.inputs) if self._came_quantized else expected
            )
            so_far = [each.inputs for each in calls[: position + 1]]
            others = self._rounded_otherwise(self._method.pipeline.canonical, so_far)
            outputs = [
                Output(
                    mine,
                    theirs,
                    float_bar(self._final),
                    functools.partial(others, index),
                    is_choice=_is_choice(self._results[index]),
                    is_made_up=call.is_made_up,
                )
                for index, (mine, theirs) in enumerate(zip(actual, expected, strict=False))
            ]
            problems = (judge(output).problem for output in outputs)
            found.append([each and f"{each}, even before it is rounded" for each in problems])
        return found

    def _name(self, index: int) -> str:
        extra = index - len(self._results) + len(self._written)
        if extra < 0:
            return f"output {index}"
        return f"input {user_inputs(self._source)[self._written[extra]].name}"


def _has_state(program: ExportedProgram) -> bool:
    return len(constants.mutated_targets(program)) > len(written_inputs(program))


def _step(result: Any) -> float | None:
    is_converted = isinstance(result, Node) and result.target is ops.DEQUANTIZE
    grid = encoding_of(arg(result)) if is_converted else None
    return grid.scale if grid else None


def _is_choice(result: Any) -> bool:
    """Whether an integer result is made from positions, such as `argmax` gives."""
    stack, seen = [result] if isinstance(result, Node) else [], set[Node]()
    while stack:
        node = stack.pop()
        if node.target in _CHOOSING or is_marked(node, CHOOSES):
            return True
        if node not in seen and not is_float(node):
            seen.add(node)
            stack += node.all_input_nodes
    return False


def _stacked(column: Sequence[Output]) -> Output:
    first = column[0]
    is_even = isinstance(first.expected, Tensor) and not any(
        compare.form_problem(x, first.expected)
        for each in column
        for x in (each.actual, each.expected, *each.references)
    )
    if not is_even:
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
