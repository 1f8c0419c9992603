"""Plans, verifies and repairs our part of a program that ExecuTorch's own flow will emit."""

import contextlib
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.driver.loop import settle
from lowerdeck.driver.rejections import exclude_parts_that_do_not_run, exclude_what_does_not_compile
from lowerdeck.driver.repair import repair
from lowerdeck.errors import LoweringError
from lowerdeck.formats.targets import Targets
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator, ModelRefuses, as_refusal, private_copy
from lowerdeck.ir.guards import Guards
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.program import copy_program
from lowerdeck.ir.signature import example_inputs
from lowerdeck.passes.managing.stages import StageRunner
from lowerdeck.pipeline.host.kernels import Host
from lowerdeck.pipeline.method import LoweredMethod, Methods
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.pipeline.sequence import canonicalize
from lowerdeck.quantize.calibration import Calibration, Statistics
from lowerdeck.quantize.islands import in_integers
from lowerdeck.report import Check
from lowerdeck.target import Target
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify.verification import verify


class _Unscaled(LoweringError):
    """These ops make or read a value that the model has no scale for."""

    def __init__(self, value: Node, ops: set[str]) -> None:
        super().__init__(f"the model has no scale for {origin_of(value)}", "quantize")
        self.ops = ops


class _NoData(Calibration):
    """The calibration of a model that brings its own scales, since this flow has no data."""

    def statistics(
        self, editor: Editor, nodes: Collection[Node], mask_carriers: Collection[Node]
    ) -> dict[Node, Statistics]:
        if not (computed := [node for node in nodes if node not in editor.constants]):
            return super().statistics(editor, nodes, mask_carriers)
        ops = (op for node in computed for op in ([node] if in_integers(node) else node.users))
        raise _Unscaled(computed[0], {origin_of(op).name for op in ops if in_integers(op)})


def placed(
    source: ExportedProgram,
    example: list[Any] | None,
    target: Target,
    host: Host,
    last_pass: Callable[[Editor], None] | None = None,
) -> LoweredMethod:
    """A program as a method that has its final graph. Ops that have no scales stay float."""
    targets, data = Targets(target), _NoData(source, None, None, "minmax")
    canonical = canonicalize(copy_program(source), targets, host, StageRunner())
    pipeline = Pipeline("forward", canonical, targets, host, data, last_pass=last_pass)
    method = LoweredMethod(
        source, example, pipeline, lambda _: copy_program(source), Guards(source)
    )
    return settle(_with_final_graph, {method.name: method})


def _with_final_graph(methods: Methods) -> LoweredMethod:
    (method,) = methods.values()
    try:
        _ = method.pipeline.final
    except _Unscaled as unscaled:
        if unscaled.ops <= method.decisions.in_float:
            raise
        method.revise(in_float=method.decisions.in_float | unscaled.ops)
    return method


def compiled(
    method: LoweredMethod, checking: "Checking | None"
) -> tuple[LoweredMethod, list[Check]]:
    """The method with a plan that compiles and, with `checking`, computes what its source does."""

    def attempt(methods: Methods) -> tuple[LoweredMethod, list[Check]]:
        method = _with_final_graph(methods)
        exclude_what_does_not_compile(methods)
        if method.pipeline.targets.main.trial_run:
            exclude_parts_that_do_not_run(method)
        if checking is None:
            return method, []
        repair(found := verify(methods, load=None), Stopwatch(), checking.sets_fences)
        found.require_right()
        return method, found.checks

    return settle(attempt, {method.name: method})


@dataclass
class Checking:
    """How to check parts of their program, which is `whole`."""

    whole: ExportedProgram
    sets_fences: bool = True  # A fence changes a delegate's tensors, which a claim cannot do.

    @functools.cached_property
    def values(self) -> dict[Node, Any]:
        """Each node's value on the program's example. Empty if it has none that PyTorch takes."""
        values, example = dict[Node, Any](), example_inputs(self.whole)
        run = Evaluator(self.whole, lambda node, x: values.update({node: private_copy(x)}))
        run.around_model = as_refusal
        with contextlib.suppress(ModelRefuses):
            if example is not None:
                run(example)
                return values
        return {}
