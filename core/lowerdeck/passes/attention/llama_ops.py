"""Writes the `llama::` ops that a model already calls as plain PyTorch, which any runtime has.

Where the runner has those kernels, lowering then comes back to them as it does for any model.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.forms import FORMS
from lowerdeck.forms.elementwise import cast
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, spell_out
from lowerdeck.ir.tracer import Tracer

_WRITE, _ATTEND, _BOTH = (
    f"llama.{name}.default" for name in ("update_cache", "custom_sdpa", "sdpa_with_kv_cache")
)


def spell_out_llama_ops(program: ExportedProgram) -> None:
    """For a program that still has its mutation."""
    nodes = [node for node in program.graph.nodes if str(node.target) in (_WRITE, _ATTEND, _BOTH)]
    if not nodes:
        return
    editor = Editor(program)
    tracer = Tracer(editor, FORMS)
    for node in nodes:
        node.args, node.kwargs = spell_out(node.target, node.args, node.kwargs)
        if str(node.target) == _WRITE:
            _write(tracer, node, rows_at=0, cache_at=1, start_at=2)
            node.replace_all_uses_with(arg(node))  # It returns nothing of use.
            editor.graph.erase_node(node)
            continue
        if str(node.target) == _BOTH:
            caches = [_write(tracer, node, rows, rows + 2, start_at=5) for rows in (1, 2)]
            node.args = (arg(node), *caches, arg(node, 5), *node.args[7:])
        editor.replace(node, tracer.expand(node, _attend, fold=False)[0])
    program.graph_module.recompile()


def _write(tracer: Tracer, node: Node, rows_at: int, cache_at: int, start_at: int) -> Node:
    """Adds the write before `node`. What reads the cache after that reads its result."""
    editor, cache = tracer.editor, arg(node, cache_at)
    positions, _ = tracer.expand(node, lambda *a: _positions(a[start_at], a[rows_at]), fold=False)
    with editor.graph.inserting_before(node):
        args = (cache, 1, positions, arg(node, rows_at))
        write = editor.call(aten.index_copy.default, args, {}, node)
    write.target = aten.index_copy_.default
    cache.replace_all_uses_with(write, lambda user: user > write)
    return write


def _positions(start: Any, rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[1]) + cast(start, torch.int64)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start: Any,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    if mask is None:
        # Even when it is not causal, the kernel reads no further than its last row.
        positions = _positions(start, query)
        last = positions[:, None] if causal else positions[-1:, None]
        mask = torch.arange(key.shape[1]) <= last
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(query, key, value, mask, scale=scale, enable_gqa=True).transpose(1, 2)
