"""Carries one method from an exported program to scheduled host ops and compiled partitions."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from lowerdeck.errors import LoweringError
from lowerdeck.formats.targets import Targets
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import leaves
from lowerdeck.ir.origin import record_origins
from lowerdeck.ir.program import copy_program, flat_program
from lowerdeck.passes.attention import take_attention_apart
from lowerdeck.passes.canonical import to_canonical_form
from lowerdeck.passes.checks import Numerics
from lowerdeck.passes.manager import OwnPass
from lowerdeck.pipeline.compiling import Prove, compile_partition
from lowerdeck.pipeline.driver import Driver
from lowerdeck.pipeline.emit import Describe, Emitter
from lowerdeck.pipeline.host import Host
from lowerdeck.pipeline.legalize import Exclusions, Legalizer
from lowerdeck.pipeline.partition import Step, schedule
from lowerdeck.pipeline.sequence import canonicalizing, placing
from lowerdeck.pte import calls, notes
from lowerdeck.quantize.boundary import Boundary, integer_boundary
from lowerdeck.quantize.calibration import Calibration
from lowerdeck.quantize.energies import widen_energies
from lowerdeck.quantize.tuning import Tuning
from lowerdeck.report import RecoveryStep, Repair
from lowerdeck.target import Delegate, Partition, Rejected


@dataclass
class Plan:
    """A method's final graph, and how it is to be run."""

    editor: Editor
    steps: list[Step]
    delegates: dict[int, Delegate]  # by position in `steps`
    boundary: Boundary = field(default_factory=Boundary)
    repairs: list[Repair] = field(default_factory=list)

    def compiled(self) -> list[tuple[Partition, Delegate]]:
        steps = enumerate(self.steps)
        return [(step, self.delegates[at]) for at, step in steps if isinstance(step, Partition)]

    def with_partition_as(
        self, position: int, parts: Sequence[tuple[Partition, Delegate]]
    ) -> "Plan":
        """A copy in which these compiled parts do the work of the step at `position`."""
        steps = [(step, self.delegates.get(at)) for at, step in enumerate(self.steps)]
        steps[position : position + 1] = parts
        return replace(
            self,
            steps=[step for step, _ in steps],
            delegates={at: delegate for at, (_, delegate) in enumerate(steps) if delegate},
            repairs=list(self.repairs),
        )


class Pipeline:
    def __init__(
        self,
        method: str,
        program: ExportedProgram,
        targets: Targets,
        host: Host,
        calibration: Calibration,
        driver: Driver,
    ) -> None:
        """`program` is a `working_copy`, which becomes the canonical graph."""
        self.method, self.targets, self.calibration = method, targets, calibration
        self._host, self._driver = host, driver
        self.excluded: Exclusions = {}
        self.recovery: list[RecoveryStep] = []
        self._later_passes: list[OwnPass] = []
        passes, editor = canonicalizing(program, targets, host), Editor(program)
        driver.run("canonicalize", passes, editor)
        self.canonical = editor.finish()

    def restarted(self, program: ExportedProgram, driver: Driver) -> "Pipeline":
        """A pipeline for another working copy, which knows of this one's late rejections."""
        twin = Pipeline(self.method, program, self.targets, self._host, self.calibration, driver)
        for each in self._later_passes:
            twin = twin.rewritten(each, driver.numerics)
        twin.excluded, twin.calibration = self.excluded, self.calibration
        return twin

    def rewritten(self, each: OwnPass, numerics: Numerics | None) -> "Pipeline":
        """A twin whose canonical graph has been through one more pass, and is not calibrated."""
        twin, editor = copy.copy(self), Editor(copy_program(self.canonical))
        replace(self._driver, numerics=numerics).run("canonicalize", [each], editor)
        twin.canonical, twin.calibration = editor.finish(), self.calibration.tuned(None)
        twin._later_passes = [*self._later_passes, each]
        return twin

    def calibrated_by(self, calibration: Calibration) -> "Pipeline":
        twin = copy.copy(self)
        twin.calibration = calibration
        return twin

    def tuned(self, tuning: Tuning) -> "Pipeline":
        return self.calibrated_by(self.calibration.tuned(tuning))

    def plan(self, prove: Prove | None = None) -> Plan:
        """Each late rejection restarts from the canonical graph, leaving no fragments behind."""
        while True:
            try:
                return self._attempt(prove)
            except Rejected as rejected:
                known = sum(map(len, self.excluded.values()))
                for op, reason in rejected.ops:
                    self.excluded.setdefault(op.origin.name, {}).setdefault(op.scheme, reason)
                if known == sum(map(len, self.excluded.values())):
                    raise LoweringError(str(rejected), "compile") from None

    def final_graph(self) -> Editor:
        """A copy of the canonical graph with every op placed, laid out and quantized."""
        editor = Editor(copy_program(self.canonical))
        legalizer = Legalizer(editor, self.targets, self._host, self.excluded)
        for stage, passes in placing(legalizer, self.calibration).items():
            self._driver.run(stage, passes, editor)
        with self._driver.stopwatch.stage("quantize"):
            is_too_narrow = widen_energies(editor.program, self.calibration.samples)
        return self.final_graph() if is_too_narrow else editor

    def _attempt(self, prove: Prove | None) -> Plan:
        targets, stage, editor = self.targets, self._driver.stopwatch.stage, self.final_graph()
        with stage("partition"):
            editor.finish()
            steps = schedule(editor, targets, self.method)
        with stage("compile"):
            partitions = {i: step for i, step in enumerate(steps) if isinstance(step, Partition)}
            delegates = {
                i: compile_partition(editor, targets, p, prove) for i, p in partitions.items()
            }
        boundary = integer_boundary(editor) if targets.main.integer_io else Boundary()
        return Plan(editor, steps, delegates, boundary)

    def emit(
        self, plan: Plan, describe: Describe | None = None, pins_draws: bool = False
    ) -> ExportedProgram:
        lower_body = functools.partial(self._lower_body, pins_draws)
        emitter = Emitter(plan.editor, plan.boundary, lower_body, pins_draws=pins_draws)
        program = emitter.build(plan.steps, plan.delegates, describe)
        program.graph_module.meta[calls.LACKS_COPY] = "aten::copy_" not in self._host
        program.graph_module.meta[notes.INTEGER_IO] = plan.boundary.note(plan.editor.program)
        return program

    def _lower_body(self, pins_draws: bool, body: GraphModule) -> ExportedProgram:
        """The body of a control-flow op runs wholly on the host."""
        graph = Graph()
        graph.output(tuple(leaves(graph.graph_copy(body.graph, {}))))
        program = flat_program(self.canonical, graph, root=body)
        record_origins(graph)
        for node in graph.nodes:
            if "origin" in node.meta:
                node.meta["origin"].keep_on_host = True
        editor = Editor(program)
        to_canonical_form(editor)
        take_attention_apart(editor)
        Legalizer(editor, Targets(self.targets.main), self._host, {}).run()
        editor.finish()
        lower_body = functools.partial(self._lower_body, pins_draws)
        emitter = Emitter(editor, Boundary(), lower_body, in_body=True, pins_draws=pins_draws)
        return emitter.build(schedule(editor, self.targets, self.method), {})
