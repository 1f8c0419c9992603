"""Finds the values that hold a model's state, which need one scale from one call to the next."""

from collections.abc import Iterable

from networkx.utils import UnionFind
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, is_float, shape_of
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.ir.program import inputs_with_specs, results, user_inputs, user_outputs

_COPIES = {*MOVEMENT, aten.cat.default, aten.index_select.default, aten.slice_scatter.default}
Link = tuple[Node, Node]


def buffers(editor: Editor) -> dict[str, Link]:
    """By name, each float buffer that is not constant, with its value after the call."""
    program = editor.program
    outputs = zip(results(editor.graph), program.graph_signature.output_specs, strict=True)
    written = {spec.target: node for node, spec in outputs if spec.kind != OutputKind.USER_OUTPUT}
    return {
        str(spec.target): (node, written.get(spec.target, node))
        for node, spec in inputs_with_specs(program)
        if spec.kind != InputKind.USER_INPUT and node not in editor.constants and is_float(node)
    }


def only_holds(editor: Editor, node: Node) -> bool:
    """Whether it is an input, a buffer or a copy on the host, which integers would suit as well."""
    if not is_float(node) or node in editor.constants or placement.on_target(node):
        return False
    is_write = node.target is aten.index_put.default and not arg(node, 3)
    return node.op == "placeholder" or node.target in _COPIES or is_write


def stores(editor: Editor, links: Iterable[Link]) -> list[list[Node]]:
    """The sets of values that are linked, or that the host only copies into one another."""
    groups = UnionFind()
    for node in editor.graph.nodes:
        if only_holds(editor, node):
            groups.union(node, *filter(is_float, node.all_input_nodes))
    for link in links:
        groups.union(*link)
    return sorted(map(sorted, groups.to_sets()))


def passed_back(editor: Editor) -> list[Link]:
    """The inputs and outputs that look like state which the caller carries between calls.

    Such an output has its input's shape and depends on it. Models return their state in the order
    in which they take it, and some other input is the data.
    """
    inputs = list(filter(is_float, user_inputs(editor.program)))
    returned = user_outputs(editor.program, results(editor.graph))
    outputs, links = [node for node in returned if is_float(node)], []
    for given in reversed(inputs if len(inputs) > 1 else []):
        reached = {given}
        for node in editor.graph.nodes:
            if not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
        if fits := [n for n in outputs if n in reached and shape_of(n) == shape_of(given)]:
            links.append((given, fits[-1]))
            outputs = [node for node in outputs if node is not fits[-1]]
    return links
