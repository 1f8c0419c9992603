"""Decides how each attention runs: whole on the target, on a cache kernel, or in pieces."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from lowerdeck.errors import Refusal, require
from lowerdeck.formats.placement import put_on_host
from lowerdeck.forms import FORMS
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, dtype_of, rank_of, shape_of
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.ir.program import inputs_with_specs, results
from lowerdeck.ir.shapes import is_static, same_shape, same_size, type_of
from lowerdeck.ir.tracer import Tracer, emit_typed
from lowerdeck.passes.attention.positions import Positions
from lowerdeck.passes.attention.spelled import fuse_spelled_attention
from lowerdeck.passes.canonical.cleanup import merge_duplicates
from lowerdeck.rewrites.attention import attention_as_products, bias_of, only_live

ATTENTION = aten.scaled_dot_product_attention.default
KERNEL_REASON = "the runner has a kernel that works on the cache in place"
_HEADS_FIRST = [0, 2, 1, 3]
# With a mask the kernel reads all that it is given. Copying a window out pays if so many would fit.
_WINDOWS_IN_CACHE = 2


def take_attention_apart(editor: Editor) -> None:
    """Done before any op is placed, so that each piece finds its own place and format."""
    nodes, tracer = (
        editor.graph.find_nodes(op="call_function", target=ATTENTION),
        Tracer(editor, FORMS),
    )
    for node in nodes:
        _share_heads(node)
        _replace(tracer, node, attention_as_products)
    if nodes:
        editor.remove_dead_code()
        merge_duplicates(editor)


def _replace(tracer: Tracer, node: Node, function: Callable[..., Any]) -> bool:
    try:
        result, pieces = tracer.expand(node, function)
    except Refusal:
        return False  # Legalization names an op that is left with no way to run.
    for piece in pieces:
        if piece.target in (ops.ATTEND, ops.WRITE_CACHE):
            put_on_host(piece, KERNEL_REASON)
    tracer.editor.replace(node, result)
    return True


def _share_heads(node: Node) -> None:
    """Models repeat each head of keys and values for its group of queries, which is a copy."""
    key, value = (_unrepeated(arg(node, index)) for index in (1, 2))
    if key and value and rank_of(arg(node)) == 4 and shape_of(key)[1] == shape_of(value)[1]:
        node.args, node.kwargs = (
            (arg(node), key, value, *node.args[3:]),
            {**node.kwargs, "enable_gqa": True},
        )


def _unrepeated(node: Node) -> Node | None:
    chain = [node]
    for op in (aten.reshape.default, aten.expand.default, aten.reshape.default):
        if chain[-1].target is not op:
            return None
        chain.append(arg(chain[-1]))
    whole, repeated, lone, source = map(shape_of, chain)
    if (len(whole), len(repeated), len(source)) != (4, 5, 4) or not is_static(repeated[1:3]):
        return None
    (batch, heads, *rest), times = source, repeated[2]
    wanted = [batch, heads * times, *rest], [batch, heads, times, *rest], [batch, heads, 1, *rest]
    return chain[-1] if all(map(same_shape, (whole, repeated, lone), wanted)) else None


def use_cache_kernels(editor: Editor) -> None:
    """Write each cache in place, and attend to it where it lies."""
    _CacheKernels(editor).run()


class _CacheKernels:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._tracer = editor, Tracer(editor, FORMS)
        program = editor.program
        pairs = zip(results(editor.graph), program.graph_signature.output_specs, strict=True)
        after = {spec.target: n for n, spec in pairs if spec.kind == OutputKind.BUFFER_MUTATION}
        # Each buffer that can be a cache, with its value after the call.
        self._caches = {
            node: after[spec.target]
            for node, spec in inputs_with_specs(program)
            if spec.kind == InputKind.BUFFER and spec.target in after
            if (rank_of(node), dtype_of(node)) == (4, torch.float32)
        }
        self._positions = functools.cache(functools.partial(Positions, editor))
        self._written: dict[Node, Positions] = {}

    def run(self) -> None:
        for cache, after in self._caches.items():
            if list(cache.users) == [after] and (found := _write_of(after)) and arg(after) is cache:
                self._write_in_place(cache, after, *found)
        if self._written:
            fuse_spelled_attention(self._editor, self._reads_a_cache)
        for node in self._editor.graph.find_nodes(op="call_function", target=ATTENTION):
            _share_heads(node)
            self._attend(node)
        self._editor.remove_dead_code()
        merge_duplicates(self._editor)

    def _reads_a_cache(self, node: Node) -> bool:
        while node.target in (*MOVEMENT, aten.index_select.default):
            node = arg(node)
        return node in self._written

    def _write_in_place(self, cache: Node, write: Node, axis: int, index: Node) -> None:
        capacity = shape_of(cache)[axis]
        positions = self._positions(index, capacity)

        def in_place(cache: Tensor, *args: Any) -> Tensor:
            at, rows = (args[1], args[2]) if isinstance(args[0], int) else (args[0][axis], args[1])
            shape = [*cache.shape[:axis], at.shape[0], *cache.shape[axis + 1 :]]
            rows = rows.reshape(*[1] * (4 - rows.ndim), *rows.shape)
            require(same_shape(rows.shape, shape), "its rows are broadcast")
            at = (
                at.long()
                if isinstance(args[0], int)
                else torch.where(at < 0, at + capacity, at).long()
            )
            at = at[0] if positions.count_up else at
            return emit_typed(type_of(cache), ops.WRITE_CACHE, cache, rows, at, axis)

        if _replace(self._tracer, write, in_place):
            self._written[next(iter(cache.users))] = positions

    def _attend(self, node: Node) -> None:
        (key, axis), (value, other_axis) = (_as_stored(arg(node, index)) for index in (1, 2))
        held = (arg(x) if x.target is aten.index_select.default else x for x in (key, value))
        is_state = all(each in self._caches or each in self._written for each in held)
        query, mask, is_top_left = shape_of(arg(node)), arg(node, 3), arg(node, 5)
        fits = axis == other_axis and shape_of(key) == shape_of(value) and len(query) == 4
        if not (is_state and fits and same_size(query[0], shape_of(key)[0])) or arg(node, 4):
            return
        positions, capacity = self._written.get(key), shape_of(key)[axis]
        is_aligned = positions and same_size(query[2], shape_of(positions.node)[0])
        window = positions.window(mask) if positions and is_aligned and mask else None

        def attend(query: Tensor, *args: Any, scale: float | None = None, **_: Any) -> Tensor:
            keys, values = (self._tracer.wrap(each) for each in (key, value))
            start, mask = None, args[2]
            if positions and window:
                first = self._tracer.wrap(positions.node).long()[0]
                reach = window + positions.counts[1] - 1
                if window == capacity:
                    start, mask = first, None
                elif reach * _WINDOWS_IN_CACHE <= capacity:
                    rows = (first - (window - 1)).clamp(0, capacity - reach) + torch.arange(reach)
                    keys, values = (each.index_select(axis, rows) for each in (keys, values))
                    mask = mask.index_select(-1, rows)
            start = torch.tensor(0) if is_top_left else start
            return _on_kernel(query, keys, values, axis, start, mask, scale)

        _replace(self._tracer, node, attend)


def _on_kernel(
    query: Tensor, key: Tensor, value: Tensor, axis: int, start: Any, mask: Any, scale: Any
) -> Tensor:
    batch, heads, length, width = query.shape
    groups, capacity = key.shape[3 - axis], key.shape[axis]
    require(heads % groups == 0, "its heads are broadcast")
    bias = live = None
    if mask is not None:
        require(start is None, "it is causal and has a mask")
        require(same_size(math.prod(mask.shape[:-2]), 1), "its mask differs from head to head")
        bias, live = bias_of(mask)
        bias = torch.atleast_2d(bias).flatten(0, -2).float().expand(length, capacity)
    rows = query if axis == 1 else query.reshape(batch * groups, heads // groups, length, width)
    rows, scale = rows.transpose(1, 2), 1 / math.sqrt(width) if scale is None else scale
    attended = emit_typed(type_of(rows), ops.ATTEND, rows, key, value, start, bias, scale, axis)
    attended = attended.transpose(1, 2).reshape(query.shape)
    return attended if live is None else only_live(attended, live)


def _write_of(node: Node) -> tuple[int, Node] | None:
    """The axis and the positions of a write to whole rows along one of the middle axes."""
    if node.target is aten.index_copy.default:
        axis, index = arg(node, 1) % 4, arg(node, 2)
    elif node.target is aten.index_put.default and not arg(node, 3):
        axis, index = len(arg(node, 1)) - 1, arg(node, 1)[-1]
        axis = 0 if any(arg(node, 1)[:-1]) else axis
    else:
        return None
    is_list = index and rank_of(index) == 1 and dtype_of(index) in (torch.int32, torch.int64)
    return (axis, index) if is_list and axis in (1, 2) else None


def _as_stored(node: Node) -> tuple[Node, int]:
    """Keys or values as their cache holds them, and its axis of time."""
    is_turned = node.target is aten.permute.default and list(arg(node, 1)) == _HEADS_FIRST
    return (arg(node), 1) if is_turned else (node, 2)
