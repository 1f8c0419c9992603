"""`lowerdeck.PassManager`, which also serves as a pass in ExecuTorch's own flow.

It is apart from the manager itself because importing ExecuTorch's compiler takes seconds.
"""

from typing import Any, Self

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassResult

from lowerdeck.passes.managing.adapter import Program, module_of
from lowerdeck.passes.managing.manager import PassRecord, PassRunner


class PassManagerResult(PassResult, ExportedProgramPassResult):
    """Is both results that ExecuTorch's managers give, and unpacks as (graph_module, modified)."""

    def __new__(cls, program: Program, modified: bool, records: list[PassRecord]) -> Self:
        return tuple.__new__(cls, (module_of(program), modified))

    def __init__(self, program: Program, modified: bool, records: list[PassRecord]) -> None:
        self.program, self.records = program, records

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.program, self.modified, self.records)

    @property
    def exported_program(self) -> ExportedProgram:
        if not isinstance(self.program, ExportedProgram):
            raise AttributeError("the passes ran on a bare GraphModule")
        return self.program


# So ExecuTorch's `transform` and `transform_passes=` give it the program, and not only the graph.
@ExportedProgramPassBase.register
class PassManager(PassRunner):
    """Runs passes in order on an `ExportedProgram` or a `GraphModule`, which it edits in place."""

    def __call__(self, program: Program) -> PassManagerResult:
        records = self.run(program)
        return PassManagerResult(program, any(record.modified for record in records), records)
