"""Calls any kind of pass, and brings whatever it returns back into the program."""

import dis
import functools
import inspect
import itertools
from types import CodeType
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase
from torch.fx.passes.infra.pass_manager import PassManager as FxPassManager

from lowerdeck.ir.nodes import frozen, map_nested
from lowerdeck.ir.program import adopt, adopt_module, sync_signature

Program = ExportedProgram | GraphModule
_MODULE_PARAMETERS = ("gm", "graph_module", "module", "mod")
_COLLECTIONS = (list, tuple, set, frozenset, dict)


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
    """Returns whether the program changed."""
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
    return bool(claimed) or _fingerprint(program) != before


def _fingerprint(program: Program) -> list[Any]:
    """The graph's structure, whatever its nodes are called, and which tensors it holds."""
    prints: list[Any] = []
    for module in module_of(program).modules():
        if isinstance(module, GraphModule):
            position = {node: index for index, node in enumerate(module.graph.nodes)}
            for node in position:
                arguments = map_nested(
                    lambda a, at=position: ("node", at.get(a)) if isinstance(a, Node) else repr(a),
                    (node.args, node.kwargs),
                )
                prints.append(
                    (node.op, node.op != "placeholder" and node.target, frozen(arguments))
                )
    if isinstance(program, ExportedProgram):
        stored = program.state_dict | program.constants
        prints.append(
            {name: (id(data), getattr(data, "_version", 0)) for name, data in stored.items()}
        )
    return prints


def is_for_edge_ops(each: Any, program: Program) -> bool:
    """Whether the pass names edge ops and no ATen ones, while the graph has only ATen ones."""
    in_graph = {type(node.target).__name__ for node in program.graph.nodes}
    if "EdgeOpOverload" in in_graph or "OpOverload" not in in_graph:
        return False
    each = each.func if isinstance(each, functools.partial) else each
    classes = [] if inspect.isroutine(each) else type(each).__mro__
    own = [
        c for c in classes if not c.__module__.startswith(("torch.", "executorch.exir.pass_base"))
    ]
    values = [
        each,
        *getattr(each, "__dict__", {}).values(),
        *(v for c in own for v in vars(c).values()),
    ]
    named = set()
    for function in filter(inspect.isfunction, [getattr(v, "__func__", v) for v in values]):
        seen = inspect.getclosurevars(function)
        values += [*seen.globals.values(), *seen.nonlocals.values()]
        named |= _attribute_pairs(function.__code__)
    items = [item for v in values for item in (v if isinstance(v, _COLLECTIONS) else [v])]
    held = {type(item).__name__ for item in items if getattr(item, "namespace", "") == "aten"}
    uses_edge = ("edge", "aten") in named or "EdgeOpOverload" in held
    return uses_edge and ("ops", "aten") not in named and "OpOverload" not in held


def _attribute_pairs(code: CodeType) -> set[tuple[str, str]]:
    """Each `a.b` that the code spells out."""
    loads = [i.argval if i.opname.startswith("LOAD_") else None for i in dis.get_instructions(code)]
    pairs = {
        (a, b) for a, b in itertools.pairwise(loads) if isinstance(a, str) and isinstance(b, str)
    }
    return pairs.union(*map(_attribute_pairs, filter(inspect.iscode, code.co_consts)))
