"""Runs an emitted method against PyTorch."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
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
from lowerdeck.ir.nodes import arg, is_tensor, shape_of
from lowerdeck.ir.program import results, user_inputs, user_outputs
from lowerdeck.ir.shapes import example_size
from lowerdeck.passes.checks import float_bar
from lowerdeck.quantize import pt2e
from lowerdeck.quantize.loss import layer_losses
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.report import Check, LayerLoss, OutputCheck
from lowerdeck.util import compare

Run = Callable[[Sequence[Any]], list[Any]]
POOR_QUANTIZATION_DB = 20.0
_LAYERS_SHOWN = 5
# The noise in a handful of numbers is too uneven to judge to 3 dB, so more inputs are pooled.
_ENOUGH_VALUES, _MOST_RUNS, _JITTER = 1000, 64, 0.02


@dataclass
class _Outputs:
    actual: list[Any]
    expected: list[Any]
    references: list[list[Any]]


class Verifier:
    """`source` is the user's program, `final` the graph that was emitted, and `run` the result."""

    def __init__(
        self, method: str, source: ExportedProgram, final: ExportedProgram, run: Run
    ) -> None:
        self._method, self._source, self._final, self._run = method, source, final, run
        nodes = list(final.graph.nodes)
        came_quantized = pt2e.came_quantized(source)
        rounds = any(n.target in (ops.FAKE_QUANTIZE, *placement.ATTACHED) for n in nodes)
        self._float = Evaluator(pt2e.without_rounding(source))
        references = [final, source] if came_quantized else [final] if rounds else []
        self._references = [Evaluator(program) for program in references]
        schemes = {placement.scheme_of(n) for n in nodes if placement.on_target(n)}
        self._needed_db = min([float_bar(final), *(scheme.needed_db for scheme in schemes)])
        self.failing_inputs: Sequence[Any] | None = None
        self._steps = [_step(result) for result in user_outputs(final, results(final.graph))]

    def check(self, inputs: Sequence[Any], vary_sizes: bool) -> Check:
        # A second call shows whether the first one's state was kept.
        cases = [inputs] * (2 if constants.mutated_targets(self._final) else 1)
        cases += self._smaller(inputs) if vary_sizes else []
        verdicts = [self._judge(case) for case in cases]
        for case, found in zip(cases, verdicts, strict=True):
            if self.failing_inputs is None and any(verdict.problem for verdict in found):
                self.failing_inputs = case
        worst = [
            min(each, key=lambda v: (v.problem is None, v.snr_db or 0))
            for each in zip(*verdicts, strict=True)
        ]
        losses = []
        if self._references:
            losses = layer_losses(self._final, inputs)[:_LAYERS_SHOWN]
            for index, problem in enumerate(self._problems_before_rounding(inputs)):
                if problem:
                    self.failing_inputs = inputs
                    worst[index] = dataclasses.replace(worst[index], problem=problem)
        return Check(
            self._method,
            [OutputCheck(v.problem, v.snr_db, v.reference_snr_db) for v in worst],
            [LayerLoss(origin.op, origin.module, origin.source, ratio) for origin, ratio in losses],
        )

    def _problems_before_rounding(self, inputs: Sequence[Any]) -> Iterator[str | None]:
        """A wrong pass spoils the quantized reference too, and would pass for poor quantization."""
        expected = Evaluator(pt2e.without_rounding(self._source, saturating=False))(inputs)
        unrounded = UnroundedRun(pt2e.without_rounding(self._final))(inputs)
        for actual, wanted in zip(unrounded, expected, strict=True):
            problem = compare.judge_float(actual, wanted, float_bar(self._final)).problem
            yield problem and f"{problem}, even before it is quantized"

    def _outputs(self, inputs: Sequence[Any]) -> _Outputs:
        try:
            expected = self._float(inputs)
        except Exception as error:
            raise InputError(
                f"PyTorch cannot run the model on these inputs: {first_line(error)}"
            ) from error
        return _Outputs(self._run(inputs), expected, [run(inputs) for run in self._references])

    def _judge(self, inputs: Sequence[Any]) -> list[compare.Verdict]:
        runs = [self._outputs(inputs)]
        verdicts = self._verdicts(runs)
        failed = [x for x, v in zip(runs[0].expected, verdicts, strict=True) if v.problem]
        if (
            self._references
            and failed
            and not any(map(compare.form_problem, runs[0].actual, runs[0].expected))
        ):
            count = min(_ENOUGH_VALUES // max(min(x.numel() for x in failed), 1), _MOST_RUNS)
            runs += [self._outputs(case) for case in _jittered(inputs, count)]
            pooled = self._verdicts(runs)
            verdicts = [
                new if old.problem else old for old, new in zip(verdicts, pooled, strict=True)
            ]
        return verdicts

    def _verdicts(self, runs: list[_Outputs]) -> list[compare.Verdict]:
        actual, expected = _pooled([r.actual for r in runs]), _pooled([r.expected for r in runs])
        if not self._references:
            return [
                compare.judge_float(a, e, self._needed_db)
                for a, e in zip(actual, expected, strict=True)
            ]
        references = [_pooled(each) for each in zip(*(r.references for r in runs), strict=True)]
        return [
            compare.judge_quantized(a, e, others, step, self._needed_db)
            for a, e, step, *others in zip(actual, expected, self._steps, *references, strict=True)
        ]

    def _smaller(self, inputs: Sequence[Any]) -> list[list[Any]]:
        """The same inputs cut down in their dynamic dimensions, if the model takes those."""
        smaller, changed = list(inputs), False
        for position, node in enumerate(user_inputs(self._source)):
            for dim, size in enumerate(shape_of(node) if is_tensor(node) else ()):
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                    length = int(size.node.expr.subs(_lesser_sizes(size)))
                    changed |= length < example_size(size)
                    smaller[position] = smaller[position].narrow(
                        dim, 0, min(length, example_size(size))
                    )
        try:
            return [smaller] if changed and Evaluator(self._source)(smaller) else []
        except (RuntimeError, IndexError, AssertionError):
            return []


def _lesser_sizes(size: torch.SymInt) -> dict[Any, int]:
    environment = size.node.shape_env
    assert environment is not None
    return {
        symbol: max(
            int(environment.var_to_range[symbol].lower),
            int(environment.backed_var_to_val[symbol]) // 2,
            2,
        )
        for symbol in size.node.expr.free_symbols
    }


def _step(result: Any) -> float | None:
    grid = (
        encoding_of(arg(result))
        if isinstance(result, Node) and result.target is ops.DEQUANTIZE
        else None
    )
    return grid.scale if grid else None


def _pooled(runs: Sequence[list[Any]]) -> list[Any]:
    if len(runs) == 1:
        return runs[0]
    columns = zip(*runs, strict=True)
    return [
        torch.cat([x.reshape(-1) for x in c]) if isinstance(c[0], Tensor) else c[0] for c in columns
    ]


def _jittered(inputs: Sequence[Any], count: int) -> Iterator[list[Any]]:
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        yield [
            x * (1 - _JITTER * torch.rand(x.shape, generator=generator)).to(x.dtype)
            if isinstance(x, Tensor) and x.is_floating_point()
            else x
            for x in inputs
        ]
