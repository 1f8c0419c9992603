"""Carries one method from an exported program to scheduled host ops and compiled partitions."""

from dataclasses import dataclass, field

from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from lowerdeck.compiling import Prove, Rejected, compile_partition
from lowerdeck.emit import Describe, Emitter, shape_stub
from lowerdeck.errors import LoweringError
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
from lowerdeck.passes.permutes import cancel_permutes
from lowerdeck.passes.splitting import split_sliced_layers
from lowerdeck.quantize import pt2e
from lowerdeck.quantize.boundary import Boundary, integer_boundary
from lowerdeck.quantize.calibration import Calibration
from lowerdeck.quantize.insert import quantize
from lowerdeck.stages import Stages
from lowerdeck.target import Delegate, Partition, Target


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
        self.excluded: Exclusions = {}
        with stages("canonicalize"):
            self.canonical = _canonical(program, target, host, stages)

    def restarted(self, program: ExportedProgram, stages: Stages) -> "Pipeline":
        """A pipeline for another working copy, which knows of this one's late rejections."""
        twin = Pipeline(self.method, program, self.target, self._host, self.calibration, stages)
        twin.excluded = self.excluded
        return twin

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
                    raise LoweringError(
                        f"{rejected.ops[0][0].origin}: {rejected}", "compile"
                    ) from None

    def laid_out(self) -> Legalizer:
        """Places and lays out a copy of the canonical graph, which is still float afterwards."""
        target, stage, program = self.target, self._stages, copy_program(self.canonical)
        with stage("legalize"), stage.a_pass("legalize", program):
            editor = Editor(program)
            legalizer = Legalizer(editor, target, self._host, self.excluded)
            legalizer.run()
        with stage("layout"):
            with stage.a_pass("layout", program):
                lay_out(editor, target.rules)
            with stage.a_pass(f"{target.name}.optimize", program):
                target.optimize(editor)
            with stage.a_pass("legalize", program):
                legalizer.run()
        return legalizer

    def _attempt(self, prove: Prove | None) -> Plan:
        legalizer = self.laid_out()
        target, stage, editor = self.target, self._stages, legalizer.editor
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
        program = flat_program(self.canonical, graph, root=body)
        record_origins(graph)
        for node in graph.nodes:
            if "origin" in node.meta:
                node.meta["origin"].keep_on_host = True
        editor = canonical_editor(program)
        Legalizer(editor, self.target, self._host, {}).run()
        editor.finish()
        return self.emit(Plan(editor, schedule(editor, self.target, self.method), {}))


def _canonical(
    program: ExportedProgram, target: Target, host: Host, stages: Stages
) -> ExportedProgram:
    came_quantized = pt2e.came_quantized(program)
    quantizes = not target.schemes[0].is_float
    if came_quantized:
        with stages.a_pass("import_scales", program):
            editor = Editor(program)
            pt2e.import_scales(editor, keep_dynamic=not quantizes)
            editor.finish()
    with stages.a_pass("canonicalize", program):
        editor = canonical_editor(program)
    with stages.a_pass("fuse_batch_norm", program):
        fold_into_weights(editor)
    if came_quantized and quantizes and any(scheme.is_float for scheme in target.named_schemes):
        pt2e.respect_float_ops(editor)
    with stages.a_pass("split_sliced_layers", program):
        split_sliced_layers(editor)
    with stages.a_pass(f"{target.name}.prepare", program):
        if host.reads_channels_last:
            expose_input_layouts(editor)
        target.prepare(editor)
    with stages.a_pass("remove_permutes", program):
        cancel_permutes(editor)
        merge_duplicates(editor)
    return editor.finish()
