"""Makes the copy of a program that lowering works on, and runs the user's passes on it."""

from collections.abc import Sequence

from torch.export import ExportedProgram
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from lowerdeck.ir.editor import INHERITED
from lowerdeck.ir.origin import record_origins
from lowerdeck.ir.program import copy_program, placeholders
from lowerdeck.ir.shapes import fake_mode_of
from lowerdeck.pass_adapter import name_of
from lowerdeck.pass_manager import Pass, PassManager
from lowerdeck.passes.mutation import remove_mutation
from lowerdeck.stages import Stages


def working_copy(
    source: ExportedProgram, passes: Sequence[Pass], stages: Stages
) -> ExportedProgram:
    """A copy without mutation, whose nodes know where in the model they came from."""
    program = copy_program(source)
    with stages.a_pass("remove_mutation", program):
        remove_mutation(program)
    for each in passes:
        with stages.a_pass(name_of(each), program):
            PassManager([each])(program)
            remove_mutation(program)
            _complete_metadata(program)
    record_origins(program.graph)
    return program


def _complete_metadata(program: ExportedProgram) -> None:
    """A user's pass need not keep shapes up to date, or say which line a new node stands for."""
    values = [node.meta.get("val") for node in placeholders(program.graph)]
    propagation = FakeTensorProp(program.graph_module, fake_mode_of(program.graph))
    propagation.propagate_dont_convert_inputs(*values)
    for node in program.graph.nodes:
        if node.op == "call_function" and not node.meta.get("stack_trace"):
            near = (n for n in (*node.all_input_nodes, *node.users) if n.meta.get("stack_trace"))
            known = next(near, node).meta
            node.meta.update({name: known[name] for name in INHERITED if name in known})
