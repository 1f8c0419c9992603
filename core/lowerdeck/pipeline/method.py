"""One method of a lowered program, with what it takes to run it and to lower it again."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from lowerdeck.errors import InputError, Revise
from lowerdeck.execute.stock import Executor
from lowerdeck.frontend.shared_state import hold_state
from lowerdeck.ir import ops
from lowerdeck.ir.buckets import by_method, method_of
from lowerdeck.ir.eager import Eager, Snapshot
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.guards import Guards
from lowerdeck.ir.nesting import nest_regions
from lowerdeck.ir.origin import Origin
from lowerdeck.ir.program import (
    copy_program,
    is_text,
    results,
    user_inputs,
    user_outputs,
    written_inputs,
)
from lowerdeck.ir.signature import flatten_inputs, zero_inputs
from lowerdeck.ir.state import Slots
from lowerdeck.passes.canonical.float_types import HALVES, compute_in_fp32, has_other_floats
from lowerdeck.passes.canonical.mutation import remove_mutation
from lowerdeck.passes.managing.checks import Numerics
from lowerdeck.passes.managing.dialects import graph_modules
from lowerdeck.passes.managing.stages import StageRunner
from lowerdeck.pipeline.decisions import Decisions
from lowerdeck.pipeline.plan import Plan
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.pipeline.sequence import foreign_floats
from lowerdeck.pte import choose_method, kernel_of
from lowerdeck.quantize.pt2e import without_rounding


@dataclass(frozen=True, eq=False)
class LoweredMethod:
    source: ExportedProgram
    example: list[Any] | None
    pipeline: Pipeline
    prepare: Callable[[StageRunner], ExportedProgram]  # makes its working copy again
    guards: Guards
    module: Snapshot | None = None  # that `source` was exported from, if it is at hand
    slots: Slots = field(default_factory=dict)  # of the buffers that it shares with other methods

    @property
    def name(self) -> str:
        return self.pipeline.method

    @property
    def decisions(self) -> Decisions:
        return self.pipeline.decisions

    @property
    def plan(self) -> Plan:
        return self.pipeline.plan

    def revised(self, **changes: Any) -> "LoweredMethod":
        return replace(self, pipeline=self.pipeline.revised(**changes))

    def revise(self, **changes: Any) -> NoReturn:
        """Ends the present attempt, and asks for one with these decisions."""
        raise Revise({self.name: self.revised(**changes)})

    def pytorch(self) -> Eager | Evaluator:
        """What the program is held to, in its first state: the user's module, if there is one."""
        return Eager(self.module, self.source) if self.module else Evaluator(self.source)

    @functools.cached_property
    def was_widened(self) -> bool:
        """Whether it computes in fp32 what the model does in 16 bits."""
        types = set(HALVES).intersection(foreign_floats(self.pipeline.targets.main))
        return has_other_floats(self.source, types)

    def without_own_rounding(self, saturating: bool = True) -> ExportedProgram:
        """The model's graph in fp32, without the quantizes that it came with."""
        program = self.source
        if self.was_widened or self.slots:
            program = copy_program(program)
            remove_mutation(program)
            hold_state(program, self.slots)
        if self.was_widened:
            editor = Editor(program)
            compute_in_fp32(editor, HALVES)
            editor.finish()
        return without_rounding(program, saturating)

    def replay(self, numerics: Numerics) -> None:
        """Run the same passes again, and raise `ResultChanged` for the first wrong one."""
        stages = StageRunner(numerics=numerics)
        _ = self.pipeline.restarted(self.prepare(stages), stages).final

    def with_debug_handles(self) -> ExportedProgram:
        """The model's own graph, marked with the handles that the emitted calls carry."""
        program = self.prepare(StageRunner())
        for node in program.graph.nodes:
            if origin := node.meta.get("origin"):
                node.meta["debug_handle"] = origin.handle
        for module in graph_modules(nest_regions(program).graph_module):
            for node in module.graph.nodes:
                node.meta.pop("origin", None)
        return program

    def op_that_needs(self, kernel: str) -> Origin | None:
        """The emitter itself adds the copies that write a method's results to its buffers."""
        program = self.pipeline.emit(self.plan)
        calls = [n for n in program.graph.nodes if kernel_of(n.target) == kernel]
        pairs = zip(results(program.graph), program.graph_signature.output_specs, strict=True)
        calls += [node for node, spec in pairs if spec.kind != OutputKind.USER_OUTPUT]
        return next((node.meta["origin"] for node in calls if "origin" in node.meta), None)

    @property
    def trial_inputs(self) -> list[Any]:
        return zero_inputs(self.source) if self.example is None else self.example

    def as_stored(self, inputs: Sequence[Any]) -> list[Any]:
        """Copies of the inputs, in the memory layouts that the program reads."""
        stored = []
        for node, value in zip(user_inputs(self.plan.editor.program), inputs, strict=True):
            if isinstance(value, torch.Tensor):
                nhwc = any(user.target is ops.AS_STORED for user in node.users)
                layout = torch.channels_last if nhwc else torch.contiguous_format
                value = value.detach().clone(memory_format=layout)
            stored.append(value)
        return [value for value in self.plan.boundary.quantized(stored) if not is_text(value)]

    def run(self, executor: Executor, inputs: Sequence[Any]) -> tuple[list[Any], dict[int, Any]]:
        """The model's outputs, and the new values of the inputs that it writes to, by position."""
        final = self.plan.editor.program
        values = iter(executor.run(method_of(self.name), self.as_stored(inputs)))
        # The runtime returns those new values first.
        written = {position: next(values) for position in written_inputs(final)}
        outputs = [
            x if is_text(x) else next(values) for x in user_outputs(final, results(final.graph))
        ]
        return self.plan.boundary.dequantized(outputs), written

    def results(self, executor: Executor, inputs: Sequence[Any]) -> list[Any]:
        """What `run` gives, in one list."""
        outputs, written = self.run(executor, inputs)
        return [*outputs, *written.values()]


Methods = Mapping[str, LoweredMethod]


def choose(
    methods: Methods, name: str | None, args: Any, kwargs: Any
) -> tuple[LoweredMethod, list[Any]]:
    """The method of that name, or its bucket for these arguments, and the flat inputs."""
    name = name if name in methods else choose_method(list(by_method(methods)), name)
    own = [each for key, each in methods.items() if name in (key, method_of(key))]
    for method in own[:-1]:
        with contextlib.suppress(InputError):
            return method, flatten_inputs(method.source, args, kwargs)
    try:
        return own[-1], flatten_inputs(own[-1].source, args, kwargs)
    except InputError as error:
        others = f", or else fit {' or '.join(each.name for each in own[:-1])}"
        raise InputError(f"{error}{others * (len(own) > 1)}") from None
