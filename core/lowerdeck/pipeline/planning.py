"""Carries one method from an exported program to scheduled host ops and compiled partitions."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch.export import ExportedProgram

from lowerdeck.formats.targets import Targets
from lowerdeck.frontend.selectors import selected
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.marks import EXACT, mark
from lowerdeck.ir.nesting import nest_regions
from lowerdeck.ir.program import copy_program
from lowerdeck.ir.treatments import suggest_precision, treat
from lowerdeck.passes.canonical.first_rows import split_first_rows
from lowerdeck.passes.managing.manager import OwnPass
from lowerdeck.passes.managing.stages import StageRunner
from lowerdeck.pipeline.compiling import compile_partition
from lowerdeck.pipeline.decisions import Decisions
from lowerdeck.pipeline.host.budget import fit_in
from lowerdeck.pipeline.host.graph import Describe, Emitter
from lowerdeck.pipeline.host.kernels import Host
from lowerdeck.pipeline.host.ordering import order_for_least_memory
from lowerdeck.pipeline.legalize import Legalizer
from lowerdeck.pipeline.partition import schedule, with_barrier
from lowerdeck.pipeline.plan import Plan
from lowerdeck.pipeline.sequence import canonicalize, placing
from lowerdeck.pte import calls, notes
from lowerdeck.quantize.boundary import integer_boundary
from lowerdeck.quantize.calibration import Calibration
from lowerdeck.quantize.tuning import Tuning
from lowerdeck.target import Delegate, Partition

# The decisions that change neither the final graph nor its compiled partitions.
_LATE = {"barriers", "float_state", "faults", "recovery", "accuracy"}


@dataclass(frozen=True, eq=False)
class Pipeline:
    """One method's plan, as a function of its canonical graph and its decisions."""

    method: str
    canonical: ExportedProgram
    targets: Targets
    host: Host
    calibration: Calibration
    stages: StageRunner = field(default_factory=StageRunner)
    decisions: Decisions = field(default_factory=Decisions)
    last_pass: Callable[[Editor], None] | None = None

    def revised(self, **changes: Any) -> "Pipeline":
        """A copy with other decisions. Barriers last only as long as the graph that they are in."""
        changes = {k: v for k, v in changes.items() if not _is_same(v, getattr(self.decisions, k))}
        is_late = changes.keys() <= {*_LATE, "room"}
        changes = changes if is_late else {"barriers": (), **changes}
        revised = replace(self, decisions=replace(self.decisions, **changes))
        kept = (
            vars(self).keys() & {"final", *["_compiled"] * ("room" not in changes)}
            if is_late
            else ()
        )
        vars(revised).update({name: vars(self)[name] for name in kept})
        return revised

    def calibrated_by(self, calibration: Calibration) -> "Pipeline":
        """A copy with other data, which keeps a final graph that has needed no ranges."""
        copy = replace(self, calibration=calibration)
        if "final" in vars(self) and not self.calibration.seen:
            vars(copy)["final"] = self.final
        return copy

    def rewritten(self, each: OwnPass) -> "Pipeline":
        """A copy whose canonical graph has been through one more pass, and is not calibrated."""
        editor = Editor(copy_program(self.canonical))
        self.stages.run("canonicalize", [each], editor)
        revised = self.revised(rewrites=(*self.decisions.rewrites, each))
        return replace(revised, canonical=editor.finish(), calibration=self.calibration.afresh())

    def restarted(self, program: ExportedProgram, stages: StageRunner) -> "Pipeline":
        """The same for another working copy."""
        for selector, name in self.decisions.formats.items():
            for node in selected(program, selector):
                suggest_precision(node, name)
        canonical = canonicalize(program, self.targets, self.host, stages, self.decisions.rewrites)
        return replace(self, canonical=canonical, stages=stages)

    @functools.cached_property
    def final(self) -> Editor:
        """A copy of the canonical graph with every op placed, laid out and quantized."""
        editor, decisions = Editor(copy_program(self.canonical)), self.decisions
        for node in editor.graph.nodes:
            if origin := node.meta.get("origin"):
                chosen = decisions.precision.get(origin.selector)
                if chosen := "float" if origin.name in decisions.in_float else chosen:
                    treat(node, precision=chosen)
                if origin.name in decisions.exact:
                    mark(node, EXACT)
        split_first_rows(editor, decisions.precision)
        legalizer = Legalizer(editor, self.targets, self.host, decisions.excluded)
        for stage, passes in placing(legalizer, self.calibration, decisions.tuning).items():
            self.stages.run(stage, passes, editor)
        if self.last_pass:
            self.last_pass(editor)
        return editor

    @functools.cached_property
    def _compiled(self) -> Plan:
        editor, targets, stage = self.final, self.targets, self.stages.stopwatch.stage
        with stage("partition"):
            editor.finish()
            steps = schedule(editor, targets, self.method)
        with stage("compile"):
            partitions = {i: step for i, step in enumerate(steps) if isinstance(step, Partition)}
            delegates = {at: self._compile(part) for at, part in partitions.items()}
        return Plan(editor, steps, delegates)

    @functools.cached_property
    def plan(self) -> Plan:
        """Raises `Rejected` for ops that were placed on a target and do not compile."""
        plan, editor, targets = self._compiled, self.final, self.targets
        for barrier in self.decisions.barriers:
            whole, index = next(
                (part, index)
                for part, _ in plan.compiled()
                for index, op in enumerate(part.ops)
                if op.node.name == barrier.node
            )
            parts = with_barrier(editor, targets, whole, index, barrier.cuts)
            plan = plan.replacing(whole, [(part, self._compile(part)) for part in parts])
        if targets.main.integer_io:
            return replace(plan, boundary=integer_boundary(editor, self.decisions.float_state))
        return plan

    def _compile(self, partition: Partition) -> Delegate:
        partition.room = self.decisions.room
        return compile_partition(self.final, self.targets, partition)

    def emit(
        self, plan: Plan, describe: Describe | None = None, pins_draws: bool = False
    ) -> ExportedProgram:
        emitter = Emitter(plan.editor, plan.boundary, pins_draws)
        program = emitter.build(plan.steps, plan.delegates, describe)
        if not plan.editor.dynamic:
            self._save_memory(program)
        program = nest_regions(program)
        program.graph_module.meta[calls.LACKS_COPY] = "aten::copy_" not in self.host
        program.graph_module.meta[notes.INTEGER_IO] = plan.boundary.note(plan.editor.program)
        return program

    def _save_memory(self, program: ExportedProgram) -> None:
        traits = [each.kernel_traits for each in self.targets]
        in_place = {op for each in traits if each.works_in_place for op in each.elementwise}
        for node in (each for each in program.graph.nodes if each.target in in_place):
            node.meta[calls.IN_PLACE] = True
        order_for_least_memory(program)
        if self.targets.main.max_sram:
            room = sys.maxsize if self.decisions.room is None else self.decisions.room
            program.graph_module.meta[calls.PEAK] = fit_in(program, room, traits[0])


def _is_same(new: Any, old: Any) -> bool:
    """A tuning holds tensors, which do not compare, so its entries count by their identity."""
    if not isinstance(new, Tuning):
        return new == old
    pairs = zip(vars(new).values(), vars(old).values(), strict=True)
    return all(a is b or not (a or b) for a, b in pairs)
