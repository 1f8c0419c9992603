"""Removes in-place ops, paying for torch's functionalization only when an alias sees a write."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, GraphModule, Node

from lowerdeck import constants
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, dtype_of, functional_variant, is_composite, is_tensor
from lowerdeck.ir.program import adopt, copy_program, inputs_with_specs, results, sync_signature
from lowerdeck.ir.state import is_shared
from lowerdeck.passes.attention.llama_ops import spell_out_llama_ops
from lowerdeck.passes.canonical.blocks import inline_idle_blocks
from lowerdeck.passes.canonical.view_writes import spell_out_view_writes

# Export keeps `vmap` as calls of this module, which tracing again turns into plain ops.
_TRANSFORMS = "torch._functorch.predispatch"
# Composite ops may return an operand whatever their schema says, as `dropout` does. These never do.
_ALWAYS_FRESH = (
    "conv", "linear", "matmul", "batch_norm", "layer_norm", "group_norm", "instance_norm", "relu6",
    "prelu", "softmax", "max_pool", "avg_pool", "adaptive_", "upsample_", "scaled_dot", "pad",
)  # fmt: skip
_UNMARKED_VIEWS = ("broadcast_tensors", "meshgrid", "atleast_", "einsum")


def remove_mutation(program: ExportedProgram) -> None:
    casts_by_itself = inline_idle_blocks(program.graph_module)
    spell_out_llama_ops(program)
    written = constants.mutated_targets(program)
    buffers = {
        node: str(spec.target)
        for node, spec in inputs_with_specs(program)
        if spec.kind == InputKind.BUFFER and spec.target not in written
    }
    writes = [n for n in program.graph.nodes if _writes(n) and is_tensor(n) and _keeps_dtype(n)]
    spell_out_view_writes(program.graph, writes, _may_alias)
    swaps = _unobserved_writes(program.graph, set(buffers))
    bodies = [m for m in program.graph_module.modules() if isinstance(m, GraphModule)][1:]
    writes_within = any(_writes(node) for body in bodies for node in body.graph.nodes)
    calls = (node.target for body in (program.graph_module, *bodies) for node in body.graph.nodes)
    has_vmap = any(getattr(op, "__module__", "") == _TRANSFORMS for op in calls)
    if swaps is None or writes_within or casts_by_itself or has_vmap:
        sync_signature(program)
        with warnings.catch_warnings(action="ignore"):
            copy = _with_own_sources(copy_program(program))
            adopt(program, copy.run_decompositions(_unmarked_views(copy)))
        return
    latest: dict[str, Node] = {}
    for node, functional in swaps:
        node.target = functional
        if arg(node) in buffers and functional is not aten.detach.default:
            buffers[node] = buffers[arg(node)]
            latest[buffers[node]] = node
    write_back(program, latest)
    sync_signature(program)


def write_back(program: ExportedProgram, values: Mapping[str, Node]) -> None:
    """Make each value the one that the buffer of that name holds after a call."""
    if values:
        specs = [
            OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(node.name), name)
            for name, node in values.items()
        ]
        program.graph_signature.output_specs[:0] = specs
        program.graph.output_node().args = ((*values.values(), *results(program.graph)),)
        program.graph_module.recompile()


def drop_unread_state(editor: Editor) -> None:
    """A buffer that each call overwrites before it reads it holds nothing for the next."""
    program, dropped = editor.program, set()
    for node, spec in inputs_with_specs(program):
        is_state = spec.kind == InputKind.BUFFER and node not in editor.constants
        if is_state and not (node.users or is_shared(node)):
            dropped.add(spec.target)
            editor.constants[node] = constants.stored_tensor(program, spec)
    if dropped:
        specs = program.graph_signature.output_specs
        kept = [
            pair
            for pair in zip(results(program.graph), specs, strict=True)
            if pair[1].target not in dropped
        ]
        specs[:] = [spec for _, spec in kept]
        program.graph.output_node().args = (tuple(node for node, _ in kept),)
        editor.remove_dead_code()


def _with_own_sources(program: ExportedProgram) -> ExportedProgram:
    """PyTorch tells writes apart by the name of the value, so no two may write the same one."""
    graph = program.graph
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        source = node.args[1]
        if isinstance(source, Node) and len(source.users) > 1:
            with graph.inserting_before(node):
                clone = graph.call_function(aten.clone.default, (source,))
            clone.meta = dict(node.meta, val=source.meta["val"])
            node.update_arg(1, clone)
    program.graph_module.recompile()
    return program


def _unmarked_views(program: ExportedProgram) -> dict[Any, Any]:
    """Left whole, these would pass for copies, and a later write would not show through them."""
    bodies = (m for m in program.graph_module.modules() if isinstance(m, GraphModule))
    ops: set[Any] = {node.target for body in bodies for node in body.graph.nodes}
    found = [op for op in ops if is_composite(op) and op.__name__.startswith(_UNMARKED_VIEWS)]
    table = torch.export.default_decompositions() if found else {}
    return {op: table[op] for op in found if op in table}


def _writes(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _unobserved_writes(graph: Graph, state: set[Node]) -> list[tuple[Node, OpOverload]] | None:
    """Each in-place op with its functional variant, or None if some write shows elsewhere.

    `state` holds the buffers, which may be written as a whole, though not through a view.
    """
    if not any(map(_writes, graph.nodes)):
        return []
    position = {node: index for index, node in enumerate(graph.nodes)}
    storages: dict[Node, set[Node]] = {}
    last_read: dict[Node, int] = {}
    swaps = []
    for node in graph.nodes:
        shared = {node}
        if _writes(node):
            target, functional = node.args[0], functional_variant(node.target)
            if functional is None or not isinstance(target, Node):
                return None
            if not _keeps_dtype(node):
                return None
            # Export marks a tensor literal by detaching its private copy in place.
            if node.target is aten.detach_.default:
                shared |= storages[target]
            elif any(last_read[s] > position[node] for s in storages[target]):
                return None
            elif target in state:
                state.add(node)
            elif any(s.op == "placeholder" or s in state for s in storages[target]):
                return None
            swaps.append((node, functional))
        elif _may_alias(node.target):
            shared = shared.union(*(storages[source] for source in node.all_input_nodes))
        storages[node] = shared
        for storage in shared:
            last_read[storage] = max(
                [last_read.get(storage, 0), *map(position.__getitem__, node.users)]
            )
    return swaps


def _keeps_dtype(node: Node) -> bool:
    """An in-place op keeps its first operand's dtype, where the functional one may promote."""
    if node.target is aten.copy_.default:
        return True
    others = [dtype_of(source) for source in node.all_input_nodes if is_tensor(source)]
    return all(torch.promote_types(dtype_of(node), other) == dtype_of(node) for other in others)


@functools.cache
def _may_alias(op: Any) -> bool:
    if not isinstance(op, OpOverload):
        return isinstance(op, HigherOrderOperator) or callable(op)
    if op.is_view or op is aten._unsafe_view.default:
        return True
    return is_composite(op) and not op.overloadpacket.__name__.startswith(_ALWAYS_FRESH)
