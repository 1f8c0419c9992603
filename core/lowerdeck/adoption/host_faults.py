"""Keeps the ops that a partitioner leaves away from host kernels that are known to be wrong."""

import operator
from collections.abc import Callable, Collection

from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._sympy.value_ranges import bound_sympy

from lowerdeck.errors import UnsupportedError
from lowerdeck.formats import placement
from lowerdeck.formats.targets import Targets
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg
from lowerdeck.ir.origin import Origin, origin_of, record_origins
from lowerdeck.ir.program import copy_program
from lowerdeck.passes.canonical.forms import apply_forms
from lowerdeck.passes.canonical.mutation import remove_mutation
from lowerdeck.pipeline.host.faults import Fault, faults_of
from lowerdeck.pipeline.host.kernels import Host
from lowerdeck.pipeline.legalize import Legalizer
from lowerdeck.target import Target


def with_work_arounds(
    source: ExportedProgram, target: Target, left: Callable[[ExportedProgram], Collection[str]]
) -> ExportedProgram:
    """A copy in which such ops are rewritten. `left` names those that the target leaves."""
    source = _with_safe_remainders(source)
    program = copy_program(source)
    remove_mutation(program)
    record_origins(program.graph)
    faulty = {origin.name for origin in _faults_by_op(program)}
    if not (faulty and (names := faulty.intersection(left(program)))):
        return source
    editor = Editor(program)
    apply_forms(editor, only={node.target for node in editor.graph.nodes if node.name in names})
    legalizer = Legalizer(editor, Targets(target), Host(target.host_kernels(None)), {})
    for node in list(editor.graph.nodes):
        if node.op == "call_function" and origin_of(node).name in names:
            legalizer.avoid_host_faults(node)
    for node in editor.graph.nodes:
        node.meta.pop("origin", None)
        placement.forget(node)
    return editor.finish()


def require_right_on_host(program: ExportedProgram, left: Collection[str]) -> None:
    """ExecuTorch lets a partitioner change nothing in an edge program, so there it must refuse."""
    for node in _signed_remainders(program):
        raise UnsupportedError(
            f"the size {node.meta['val']} is a remainder of what may be negative, which "
            "ExecuTorch computes as C does. Use lowerdeck.lower"
        )
    for origin, fault in _faults_by_op(program).items():
        if origin.name in left:
            raise UnsupportedError(
                f"{origin} is left to a kernel of ExecuTorch's that {fault.text}. Use "
                "lowerdeck.lower, or give to_edge_transform_and_lower the exported program"
            )


def _faults_by_op(program: ExportedProgram) -> dict[Origin, Fault]:
    editor = Editor(copy_program(program))
    apply_forms(editor)
    nodes = (node for node in editor.graph.nodes if node.op == "call_function")
    return {origin_of(node): fault for node in nodes for fault in faults_of(node)}


def _signed_remainders(program: ExportedProgram) -> dict[Node, int | None]:
    """Each `%` of sizes whose dividend may be negative, with the least that this can be."""
    nodes = program.graph.find_nodes(op="call_function", target=operator.mod)
    sizes = {node: arg(node).meta["val"].node for node in nodes if isinstance(arg(node), Node)}
    least = {n: bound_sympy(x.expr, x.shape_env.var_to_range).lower for n, x in sizes.items()}
    return {node: int(x) if x.is_Integer else None for node, x in least.items() if x < 0}


def _with_safe_remainders(source: ExportedProgram) -> ExportedProgram:
    """A multiple of the divisor is added first. Any other spelling is simplified away again."""
    if not _signed_remainders(source):
        return source
    program = copy_program(source)
    for node, least in _signed_remainders(program).items():
        dividend, divisor = arg(node), arg(node, 1)
        if least is not None and isinstance(divisor, int) and divisor > 0:
            more = -(least // divisor) * divisor
            with program.graph.inserting_before(node):
                raised = program.graph.call_function(operator.add, (dividend, more))
            raised.meta["val"], node.args = dividend.meta["val"] + more, (raised, divisor)
    program.graph_module.recompile()
    return program
