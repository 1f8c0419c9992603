"""Loops for rewrites, whose graph would otherwise grow with the data. They run on the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.program import flat_program
from lowerdeck.ir.shapes import TensorType, make_val, type_of
from lowerdeck.ir.tracer import Function, Traced, Tracer, current_tracer


def while_loop(
    test: Function, step: Function, state: Sequence[Tensor], fixed: Sequence[Tensor]
) -> list[Tensor]:
    """Both functions take the state and then the fixed tensors. `step` gives the next state."""
    types = list(map(type_of, (*state, *fixed)))
    arguments = (_body(test, types), _body(step, types), tuple(state), tuple(fixed))
    loop = torch.ops.higher_order.while_loop
    return current_tracer().record(loop, arguments, {}, types[: len(state)])


def scan(
    step: Function, state: Sequence[Tensor], rows: Tensor, fixed: Sequence[Tensor]
) -> list[Tensor]:
    """`step` takes the state, one row and the fixed tensors, and gives the next state.

    Returns the last state, and then the state's first tensor as it was after each row.
    """

    def step_and_keep(*operands: Tensor) -> list[Tensor]:
        following = step(*operands)
        return [*following, following[0].clone()]

    carried = list(map(type_of, state))
    row = TensorType(tuple(rows.shape[1:]), rows.dtype)
    body = _body(step_and_keep, [*carried, row, *map(type_of, fixed)])
    kept = TensorType((rows.shape[0], *state[0].shape), state[0].dtype)
    arguments = (body, list(state), [rows], tuple(fixed))
    return current_tracer().record(torch.ops.higher_order.scan, arguments, {}, [*carried, kept])


def _body(function: Function, types: Sequence[TensorType]) -> Node:
    """The function as a graph of its own. It can use no tensor but its arguments."""
    outer, graph = current_tracer(), Graph()
    inputs = [graph.placeholder(f"operand_{position}") for position in range(len(types))]
    for node, kind in zip(inputs, types, strict=True):
        node.meta["val"] = make_val(outer.editor.fake_mode, kind)
    output = graph.output(())
    editor = Editor(flat_program(outer.editor.program, graph), like=outer.editor)
    with graph.inserting_before(output), Tracer(editor, {}).recording(outer.like):
        result: Any = function(*map(Traced, inputs))
    assert not editor.constants
    output.args = (result.node if isinstance(result, Traced) else tuple(x.node for x in result),)

    root, own = outer.editor.program.graph_module, outer.editor.graph
    name = next(n for i in range(len(root._modules) + 1) if not hasattr(root, n := f"loop_{i}"))
    root.add_module(name, GraphModule(torch.nn.Module(), graph))
    # Before every op, where undoing a rewrite does not have to step over it.
    with own.inserting_before(next(node for node in own.nodes if node.op != "placeholder")):
        return own.get_attr(name)
