"""Calls any kind of pass in the dialect that it is for, and brings its result into the program."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase
from torch.fx.passes.infra.pass_manager import PassManager as FxPassManager

from lowerdeck.errors import first_line
from lowerdeck.ir.nodes import frozen, map_nested
from lowerdeck.ir.program import adopt, adopt_module, copy_program, sync_signature
from lowerdeck.passes.managing.dialects import edge_copy, from_edge_copy, is_edge

Program = ExportedProgram | GraphModule
_MODULE_PARAMETERS = ("gm", "graph_module", "module", "mod")


def module_of(program: Program) -> GraphModule:
    return program.graph_module if isinstance(program, ExportedProgram) else program


def name_of(each: Any) -> str:
    each = each.func if isinstance(each, functools.partial) else each
    return getattr(each, "__name__", type(each).__name__)


def _first_parameter(each: Any) -> tuple[str, str]:
    first = next(iter(inspect.signature(each).parameters.values()), None)
    if first is None:
        return "", ""
    return first.name, "" if first.annotation is first.empty else str(first.annotation)


def takes_module(each: Any) -> bool:
    """Judged by the first parameter's annotation, or by its name when it has none."""
    name, annotation = _first_parameter(each)
    if "ExportedProgram" in annotation:
        return False
    return (
        isinstance(each, PassBase | FxPassManager)
        or "Module" in annotation
        or name in _MODULE_PARAMETERS
    )


def apply_pass(each: Any, program: Program) -> bool:
    """Returns whether the program changed.

    Nothing in a pass says which ops it matches, unless it has a `dialect`. So one in ExecuTorch's
    style that fails or finds nothing to do on ATen ops is tried on an edge copy.
    """
    dialect = getattr(each, "dialect", None)
    if isinstance(program, GraphModule) or is_edge(program) or dialect == "aten":
        return _call(each, program)[0]
    if dialect == "edge":
        return _call_on_edge_copy(each, program)
    untouched, before = copy_program(program), _fingerprint(program, live_only=True)
    try:
        modified, returned = _call(each, program)
    except Exception:
        if not _is_executorch_style(each, None):
            raise
        adopt(program, untouched)
        with contextlib.suppress(Exception):  # If it fails there too, the first error is shown.
            if _call_on_edge_copy(each, program):
                return True
        raise
    if _is_executorch_style(each, returned) and _fingerprint(program, live_only=True) == before:
        try:
            return _call_on_edge_copy(each, program) or modified
        except Exception as error:
            raise RuntimeError(
                f"on edge ops, {first_line(error)} (if it is for ATen ops, set dialect = 'aten')"
            ) from error
    return modified


def _is_executorch_style(each: Any, returned: Any) -> bool:
    """It takes a graph module, or gives a pass result. Our own manager decides for each pass."""
    if hasattr(returned, "records"):
        return False
    return takes_module(each) or hasattr(returned, "modified") or hasattr(each, "ensures")


def _call_on_edge_copy(each: Any, program: ExportedProgram) -> bool:
    """Making the copy takes ops apart, so it is kept only if the pass changes it."""
    edge = edge_copy(program)
    before = _fingerprint(edge, live_only=True)
    with holding(each, edge):
        _call(each, edge)
    if _fingerprint(edge, live_only=True) == before:
        return False
    adopt(program, from_edge_copy(edge))
    return True


@contextlib.contextmanager
def holding(each: Any, copy: ExportedProgram) -> Iterator[None]:
    """A pass that was built with the program, as many of ExecuTorch's are, gets its copy."""
    held = {
        name: value
        for name, value in getattr(each, "__dict__", {}).items()
        if isinstance(value, ExportedProgram)
        and value.graph_signature.user_inputs == copy.graph_signature.user_inputs
    }
    for name in held:
        vars(each)[name] = copy
    try:
        yield
    finally:
        for name, value in held.items():
            vars(each)[name] = value


def _call(each: Any, program: Program) -> tuple[bool, Any]:
    """Whether the program changed, and what the pass returned."""
    annotation = _first_parameter(each)[1]
    if (
        isinstance(program, GraphModule)
        and "ExportedProgram" in annotation
        and "Module" not in annotation
    ):
        raise TypeError("it needs an ExportedProgram, and was given a bare GraphModule")
    before = _fingerprint(program)
    returned = each(module_of(program) if takes_module(each) else program)
    result, claimed = program if returned is None else returned, False
    if hasattr(returned, "modified"):
        result = getattr(returned, "exported_program", None) or getattr(
            returned, "graph_module", returned
        )
        # A retracing pass says that it changed the graph whether it did or not.
        claimed = returned.modified and module_of(result) is module_of(program)
    if not isinstance(result, ExportedProgram | GraphModule):
        raise TypeError(
            f"it returned {type(returned).__name__}, but a pass returns None, a PassResult, "
            "a GraphModule or an ExportedProgram"
        )
    if isinstance(program, GraphModule):
        adopt_module(program, module_of(result))
    elif result is program:
        sync_signature(program)
    else:
        adopt(program, result)
    module_of(program).recompile()
    return bool(claimed) or _fingerprint(program) != before, returned


def _live_nodes(graph: Graph) -> list[Node]:
    """Many passes end by removing dead code, which says nothing of what they are for."""
    live: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.is_impure() or not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live]


def _structure(module: GraphModule, live_only: bool) -> list[Any]:
    """A retrace renames nodes and the bodies of control flow, so names are left out."""
    nodes = _live_nodes(module.graph) if live_only else module.graph.nodes
    position, prints = {node: index for index, node in enumerate(nodes)}, []
    for node in position:
        target: Any = None if node.op == "placeholder" else node.target
        if node.op in ("get_attr", "call_module"):
            body = attrgetter(target)(module)
            target = _structure(body, live_only) if isinstance(body, GraphModule) else target
        arguments = map_nested(
            lambda a: ("node", position.get(a)) if isinstance(a, Node) else repr(a),
            (node.args, node.kwargs),
        )
        prints.append((node.op, target, frozen(arguments)))
    return prints


def _fingerprint(program: Program, live_only: bool = False) -> list[Any]:
    """The graph's structure, and which tensors it holds."""
    prints = _structure(module_of(program), live_only)
    if isinstance(program, ExportedProgram):
        stored = program.state_dict | program.constants
        prints.append(
            {name: (id(data), getattr(data, "_version", 0)) for name, data in stored.items()}
        )
    return prints
