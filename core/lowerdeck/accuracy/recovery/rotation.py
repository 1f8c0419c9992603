"""Turns a residual stream, so that what a few channels hold is spread over all of them.

A plain norm commutes with a rotation that keeps the all-ones direction. So the layers that write
to the stream can turn it, and those that read it can turn it back, at no cost when it runs. This
is the computational invariance of SliceGPT and QuaRot (Ashkboos et al., 2024).
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.accuracy.recovery.axes import kept_axes
from lowerdeck.accuracy.recovery.gains import ROW_NORMS, fold_gains, gain_of, spell_out_gain
from lowerdeck.accuracy.recovery.layers import Shared, channel_axis, owns_weights
from lowerdeck.accuracy.recovery.spreading import spreading
from lowerdeck.accuracy.runs import Call, few_of, run_call
from lowerdeck.formats.weights import has_weights, weight_position
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.nodes import arg, aten, dtype_of, is_size, rank_of, shape_of
from lowerdeck.ir.origin import TURNED, origin_of
from lowerdeck.ir.shapes import example_numel, inverse, same_size
from lowerdeck.ir.treatments import treat, treatment_of
from lowerdeck.passes.canonical.batch_norm import fold_into_weights
from lowerdeck.pipeline.cost_model import operations

# Where something else than a layer meets the stream, a new layer turns it. All of those together
# may add this share to the model's weights, and to its work.
_MOST_ADDED = 0.015
_NARROWEST, _CALLS = 16, 4
_Value = tuple[Node, int]  # with its axis of channels


def rotate_streams(
    editor: Editor, calls: Sequence[Call], shared: Shared, precision: str | None
) -> bool:
    """Says whether it has turned any. `precision` is for the layers that it adds."""
    fold_gains(editor, shared)
    layers = [node for node in editor.graph.nodes if has_weights(editor, node)]
    weights_left = _MOST_ADDED * sum(example_numel(shape_of(arg(n, 1))) for n in layers)
    work_left = _MOST_ADDED * sum(map(operations, layers))
    starts = dict(filter(None, map(_normalized, editor.graph.nodes)))
    peaks = _largest_rows(editor, calls, starts) if starts else {}
    seen, turned = set[Node](), False
    for start in peaks:
        if start in seen:
            continue
        stream = _Stream(editor, (start, starts[start]), shared)
        seen |= stream.axes.keys()
        if stream.is_sound and stream.weights <= weights_left and stream.work <= work_left:
            weights_left, work_left = weights_left - stream.weights, work_left - stream.work
            own = [node for node in peaks if stream.axes.get(node) == starts[node]]
            stream.turn(spreading(torch.cat([peaks[node] for node in own])), precision)
            turned = True
    fold_into_weights(editor)
    return turned


def _largest_rows(
    editor: Editor, calls: Sequence[Call], axes: dict[Node, int]
) -> dict[Node, Tensor]:
    """For each value that is not a constant or empty, its largest row in each call."""
    found: dict[Node, list[Tensor]] = {}

    def keep(node: Node, value: Any) -> None:
        if node in axes and node not in editor.constants and value.numel():
            rows = value.movedim(axes[node], -1).reshape(-1, value.shape[axes[node]])
            rows = rows.nan_to_num(0, 0, 0)
            found.setdefault(node, []).append(rows[rows.norm(dim=1).argmax()].clone())

    with torch.no_grad():
        for call in few_of(calls, editor, _CALLS):
            run_call(Evaluator(editor.program, keep), editor, call)
    return {node: torch.stack(rows) for node, rows in found.items()}


def _turned(data: Tensor, axis: int, rotation: Tensor) -> Tensor:
    return (data.movedim(axis, -1) @ rotation).movedim(-1, axis).contiguous()


def _normalized(node: Node) -> _Value | None:
    """What a norm reads, whether that is one op or is spelled out with a mean of squares."""
    if node.target in ROW_NORMS and len(arg(node, 1)) == 1:
        value = arg(node), rank_of(node) - 1
    elif node.target is aten.mean.dim and len(arg(node, 1)) == 1 and _is_square(arg(node)):
        value = arg(arg(node)), arg(node, 1)[0]
    else:
        return None
    width = shape_of(value[0])[value[1]]
    is_wide = isinstance(width, int) and width >= _NARROWEST
    return value if is_wide and dtype_of(value[0]) == torch.float32 else None


def _is_square(node: Node) -> bool:
    return node.target is aten.mul.Tensor and arg(node) is arg(node, 1)


def _sums_channels(node: Node, axis: int) -> bool:
    return node.target in (aten.mean.dim, aten.sum.dim_IntList) and axis in arg(node, 1)


class _Stream:
    """The values that have to turn together, and what writes and reads them."""

    def __init__(self, editor: Editor, start: _Value, shared: Shared) -> None:
        self._editor, self._shared = editor, shared
        self._width: int = shape_of(start[0])[start[1]]
        self.axes: dict[Node, int] = {}
        self.is_sound = True
        self._writers, self._readers, self._entries = list[Node](), list[Node](), list[Node]()
        self._constants: list[tuple[Node, Node, int]] = []
        self._exits: dict[Node, list[Node]] = {}
        waiting = [start]
        while waiting:
            node, axis = waiting.pop()
            if node not in self.axes:
                self.axes[node] = axis
                waiting += [*self._sources(node, axis), *self._users(node, axis)]
            self.is_sound &= self.axes[node] == axis
        self._gained = [n for n in self.axes if n.target in ROW_NORMS and any(gain_of(n))]
        self._gained = [n for n in self._gained if n not in self._entries]
        edges = [*self._entries, *self._exits, *self._gained]
        self.weights = len(edges) * self._width**2
        self.work = sum(example_numel(shape_of(node)) * self._width for node in edges)

    def _operands(self, node: Node, axis: int) -> list[_Value] | None:
        """Those that turn with the result, if the op commutes with turning."""
        op, rank = node.target, rank_of(node)
        if kept := kept_axes(node):
            return [(arg(node), before) for before in kept if kept[before] == axis] or None
        if op in ROW_NORMS:
            return [(arg(node), axis)] if axis == rank - 1 and len(arg(node, 1)) == 1 else None
        if op is aten.cat.default:
            return None if arg(node, 1) == axis else [(each, axis) for each in arg(node)]
        if op not in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor):
            return None
        aligned = [(x, axis - rank + rank_of(x)) for x in node.args if isinstance(x, Node)]
        full = [(x, at) for x, at in aligned if at >= 0 and same_size(shape_of(x)[at], self._width)]
        if any(dtype_of(x) != torch.float32 for x, _ in full):
            return None
        if op in (aten.add.Tensor, aten.sub.Tensor):
            return full
        is_linear = len(full) == 1 and (op is aten.mul.Tensor or full[0][0] is arg(node))
        return full if is_linear else None

    def _is_layer(self, node: Node, axis: int) -> bool:
        is_dense = node.target is not aten.convolution.default or arg(node, 8) == 1
        is_own = owns_weights(self._editor, node, self._shared)
        return is_own and is_dense and channel_axis(node) == axis

    def _sources(self, node: Node, axis: int) -> Iterator[_Value]:
        if self._is_layer(node, axis):
            self._writers.append(node)
        elif (operands := self._operands(node, axis)) is None:
            self._entries.append(node)
        else:
            for source, at in operands:
                if source in self._editor.constants:
                    self._constants.append((node, source, at))
                else:
                    # What has been through a norm's gain has left the stream.
                    self.is_sound &= not (source.target in ROW_NORMS and any(gain_of(source)))
                    yield source, at

    def _users(self, node: Node, axis: int) -> Iterator[_Value]:
        if node.target in ROW_NORMS and any(gain_of(node)) and node not in self._entries:
            return
        for user in node.users:
            is_power = _is_square(user) and all(_sums_channels(u, axis) for u in user.users)
            if is_size(user) or is_power or _sums_channels(user, axis):
                continue
            if self._is_layer(user, axis):
                self._readers.append(user)
            elif (at := self._axis_after(user, (node, axis))) is not None:
                yield user, at
            elif node not in self._entries:
                self._exits.setdefault(node, []).append(user)

    def _axis_after(self, user: Node, value: _Value) -> int | None:
        is_tensor = user.op == "call_function" and isinstance(user.meta.get("val"), Tensor)
        axes = range(rank_of(user)) if is_tensor else ()
        return next((at for at in axes if value in (self._operands(user, at) or ())), None)

    def turn(self, rotation: Tensor, precision: str | None) -> None:
        editor, held = self._editor, self._editor.constants
        for layer in self._readers:
            editor.set_operand(layer, 1, _turned(held[arg(layer, 1)], 1, rotation))
        for layer in self._writers:
            is_table = weight_position(layer) == 0
            for position, axis in [(0, 1)] if is_table else [(1, 0), (2, 0)]:
                if arg(layer, position) is not None:
                    data = _turned(held[arg(layer, position)], axis, rotation)
                    editor.set_operand(layer, position, data)
        for user, source, axis in self._constants:
            user.replace_input_with(source, editor.constant(_turned(held[source], axis, rotation)))
        for norm in self._gained:
            spell_out_gain(editor, norm)
            self._exits[norm] = list(norm.users)
        inside = self.axes.keys() - {*self._entries, *self._writers} | {*self._readers}
        for node in self._entries:
            users = [user for user in node.users if user in inside]
            self._convert(node, users, rotation.T.contiguous(), precision)
        for node, users in self._exits.items():
            self._convert(node, users, rotation.clone(), precision)

    def _convert(
        self, node: Node, users: list[Node], weight: Tensor, precision: str | None
    ) -> None:
        editor, axis = self._editor, self.axes[node]
        order = [*(other for other in range(rank_of(node)) if other != axis), axis]
        like = node if node.op == "call_function" else users[0]
        with editor.graph.inserting_before(min(users)):
            rows = editor.permute(node, order, like)
            layer = editor.call(aten.linear.default, (rows, weight, None), {}, like)
            result = editor.permute(layer, inverse(order), like)
        origin, asked = origin_of(like), treatment_of(like)
        layer.meta["origin"] = dataclasses.replace(origin, name=f"{origin.name}{TURNED}")
        treat(layer, precision=asked.precision or precision, keep_on_host=asked.keep_on_host)
        for user in users:
            user.replace_input_with(node, result)
