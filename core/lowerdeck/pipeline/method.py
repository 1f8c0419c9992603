"""One method of a lowered program, with what it takes to run it and to lower it again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from lowerdeck.execute.stock import Executor
from lowerdeck.ir import ops
from lowerdeck.ir.origin import Origin
from lowerdeck.ir.program import results, user_inputs
from lowerdeck.ir.signature import zero_inputs
from lowerdeck.passes.checks import Numerics
from lowerdeck.pipeline.driver import Driver
from lowerdeck.pipeline.planning import Pipeline, Plan
from lowerdeck.pte import exir


@dataclass
class LoweredMethod:
    source: ExportedProgram
    example: list[Any] | None
    pipeline: Pipeline
    plan: Plan
    prepare: Callable[[Driver], ExportedProgram]  # makes its working copy again

    def replay(self, numerics: Numerics) -> None:
        """Run the same passes again, and raise `ResultChanged` for the first wrong one."""
        driver = Driver(numerics=numerics)
        self.pipeline.restarted(self.prepare(driver), driver).final_graph()

    def with_debug_handles(self) -> ExportedProgram:
        """The model's own graph, marked with the handles that the emitted calls carry."""
        program = self.prepare(Driver())
        for node in program.graph.nodes:
            if origin := node.meta.pop("origin", None):
                node.meta["debug_handle"] = origin.handle
        return program

    def op_that_needs(self, kernel: str) -> Origin | None:
        """The emitter itself adds the copies that write a method's results to its buffers."""
        program = self.pipeline.emit(self.plan)
        calls = [n for n in program.graph.nodes if exir.kernel_name(n.target) == kernel]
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
        return self.plan.boundary.quantized(stored)

    def run(self, executor: Executor, inputs: Sequence[Any]) -> list[Any]:
        outputs = executor.run(self.pipeline.method, self.as_stored(inputs))
        # The runtime returns the inputs that the model writes to before the model's own outputs.
        specs = self.plan.editor.program.graph_signature.output_specs
        count = sum(spec.kind == OutputKind.USER_OUTPUT for spec in specs)
        return self.plan.boundary.dequantized(outputs[len(outputs) - count :])
