"""Makes the copy of a program that lowering works on, and runs the user's passes on it."""

import functools
from collections.abc import Iterable

from torch.export import ExportedProgram
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from lowerdeck.ir.editor import INHERITED
from lowerdeck.ir.origin import record_origins
from lowerdeck.ir.program import copy_program, placeholders
from lowerdeck.ir.shapes import fake_mode_of
from lowerdeck.ir.stand_ins import exportable
from lowerdeck.passes.canonical.control_flow import inline_control_flow
from lowerdeck.passes.canonical.mutation import remove_mutation
from lowerdeck.passes.managing.adapter import holding, name_of
from lowerdeck.passes.managing.manager import OwnPass, Pass, PassRunner
from lowerdeck.passes.managing.stages import StageRunner


def working_copy(
    source: ExportedProgram, passes: Iterable[Pass] = (), runner: StageRunner | None = None
) -> ExportedProgram:
    """A copy without mutation, whose nodes know where in the model they came from."""
    program = copy_program(source)
    theirs = [OwnPass(name_of(each), functools.partial(_run_users_pass, each)) for each in passes]
    ours = OwnPass("remove_mutation", remove_mutation)
    flat = OwnPass("inline_control_flow", inline_control_flow)
    with exportable():  # Removing mutation may trace the program again.
        (runner or StageRunner()).run("canonicalize", [ours, *theirs, flat], program)
    record_origins(program.graph)
    return program


def _run_users_pass(each: Pass, program: ExportedProgram) -> None:
    with holding(each, program):
        PassRunner([each]).run(program)
    remove_mutation(program)
    _complete_metadata(program)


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
