"""Cuts some nodes out of a graph, as a program of their own."""

from collections.abc import Sequence

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from lowerdeck.errors import Refusal
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.program import flat_program
from lowerdeck.ir.shapes import make_fake
from lowerdeck.ir.sizes import size_node


def extract(editor: Editor, inputs: Sequence[Node], outputs: Sequence[Node]) -> ExportedProgram:
    """The program that computes `outputs` from `inputs`, with the constants that it needs."""
    graph, copies = Graph(), dict[Node, Node]()
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        value = node.meta["val"]
        if isinstance(value, torch.Tensor) and node.op != "placeholder":
            value = make_fake(editor.fake_mode, value.shape, value.dtype)
        copies[node].meta["val"] = value
    needed, stack = set(), list(outputs)
    while stack:
        node = stack.pop()
        if node not in needed and node not in copies:
            needed.add(node)
            stack += [] if _is_known_size(node) else node.all_input_nodes
    stand_ins = {}
    for node in sorted(needed):
        if node in editor.constants:
            copies[node] = graph.call_function(torch.clone)
            stand_ins[copies[node]] = editor.constants[node]
        elif _is_known_size(node):
            copies[node] = size_node(graph, node.meta["val"])
        elif node.op == "placeholder":
            raise Refusal(f"{node.name} is needed, and is not among the inputs")
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    part = Editor(flat_program(editor.program, graph), like=editor)
    for stand_in, data in stand_ins.items():
        part.replace(stand_in, part.constant(data))
    return part.finish()


def _is_known_size(node: Node) -> bool:
    """A size is read again from the new inputs, not from whichever tensor first showed it."""
    return isinstance(node.meta.get("val"), torch.types.py_sym_types)
