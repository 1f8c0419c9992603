"""Carries one method from an exported program to scheduled host ops and compiled partitions."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from lowerdeck import progress
from lowerdeck.compiling import Prove, Rejected, compile_partition
from lowerdeck.emit import Describe, Emitter, shape_stub
from lowerdeck.errors import LowerdeckError, LoweringError, first_line
from lowerdeck.host import Host
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import leaves
from lowerdeck.ir.origin import record_origins
from lowerdeck.ir.program import copy_program, flat_program
from lowerdeck.layout import expose_input_layouts, lay_out
from lowerdeck.legalize import Exclusions, Legalizer
from lowerdeck.partition import Step, schedule
from lowerdeck.passes.batch_norm import fold_into_weights
from lowerdeck.passes.canonical import canonical_editor
from lowerdeck.passes.cleanup import merge_duplicates
from lowerdeck.passes.mutation import remove_mutation
from lowerdeck.passes.permutes import cancel_permutes
from lowerdeck.quantize import pt2e
from lowerdeck.quantize.boundary import Boundary, integer_boundary
from lowerdeck.quantize.calibration import Calibration
from lowerdeck.quantize.insert import quantize
from lowerdeck.target import Delegate, Partition, Target


class Stages:
    """Times the stages, and names the one in which something unforeseen went wrong."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        if stage not in self.seconds:
            progress.announce(stage)
        start = time.perf_counter()
        try:
            yield
        except (LowerdeckError, Rejected):
            raise
        except Exception as error:
            raise LoweringError(f"the {stage} stage failed: {first_line(error)}", stage) from error
        finally:
            self.seconds[stage] = self.seconds.get(stage, 0) + time.perf_counter() - start


def working_copy(program: ExportedProgram) -> ExportedProgram:
    """A copy without mutation, whose nodes know where in the model they came from."""
    program = copy_program(program)
    remove_mutation(program)
    record_origins(program.graph)
    return program


@dataclass
class Plan:
    """A method's final graph, and how it is to be run."""

    editor: Editor
    steps: list[Step]
    delegates: dict[int, Delegate]  # by position in `steps`
    boundary: Boundary = field(default_factory=Boundary)


class Pipeline:
    def __init__(
        self,
        method: str,
        program: ExportedProgram,
        target: Target,
        host: Host,
        calibration: Calibration,
        stages: Stages,
    ) -> None:
        """`program` is a `working_copy`, which becomes the canonical graph."""
        self.method, self.target, self.calibration = method, target, calibration
        self._host, self._stages = host, stages
        self._excluded: Exclusions = {}
        with stages("canonicalize"):
            self._canonical = _canonical(program, target)

    def plan(self, prove: Prove | None = None) -> Plan:
        """Each late rejection restarts from the canonical graph, leaving no fragments behind."""
        while True:
            try:
                return self._attempt(prove)
            except Rejected as rejected:
                known = sum(map(len, self._excluded.values()))
                for op, reason in rejected.ops:
                    self._excluded.setdefault(op.origin.name, {}).setdefault(op.scheme, reason)
                if known == sum(map(len, self._excluded.values())):
                    raise LoweringError(
                        f"{rejected.ops[0][0].origin}: {rejected}", "compile"
                    ) from None

    def _attempt(self, prove: Prove | None) -> Plan:
        target, stage = self.target, self._stages
        with stage("legalize"):
            editor = Editor(copy_program(self._canonical))
            legalizer = Legalizer(editor, target, self._host, self._excluded)
            legalizer.run()
        with stage("layout"):
            lay_out(editor, target.rules)
            target.optimize(editor)
            legalizer.run()
        with stage("quantize"):
            quantize(legalizer, self.calibration)
        with stage("partition"):
            editor.finish()
            steps = schedule(editor, target, self.method)
        with stage("compile"):
            partitions = {i: step for i, step in enumerate(steps) if isinstance(step, Partition)}
            delegates = {
                i: compile_partition(editor, target, p, prove) for i, p in partitions.items()
            }
        boundary = integer_boundary(editor.program) if target.integer_io else Boundary()
        return Plan(editor, steps, delegates, boundary)

    def emit(self, plan: Plan, describe: Describe = shape_stub) -> ExportedProgram:
        return Emitter(plan.editor, plan.boundary, self._lower_body).build(
            plan.steps, plan.delegates, describe
        )

    def _lower_body(self, body: GraphModule) -> ExportedProgram:
        """The body of a control-flow op runs wholly on the host."""
        graph = Graph()
        graph.output(tuple(leaves(graph.graph_copy(body.graph, {}))))
        program = flat_program(self._canonical, graph, root=body)
        record_origins(graph)
        for node in graph.nodes:
            if "origin" in node.meta:
                node.meta["origin"].keep_on_host = True
        editor = canonical_editor(program)
        Legalizer(editor, self.target, self._host, {}).run()
        editor.finish()
        return self.emit(Plan(editor, schedule(editor, self.target, self.method), {}))


def _canonical(program: ExportedProgram, target: Target) -> ExportedProgram:
    came_quantized = pt2e.came_quantized(program)
    quantizes = not target.schemes[0].is_float
    if came_quantized:
        editor = Editor(program)
        pt2e.import_scales(editor, keep_dynamic=not quantizes)
        editor.finish()
    editor = canonical_editor(program)
    fold_into_weights(editor)
    if came_quantized and quantizes and any(scheme.is_float for scheme in target.named_schemes):
        pt2e.respect_float_ops(editor)
    expose_input_layouts(editor)
    target.prepare(editor)
    cancel_permutes(editor)
    merge_duplicates(editor)
    return editor.finish()
