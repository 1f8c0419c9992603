"""Fits each layer's rounding and bias to what it really gets, from the first layer to the last.

The graph runs on all calls at once, one op at a time, both in float and quantized. So a layer can
make up for the errors of those before it (Li et al., 2025), and only live values are in memory.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.accuracy.recovery.layers import came_quantized
from lowerdeck.accuracy.recovery.rounding import Moments, Rounder, nearest, tamed
from lowerdeck.accuracy.runs import Call, arguments, for_every_row, whole
from lowerdeck.formats.weights import BIAS, WEIGHT
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.nodes import arg, aten
from lowerdeck.ir.opsets import LAYERS
from lowerdeck.ir.origin import origin_of
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.quantize.tuning import Rounding, Tuning, fingerprint
from lowerdeck.quantize.weights import WEIGHT_FORMAT
from lowerdeck.util import progress

_MOST_ROWS = 2048  # from one call


class _Lockstep:
    def __init__(self, final: Editor, calls: Sequence[Call]) -> None:
        self._final, self._calls = final, calls
        self._runs = UnroundedRun(final.program), Evaluator(final.program)
        for run in self._runs:
            run.overrides = for_every_row(final)
        # Weights and biases that have been fitted, in place of the graph's own.
        self.fitted: dict[Node, Callable[[], Tensor]] = {}

    def visit(self, layers: Sequence[Node], task: str, rounded: bool = True) -> Iterator[Node]:
        """Yields each layer just before it runs."""
        self._values = [
            [arguments(self._final, call) for call in self._calls] for _ in range(1 + rounded)
        ]
        node = next(iter(self._final.graph.nodes))
        for layer in progress.track(layers, task):
            while node is not layer:
                self._step(node)
                node = node.next
            yield layer
        self._values = []

    def inputs(self, layer: Node) -> Iterator[tuple[Tensor, Tensor]]:
        """For each call, in float and as the quantized graph has it."""
        return zip(*(self._of(arg(layer), side) for side in (0, -1)), strict=True)

    def results(self, node: Node, side: int) -> Iterator[Any]:
        """In float on side 0. Weights are made anew for each op, since they are large."""
        run = self._runs[side]
        held = [
            source for source in node.all_input_nodes if source.target is ops.DEQUANTIZE_CONSTANT
        ]
        weights = {source: self._constant(source, side) for source in held}
        for values in self._values[side]:
            run.env = {source: whole(values.get(source)) for source in node.all_input_nodes}
            run.env |= weights
            yield run.run_node(node)
        run.env = {}

    def _of(self, node: Node, side: int) -> list[Tensor]:
        return [whole(values[node]) for values in self._values[side]]

    def _constant(self, node: Node, side: int) -> Tensor:
        if side == 0:
            return node.meta["exact"]
        if node in self.fitted:
            return self.fitted[node]()
        held = self._final.constants
        return ops.DEQUANTIZE_CONSTANT(held[arg(node)], held[arg(node, 1)], *node.args[2:])

    def _step(self, node: Node) -> None:
        if node.op == "placeholder" or node.target is ops.DEQUANTIZE_CONSTANT:
            return
        # What only the output reads, such as a cache's new value, is not needed here.
        spent = [
            s for s in node.all_input_nodes if max(u for u in s.users if u.op != "output") is node
        ]
        for side, calls in enumerate(self._values):
            for result, values in zip(self.results(node, side), calls, strict=True):
                values[node] = result
                for source in spent:
                    values.pop(source, None)


def _quantized_layers(final: Editor) -> list[Node]:
    return [
        node
        for node in final.graph.nodes
        if ops.plain_op(node.target) in LAYERS and WEIGHT_FORMAT in arg(node, WEIGHT).meta
        if arg(node).target is not ops.DEQUANTIZE_CONSTANT and not came_quantized(node)
    ]


@torch.no_grad()
def rounded_weights(final: Editor, calls: Sequence[Call], tuning: Tuning) -> list[Tuning]:
    """A weight that `tuning` has already is another method's too, and stays as it is."""
    lockstep, found = _Lockstep(final, calls), dict(tuning.roundings)
    every = [n for n in final.graph.nodes if WEIGHT_FORMAT in n.meta]
    keys = {n: (fingerprint(n.meta["exact"]), n.meta[WEIGHT_FORMAT]) for n in every}
    waiting = {n for n in every if keys[n] not in found and not any(map(came_quantized, n.users))}

    def settle(weight: Node, rounder: Rounder | None) -> None:
        counts = list(final.constants[arg(weight, 1)].shape)
        round_ = rounder.round if rounder else nearest
        result = found[keys[weight]] = round_(weight.meta["exact"], counts, keys[weight][1])
        lockstep.fitted[weight] = lambda: _real(result)

    layers = [n for n in _quantized_layers(final) if arg(n, WEIGHT) in waiting and _has_rows(n)]
    for weight in sorted(waiting - {arg(layer, WEIGHT) for layer in layers}):
        settle(weight, None)
    # A weight with several readers is needed before the last of them has its input.
    shared, sums = [n for n in layers if len(arg(n, WEIGHT).users) > 1], dict[Node, Moments]()
    for layer in lockstep.visit(shared, "rounding shared weights", rounded=False):
        _add_rows(sums.setdefault(arg(layer, WEIGHT), Moments.empty()), layer, lockstep)
    for weight, moments in sums.items():
        is_table = any(user.target is aten.embedding.default for user in weight.users)
        settle(weight, Rounder(moments, is_table) if moments.rows else None)
    last, rounder = None, None
    for layer in lockstep.visit([n for n in layers if n not in shared], "rounding weights"):
        if (reads := _what_it_reads(layer)) != last:
            moments = _add_rows(Moments.empty(), layer, lockstep)
            last, rounder = reads, Rounder(moments) if moments.rows else None
        settle(arg(layer, WEIGHT), rounder)
    return [dataclasses.replace(tuning, roundings=found)] * bool(found)


@torch.no_grad()
def corrected_biases(final: Editor, calls: Sequence[Call], tuning: Tuning) -> list[Tuning]:
    """Gives each integer layer's channels the means of float's (Nagel et al., 2019)."""
    lockstep, shifts = _Lockstep(final, calls), {}
    layers = [
        node
        for node in _quantized_layers(final)
        if arg(node, BIAS) is not None and arg(node, BIAS).target is ops.DEQUANTIZE_CONSTANT
        if len(arg(node, WEIGHT).users) == 1
    ]
    for layer in lockstep.visit(layers, "correcting biases"):
        axis = 1 if layer.target is aten.convolution.default else -1
        pairs = zip(lockstep.results(layer, 0), lockstep.results(layer, 1), strict=True)
        rows = ((x - y).movedim(axis, -1).reshape(-1, x.shape[axis]) for x, y in pairs)
        errors = [tamed(each).mean(0) if len(each) else each.sum(0) for each in rows]
        each = torch.stack(errors).nan_to_num(0, 0, 0)
        # The part of the mean that is only the chance of these calls is left out.
        mean, chance = each.mean(0), each.var(0, correction=0).mean() / max(len(each) - 1, 1)
        shift = mean * (1 - chance / mean.square().mean()).nan_to_num(0).clamp(min=0)
        shifts[fingerprint(arg(layer, WEIGHT).meta["exact"]), origin_of(layer).name] = shift
        bias = arg(layer, BIAS).meta["exact"] + shift
        lockstep.fitted[arg(layer, BIAS)] = bias.clone
    return [dataclasses.replace(tuning, bias_shifts=shifts)] * bool(shifts)


def _real(rounding: Rounding) -> Tensor:
    return ops.DEQUANTIZE_CONSTANT(rounding.integers, rounding.scale, 0, 0)


def _has_rows(layer: Node) -> bool:
    """Whether it is a product of its weight with rows, which a transposed convolution is not."""
    return layer.target is aten.linear.default or not arg(layer, 6)


def _what_it_reads(layer: Node) -> object:
    source = arg(layer)
    if layer.target is not aten.linear.default:
        return layer
    return (arg(source), "by rows") if source.target is ops.FAKE_QUANTIZE_ROWS else source


def _add_rows(moments: Moments, layer: Node, lockstep: _Lockstep) -> Moments:
    waiting: list[Tensor] = []
    for at, pair in enumerate(lockstep.inputs(layer)):
        if pair[0].numel() and pair[0].shape == pair[1].shape:
            waiting.append(torch.stack([_rows(layer, x, at) for x in pair]).nan_to_num_(0, 0, 0))
        # One large product is far quicker than many small ones.
        if sum(each.shape[2] for each in waiting) >= _MOST_ROWS:
            moments.add(*torch.cat(waiting, 2))
            waiting = []
    if waiting:
        moments.add(*torch.cat(waiting, 2))
    return moments


def _rows(layer: Node, x: Tensor, seed: int) -> Tensor:
    """What the weight is multiplied with, as [groups, rows, columns]."""
    if layer.target is aten.linear.default:
        return x.reshape(1, -1, x.shape[-1])
    x = x if layer.target is aten.convolution.default else x.permute(ops.TO_CHANNELS_FIRST)
    window = arg(layer, WEIGHT).meta["val"].shape[2:]
    strides, padding, gaps = (arg(layer, position) for position in (3, 4, 5))
    x = torch.nn.functional.pad(x, [amount for amount in reversed(padding) for _ in range(2)])
    for axis, (size, stride, gap) in enumerate(zip(window, strides, gaps, strict=True), 2):
        x = x.unfold(axis, (size - 1) * gap + 1, stride)[..., ::gap]
    x = x.movedim(1, 1 + len(window))
    places = x.shape[: 1 + len(window)]
    picked = torch.randperm(places.numel(), generator=torch.Generator().manual_seed(seed))
    rows = x[torch.unravel_index(picked[:_MOST_ROWS], places)]
    return rows.reshape(len(rows), arg(layer, 8), -1).transpose(0, 1)
