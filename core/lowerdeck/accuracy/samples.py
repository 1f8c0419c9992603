"""The calibration calls that accuracy work uses, split into those to fit on and to judge on."""

import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck import constants
from lowerdeck.accuracy.comparison import Comparison
from lowerdeck.accuracy.runs import Call, Cropped, run_call
from lowerdeck.formats.half import largest_finite
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator, private_copy
from lowerdeck.ir.nodes import arg, shape_of
from lowerdeck.ir.opsets import HEAVY
from lowerdeck.ir.program import user_inputs
from lowerdeck.ir.shapes import example_numel
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.util import progress

_FEWEST_CALLS, _MOST_CALLS = 16, 256
# Of one layer's input, or of the state, over all calls, which are in memory together.
_MOST_VALUES = 2**24


@dataclass(frozen=True)
class Samples:
    """A step learns from `fitting`, and is judged on `held_out`."""

    fitting: list[Call]
    held_out: list[Call]

    @classmethod
    def of(cls, pipeline: Pipeline) -> "Samples":
        """Holds out the last quarter of the calls. A lone call is in both parts."""
        calls = _some_calls(pipeline)
        held = max(len(calls) // 4, 1)
        # The program's ranges will cover the call with the largest values, so it is not held out.
        if (largest := max(range(len(calls)), key=lambda at: _peak(calls[at]))) >= len(
            calls
        ) - held:
            calls.insert(0, calls.pop(largest))
        return cls(calls[:-held] or calls, calls[-held:])

    @functools.cached_property
    def comparison(self) -> Comparison:
        return Comparison(self.held_out)

    @property
    def calls(self) -> list[Call]:
        return self.fitting + self.held_out if self.has_enough else self.fitting

    @property
    def has_enough(self) -> bool:
        return self.held_out[0] is not self.fitting[0]

    @property
    def are_apart(self) -> bool:
        """Whether some held-out call is not also among the others."""
        return not all(any(_equal(a, b) for b in self.fitting) for a in self.held_out)

    def feed(self, run: Evaluator, editor: Editor) -> None:
        """Calibrates on the fitting calls alone, or a range that is too tight would not show."""
        with torch.no_grad():
            for call in progress.track(self.fitting, "calibrating"):
                run_call(run, editor, call, every_row=False)


def _some_calls(pipeline: Pipeline) -> list[Call]:
    """As many as fit in memory, drawn evenly from all of the data, and in its order."""
    layers = (node for node in pipeline.canonical.graph.nodes if node.target in HEAVY)
    largest = max((example_numel(shape_of(arg(layer))) for layer in layers), default=1)
    dice, kept, most = random.Random(0), list[Call](), 0
    for count, call in enumerate(_calls(pipeline), 1):
        size = max(largest, sum(each.numel() for each in _tensors(call)), 1)
        most = min(most or _MOST_CALLS, max(_MOST_VALUES // size, _FEWEST_CALLS))
        if len(kept) >= most and (dropped := dice.randrange(count)) < len(kept):
            del kept[dropped]
            kept.append(call)
        elif len(kept) < most:
            kept.append(call)
    return kept


def _calls(pipeline: Pipeline) -> Iterator[Call]:
    program, calibration = pipeline.canonical, pipeline.calibration
    fixed, given, call = Editor(program).constants, set(user_inputs(program)), list[Any]()

    def record(node: Node, value: Any) -> None:
        if node.op == "placeholder" and node not in fixed:
            call.append(private_copy(value) if node in given else Cropped.of(value))

    run = Evaluator(program, record)
    run.sharing = calibration.sharing
    for inputs in calibration.stream():
        if constants.mutated_targets(program):
            call = []
            run(inputs)
        else:
            call = list(map(private_copy, inputs))
        yield call


def _tensors(call: Call) -> list[Tensor]:
    values = (each.data if isinstance(each, Cropped) else each for each in call)
    return [each for each in values if isinstance(each, Tensor)]


def _peak(call: Call) -> float:
    return max((largest_finite(x) for x in _tensors(call) if x.is_floating_point()), default=0)


def _equal(first: Call, second: Call) -> bool:
    return all(map(torch.equal, _tensors(first), _tensors(second)))
