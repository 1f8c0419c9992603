"""Turns a product with stacked weights, of which the data picks some, into a layer for each.

A loop visits the experts that have rows, and jumps to the layer of each by binary search.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from lowerdeck.errors import Refusal, require
from lowerdeck.forms import FORMS
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.lengths import bounds_of, new_length
from lowerdeck.ir.loops import only_if, while_loop
from lowerdeck.ir.marks import EXACT, mark
from lowerdeck.ir.nodes import ForeignOp, arg, aten, is_float, shape_of
from lowerdeck.ir.opsets import HEAVY
from lowerdeck.ir.regions import loop
from lowerdeck.ir.shapes import TensorType, example_size, same_shape
from lowerdeck.ir.tracer import Tracer, current_tracer, emit_typed, is_constant

_MOST_EXPERTS, _FEWEST_WEIGHTS = 1024, 256
# Up to this many rows, a layer takes no longer for all than for its own.
_FEW_ROWS = 4
_GROUPED = (aten._grouped_mm.default, ForeignOp("transformers.grouped_mm_fallback.default"))
_LOOKUPS = (aten.index_select.default, aten.index.Tensor)


def split_experts(editor: Editor, takes_any_rows: bool) -> None:
    """Unless `takes_any_rows`, an expert that has any row computes all, so that sizes are fixed."""
    run = functools.partial(_by_expert, takes_any_rows)
    forms: dict[Any, Any] = dict.fromkeys(_GROUPED, _grouped) | {aten.matmul.default: _picked}
    for op, function in forms.items():
        for node in [each for each in editor.graph.nodes if each.target == op]:
            if op is aten.matmul.default and not any(
                _chain(editor, x) for x in node.all_input_nodes
            ):
                continue
            was_dynamic, editor.dynamic = editor.dynamic, editor.dynamic or takes_any_rows
            try:
                result, pieces = Tracer(editor, FORMS).expand(
                    node, functools.partial(function, run)
                )
            except Refusal as refusal:
                editor.dynamic = was_dynamic
                node.meta |= {} if op is aten.matmul.default else {"not_canonical": str(refusal)}
                continue
            editor.replace(node, result)
            # The results are handed from round to round, and must not be rounded each time.
            for piece in (each for each in pieces if each.target is not aten.linear.default):
                mark(piece, EXACT)
    editor.remove_dead_code()
    for choice in editor.graph.find_nodes(op="call_function", target=aten.topk.default):
        for node in _router_of(choice) if _routes(choice) else ():
            mark(node, EXACT)


def _routes(choice: Node) -> bool:
    """Whether the positions that a `topk` gives decide which rows an expert gets."""
    seen, waiting = set[Node](), [user for user in choice.users if arg(user, 1) == 1]
    while waiting:
        node = waiting.pop()
        if node.target in (aten.nonzero.default, aten.histc.default, loop):
            return True
        if node not in seen and (node.target is aten._to_copy.default or not is_float(node)):
            seen.add(node)
            waiting += node.users
    return False


def _router_of(choice: Node) -> list[Node]:
    """The small layer that scores the experts. Rounding it would send tokens to other ones."""
    chain = [choice]
    while chain[-1].all_input_nodes and chain[-1].target not in HEAVY:
        chain.append(chain[-1].all_input_nodes[0])
    is_router = chain[-1].target is aten.linear.default and shape_of(chain[-1])[-1] <= _MOST_EXPERTS
    return chain if is_router else []


def _grouped(
    run: Callable[..., Tensor],
    x: Tensor,
    stack: Tensor,
    ends: Any,
    bias: Any = None,
    dtype: Any = None,
) -> Tensor:
    is_usual = x.ndim == 2 and stack.ndim == 3 and ends is not None and bias is None
    require(is_usual and is_constant(stack), "it is not of rows by a stack of constant weights")
    owners = (torch.arange(x.shape[0])[:, None] >= ends).sum(1)
    return run(x[:, None], stack.mT, owners)[:, 0].to(dtype or x.dtype)


def _picked(run: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    tracer = current_tracer()
    is_right = bool(chain := _chain(tracer.editor, arg(tracer.like, 1)))
    lookup, *moves = chain or _chain(tracer.editor, arg(tracer.like))
    stack, owners = tracer.editor.constants[arg(lookup)], tracer.wrap(lookup.all_input_nodes[1])
    x, shape = (a, [*b.shape[:-2], b.shape[-1], b.shape[-2]]) if is_right else (b.mT, a.shape)
    # Strides show how the picked weights have been moved, with what is summed over last.
    moved = _as_moved(lookup, moves).mT if is_right else _as_moved(lookup, moves)
    if not (moved.is_contiguous() and moved.shape[-1] == stack.shape[2]):
        is_turned = moved.mT.is_contiguous() and moved.mT.shape[-2:] == stack.shape[1:]
        require(is_turned, "it sums over more than one axis of a weight")
        stack = stack.mT
    (*batch, outputs, width), rows = shape, x.shape[-2]
    require(same_shape(torch.broadcast_shapes(batch, x.shape[:-2]), batch), "its weights repeat")
    each, count = outputs // stack.shape[1], owners.numel()
    x = x.unsqueeze(-3).expand(*batch, each, rows, width).reshape(count, rows, width)
    owners = torch.where(owners < 0, owners + len(stack), owners).reshape(count)
    y = run(x, stack, owners).reshape(*batch, each, rows, stack.shape[1]).transpose(-3, -2)
    y = y.reshape(*batch, rows, outputs)
    return y if is_right else y.mT


def _chain(editor: Editor, node: Node) -> list[Node]:
    """The lookup in a stack of weights that a value comes from, and the moves after it, if any."""
    chain = [node]
    while chain[0].target in (aten.reshape.default, aten.permute.default):
        chain.insert(0, arg(chain[0]))
    lookup = chain[0]
    stack = editor.constants.get(arg(lookup)) if lookup.target in _LOOKUPS else None
    if stack is None or stack.ndim != 3 or not is_float(lookup) or len(lookup.all_input_nodes) != 2:
        return []
    index = lookup.all_input_nodes[1]
    is_by_first = arg(lookup, 1) in (0, [index]) and index.meta["val"].dtype.itemsize > 1
    is_worth_it = len(stack) <= _MOST_EXPERTS and math.prod(stack.shape[1:]) >= _FEWEST_WEIGHTS
    return chain if is_by_first and is_worth_it else []


def _as_moved(lookup: Node, moves: list[Node]) -> Tensor:
    x = torch.empty(list(map(example_size, shape_of(lookup))), device="meta")
    with contextlib.suppress(RuntimeError):
        for move in moves:
            is_permute = move.target is aten.permute.default
            x = (
                x.permute(arg(move, 1))
                if is_permute
                else x.view(*map(example_size, shape_of(move)))
            )
        return x
    raise Refusal("its weights are mixed up")


def _by_expert(takes_any_rows: bool, x: Tensor, stack: Tensor, owners: Tensor) -> Tensor:
    """`x` is [rows, any, inputs], and `stack` [experts, outputs, inputs]. Each row has an owner."""
    most = bounds_of(x.shape[0])[1]
    require(most is not None, "its rows have no upper bound")
    count, is_few = len(stack), (most or 0) * example_size(x.shape[1]) <= _FEW_ROWS

    def after(expert: Any, owners: Tensor) -> Tensor:
        return torch.where(owners > expert, owners, count).amin(0, True)

    def step(expert: Tensor, total: Tensor, x: Tensor, owners: Tensor) -> list[Tensor]:
        own = owners == expert
        if is_few and takes_any_rows and isinstance(count_of_rows := x.shape[0], int):
            # The host copies whole rows ten times as quickly as it broadcasts a condition.
            both = torch.cat([total, _layer_of(stack, 0, expert, x)[0]])
            old, new = torch.arange(2 * count_of_rows).chunk(2)
            total = both.index_select(0, torch.where(own, new, old))
        elif is_few or not takes_any_rows:
            total = torch.where(own[:, None, None], _layer_of(stack, 0, expert, x)[0], total)
        else:
            length = new_length(current_tracer().editor.fake_mode.shape_env, 1, most or 1)
            rows = emit_typed(TensorType((length, 1), torch.int64), aten.nonzero.default, own)
            rows = emit_typed(TensorType((length,), torch.int64), aten.reshape.default, rows, [-1])
            total = total.index_put([rows], _layer_of(stack, 0, expert, x.index_select(0, rows))[0])
        return [after(expert, owners), total]

    state = [after(-1, owners.long()), torch.zeros(*x.shape[:2], stack.shape[1], dtype=x.dtype)]
    return while_loop(lambda expert, *_: expert < count, step, state, [x, owners.long()])[1]


def _layer_of(stack: Tensor, first: int, expert: Tensor, x: Tensor) -> list[Tensor]:
    """`stack` holds the weights of the experts from `first` on."""
    if len(stack) == 1:
        return [F.linear(x, stack[0])]
    half = len(stack) // 2
    lower = functools.partial(_layer_of, stack[:half], first)
    upper = functools.partial(_layer_of, stack[half:], first + half)
    return only_if(expert < first + half, lower, upper, [expert, x])
