"""The calibration calls that recovery works on, and how far a quantized graph is from float."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck import constants
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator, private_copy
from lowerdeck.ir.nodes import arg, is_float, is_size, leaves, shape_of
from lowerdeck.ir.opsets import HEAVY
from lowerdeck.ir.program import placeholders, results, user_outputs
from lowerdeck.ir.shapes import example_numel
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.quantize.masks import MASKED_BELOW
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.util import progress

# The inputs and the state that one call starts from, so that calls can be run in any order.
Call = list[Any]
_FEWEST_CALLS, _MOST_CALLS = 16, 256
# Of one layer's input over all calls, which are in memory together.
_MOST_VALUES = 2**24


@dataclass(frozen=True)
class Samples:
    """A step learns from `fitting`, and is judged on `held_out`."""

    fitting: list[Call]
    held_out: list[Call]

    @classmethod
    def of(cls, pipeline: Pipeline) -> "Samples":
        """The last quarter of the calls is held out. A lone call is in both parts."""
        calls = some_calls(pipeline)
        held = max(len(calls) // 4, 1)
        return cls(calls[:-held] or calls, calls[-held:])

    @property
    def calls(self) -> list[Call]:
        return self.fitting + self.held_out if self.has_enough else self.fitting

    @property
    def has_enough(self) -> bool:
        return self.held_out[0] is not self.fitting[0]

    def feed(self, run: Evaluator, editor: Editor) -> None:
        """Calibrates on the fitting calls alone, or a range that is too tight would not show."""
        with torch.no_grad():
            for call in progress.track(self.fitting, "calibrating"):
                run_call(run, editor, call)


def some_calls(pipeline: Pipeline) -> list[Call]:
    """As many as fit in memory, drawn evenly from all of the data, and in its order."""
    layers = (node for node in pipeline.canonical.graph.nodes if node.target in HEAVY)
    largest = max((example_numel(shape_of(arg(layer))) for layer in layers), default=1)
    most = min(max(_MOST_VALUES // max(largest, 1), _FEWEST_CALLS), _MOST_CALLS)
    dice, kept = random.Random(0), list[Call]()
    for count, call in enumerate(_calls(pipeline), 1):
        if count > most and (dropped := dice.randrange(count)) < most:
            del kept[dropped]
        kept += [call] * (len(kept) < most)
    return kept


def _calls(pipeline: Pipeline) -> Iterator[Call]:
    program, calibration = pipeline.canonical, pipeline.calibration
    fixed, call = Editor(program).constants, list[Any]()

    def record(node: Node, value: Any) -> None:
        if node.op == "placeholder" and node not in fixed:
            call.append(private_copy(value))

    run = Evaluator(program, record)
    run.sharing = calibration.sharing
    for inputs in calibration.stream():
        if constants.mutated_targets(program):
            call = []
            run(inputs)
        else:
            call = list(map(private_copy, inputs))
        yield call


def arguments(editor: Editor, call: Call) -> dict[Node, Any]:
    """The value of each placeholder."""
    given, fixed = iter(call), editor.constants
    return {n: fixed[n] if n in fixed else next(given) for n in placeholders(editor.graph)}


def run_call(run: Evaluator, editor: Editor, call: Call) -> list[Any]:
    return leaves(run.run(*arguments(editor, call).values(), enable_io_processing=False))


def judged_values(editor: Editor) -> list[Node]:
    """The outputs, or what they are picked from where an `argmax` or a threshold comes last.

    A pick is either right or wholly wrong, which says little about a small gain.
    """
    everything = results(editor.graph)
    returned = [x for x in user_outputs(editor.program, everything) if isinstance(x, Node)]
    early = set[Node]()
    for node in reversed(editor.graph.nodes):
        if ops.plain_op(node.target) in HEAVY or not early.isdisjoint(node.users):
            early.add(node)
    picked = set[Node]()
    for node in editor.graph.nodes:
        sources = [s for s in node.all_input_nodes if s not in editor.constants]
        picks = not (is_float(node) or is_size(node)) and any(map(is_float, sources))
        if node not in early and (picks or not picked.isdisjoint(sources)):
            picked.add(node)
    found = dict.fromkeys(returned or everything)
    for node in reversed(editor.graph.nodes):
        if node in found and node in picked:
            found |= dict.fromkeys(node.all_input_nodes)
    return [n for n in found if is_float(n) and n not in picked and n.op == "call_function"]


def real_part(values: Tensor) -> Tensor:
    """Which entries are numbers to compare, and not a mask's."""
    return values.isfinite() & (values > MASKED_BELOW)


class Judge:
    """Gives the signal-to-noise ratio of a final graph's outputs, each counting alike."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls, self._exact = calls, list[list[Tensor]]()

    def quality_db(self, final: Editor) -> float:
        watched = judged_values(final)

        def run(kind: type[Evaluator], call: Call) -> list[Tensor]:
            return list(values_of(kind, final, call, watched).values())

        # Only outputs are sure to be the same in each graph.
        if not (self._exact and set(watched) <= set(results(final.graph))):
            self._exact = [run(UnroundedRun, call) for call in self._calls]
        noise, signal = torch.zeros(2, len(watched), dtype=torch.float64)
        for call, expected in zip(self._calls, self._exact, strict=True):
            for at, (rough, exact) in enumerate(zip(run(Evaluator, call), expected, strict=True)):
                real = real_part(exact)
                error = rough - exact if rough.shape == exact.shape else exact
                noise[at] += _length(error.where(real, 0).nan_to_num_())
                signal[at] += _length(exact.where(real, 0))
        ratio = (noise / signal)[signal > 0].square().mean().nan_to_num(0).item()
        return -10 * math.log10(ratio) if ratio else math.inf


def _length(values: Tensor) -> Tensor:
    """Of all rows, added up. In a sum of squares, a few tokens that flip by chance would decide."""
    rows = values.flatten(2) if values.ndim > 3 else torch.atleast_1d(values)
    return torch.linalg.vector_norm(rows, dim=-1, dtype=torch.double).sum()


@torch.no_grad()
def values_of(
    kind: type[Evaluator], editor: Editor, call: Call, nodes: Sequence[Node]
) -> dict[Node, Tensor]:
    run = kind(editor.program)
    for spent in run.user_to_last_uses.values():
        spent[:] = [node for node in spent if node not in nodes]
    run_call(run, editor, call)
    return {node: run.env[node] for node in nodes}
