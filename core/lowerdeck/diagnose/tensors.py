"""The model's graph with its shapes and types, and how a target stores each op's tensors."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.formats.encodings import Encoding, WeightEncoding, encoding_of
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import is_size, is_tensor, leaves, op_name, tensor_inputs
from lowerdeck.ir.origin import Origin, origin_of
from lowerdeck.ir.program import inputs_with_specs, results, user_inputs, user_outputs
from lowerdeck.pipeline.plan import Plan
from lowerdeck.rules import value_of


class Weight(NamedTuple):
    source: Node
    bytes: int
    format: str


def model_graph(program: ExportedProgram) -> dict[str, Any]:
    """`reads` are positions among the ops, and `inputs` are positions among the inputs."""
    given = {node: at for at, node in enumerate(user_inputs(program))}
    pairs = inputs_with_specs(program)
    stored = {node: spec.target for node, spec in pairs if spec.kind != InputKind.USER_INPUT}
    position: dict[Node, int] = {}

    def edges(sources: list[Any]) -> dict[str, list[int]]:
        nodes = [source for source in sources if isinstance(source, Node)]
        return {
            "reads": sorted({position[node] for node in nodes if node in position}),
            "inputs": sorted({given[node] for node in nodes if node in given}),
        }

    rows: list[dict[str, Any]] = []
    for node in program.graph.nodes:
        if node.target is operator.getitem and node.all_input_nodes[0] in position:
            position[node] = position[node.all_input_nodes[0]]
        elif node.op == "call_function" and node.users and not is_size(node):
            origin, sources = origin_of(node), node.all_input_nodes
            rows.append(
                {
                    "name": origin.name,
                    "op": origin.op,
                    "modules": list(dict.fromkeys(path for path, _ in origin.modules if path)),
                    "source": origin.source,
                    "gives": _types(node),
                    "weights": {stored[s]: _types(s) for s in sources if s in stored},
                    **edges(sources),
                }
            )
            position[node] = len(rows) - 1
    returned = enumerate(user_outputs(program, results(program.graph)))
    return {
        "inputs": [{"name": node.name, "gives": _types(node)} for node in given],
        "ops": rows,
        "outputs": [{"name": f"output {i}", "gives": _types(x), **edges([x])} for i, x in returned],
    }


def _types(node: Any) -> list[str]:
    values = leaves(node.meta.get("val") if isinstance(node, Node) else node)
    return [
        f"{_name(x.dtype)} {_shape(x.shape)}" if isinstance(x, torch.Tensor) else type(x).__name__
        for x in values
    ]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _shape(shape: Any) -> str:
    return f"[{', '.join(map(str, shape))}]"


def formats(plan: Plan) -> dict[str, dict[str, Any]]:
    """By the name of each of the model's ops that is left with work of its own."""
    pieces: dict[str, list[Node]] = {}
    for node in filter(placement.is_op, plan.editor.graph.nodes):
        if node.target not in placement.CONVERSIONS:
            pieces.setdefault(origin_of(node).name, []).append(node)
    return {name: _format(plan.editor, nodes) for name, nodes in pieces.items()}


def _format(editor: Editor, pieces: list[Node]) -> dict[str, Any]:
    schemes = (placement.scheme_of(node).name for node in pieces if placement.on_target(node))
    # A permute after the last piece that computes only turns the result for its reader.
    turns = (torch.ops.aten.permute.default, ops.AS_STORED)
    computing = [node for node in pieces if node.target not in turns] or pieces
    # A layer that was split has several results.
    ends, read, own = list[Node](), set[Node](), origin_of(pieces[0])
    for node in reversed(computing):
        ends += [placement.last_fused(node)] * (node not in read)
        waiting = list(node.all_input_nodes)
        while waiting:
            if (source := waiting.pop()) not in read and _is_part_of(source, own):
                read.add(source)
                waiting += source.all_input_nodes
    return {
        "schemes": list(dict.fromkeys(schemes)),
        "pieces": [op_name(m.target) for n in pieces for m in _without_rounding(n)],
        "weights": [each.format for node in pieces for each in stored_weights(editor, node)],
        "gives": "; ".join(map(_stored, reversed(ends))),
    }


def _is_part_of(node: Node, origin: Origin) -> bool:
    return (
        node.meta.get("origin") is origin
        or (node.op == "call_function" and not placement.is_op(node))
        or node.target in placement.CONVERSIONS
    )


def _without_rounding(node: Node) -> list[Node]:
    return [each for each in placement.with_fused(node) if each.target is not ops.FAKE_QUANTIZE]


def _stored(node: Node) -> str:
    if not is_tensor(node):
        return ", ".join(_types(node))
    value, grid = node.meta["val"], encoding_of(node)
    dtype = grid.dtype if grid else _as_computed(value.dtype, node)
    return f"{_name(dtype)} {_shape(value.shape)}{_grid(grid)}"


def _as_computed(dtype: torch.dtype, node: Node) -> torch.dtype:
    is_half = placement.on_target(node) and placement.scheme_of(node).half
    return torch.half if is_half and dtype.is_floating_point else dtype


def _grid(grid: Encoding | None) -> str:
    return f", scale {grid.scale:.4g}, zero point {grid.zero_point}" if grid else ""


def stored_weights(editor: Editor, node: Node) -> Iterator[Weight]:
    """The constants that an op reads, before any packing by a vendor."""
    for source in tensor_inputs(node):
        value = value_of(editor, source)
        if value.data is None:
            continue
        dtype = _as_computed(value.data.dtype, node)
        count, grid = value.data.numel(), value.encoding
        size, text = count * dtype.itemsize, f"{_name(dtype)} {_shape(value.shape)}"
        if isinstance(grid, WeightEncoding):
            scales = grid.scale.numel()
            size = count * grid.bits // 8 + grid.scale.nbytes * (grid.bits < 32)
            text = f"int{grid.bits} {_shape(value.shape)}, {scales:,} scale{'s' * (scales > 1)}"
        yield Weight(source, size, text)
