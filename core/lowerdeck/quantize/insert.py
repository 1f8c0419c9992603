"""Writes the chosen encodings into the graph, which then is its own quantized reference."""

import functools
from typing import Any

import torch
from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.formats.encodings import Encoding, encoding_of
from lowerdeck.formats.schemes import Weights
from lowerdeck.formats.targets import on_side
from lowerdeck.formats.weights import has_weights
from lowerdeck.ir import ops
from lowerdeck.ir.nodes import arg, is_float, is_size
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.ir.shapes import type_of
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.quantize.assign import Assignment, quantized_operands
from lowerdeck.quantize.calibration import Calibration
from lowerdeck.quantize.islands import in_integers, keep_cheap_ops_float
from lowerdeck.quantize.mixed_ranges import MixedRanges
from lowerdeck.quantize.placer import Placer
from lowerdeck.quantize.tables import quantize_tables
from lowerdeck.quantize.tuning import Tuning
from lowerdeck.quantize.weights import WeightStore, quantize_layer, quantized_constant

_PER_CHANNEL = "quantized_decomposed::dequantize_per_channel.out"


def quantize(placer: Placer, calibration: Calibration, tuning: Tuning) -> None:
    editor = placer.editor
    weights = WeightStore(tuning)
    came_quantized = bool(editor.graph.find_nodes(op="call_function", target=ops.FAKE_QUANTIZE))
    if not came_quantized:
        placed = map(placement.scheme_of, filter(placement.on_target, editor.graph.nodes))
        if all(scheme.is_float for scheme in (*placer.targets.named_schemes, *placed)):
            quantize_tables(placer, weights)
            return
        if any(target.keeps_cheap_ops_float for target in placer.targets):
            keep_cheap_ops_float(placer)
    mixed = None if came_quantized else MixedRanges(editor)
    assign = functools.partial(Assignment, editor, placer.targets, calibration, tuning)
    assignment = assign(mixed.watched() if mixed else ())
    if mixed:
        apart = assignment.coarsened()  # Widening changes the formats that it reads.
        if mixed.widen(placer, assignment.seen):
            assignment = assign(mixed.watched())
            apart |= assignment.coarsened()
        assignment = assign(apart=apart) if apart else assignment
    if placer.targets.main.integer_io:
        assignment.keep_state_on_one_scale()
    _Inserter(placer, assignment, weights).run()
    quantize_tables(placer, weights)


class _Inserter:
    def __init__(self, placer: Placer, assignment: Assignment, weights: WeightStore) -> None:
        self._placer, self._editor, self._assignment = placer, placer.editor, assignment
        self._grids = {placement.last_fused(n): assignment.output(n) for n in assignment.ops}
        self._converted: dict[tuple[Node, Encoding | None], Node] = {}
        self._weights = weights

    def run(self) -> None:
        graph = self._editor.graph
        for node in list(graph.nodes):
            if node.target is ops.FAKE_QUANTIZE:
                self._keep_given(node)
            elif node.target is ops.PIXELS:
                self._grids[node] = encoding_of(node)
            elif placement.is_op(node) and in_integers(node):
                self._feed_integers(node)
            elif (
                node.op == "output"
                or placement.is_op(node)
                or (is_size(node) and node.target is not torch.ops.aten.sym_size.int)
            ):
                self._feed_floats(node)
        for node in self._assignment.ops:
            encoding, last = self._assignment.output(node), placement.last_fused(node)
            if encoding and node.target not in MOVEMENT:
                with graph.inserting_before(last.next):
                    rounded = self._conversion(last, encoding, like=last)
                last.replace_all_uses_with(rounded, lambda user, r=rounded: user is not r)  # type: ignore[misc]
                placement.fuse(rounded, into=node)
        for node in graph.nodes:
            if node.target in placement.CONVERSIONS and not placement.is_placed(node):
                self._place_conversion(node)

    def _keep_given(self, node: Node) -> None:
        """A quantize that the model came with, in the integer type that its readers take."""
        given = encoding_of(node)
        assert given is not None
        wanted = [
            self._assignment.operand(u, node)
            for u in node.users
            if in_integers(u) and placement.is_op(u)
        ]
        for encoding in [self._grids.get(arg(node)), *wanted]:
            if (
                encoding
                and encoding.dtype.itemsize == given.dtype.itemsize
                and encoding == given.as_dtype(encoding.dtype)
            ):
                given = encoding
                break
        node.args = (arg(node), given.scale, given.zero_point, given.dtype)
        self._grids[node] = given

    def _feed_integers(self, node: Node) -> None:
        editor, scheme = self._editor, placement.scheme_of(node)
        wanted = {s: self._assignment.operand(node, s) for s in quantized_operands(editor, node)}
        if scheme.weights and has_weights(editor, node):
            output = self._assignment.output(node)
            assert output is not None
            quantize_layer(editor, node, scheme.weights, (wanted[arg(node)], output), self._weights)
        for source, encoding in wanted.items():
            node.replace_input_with(source, self._as(source, encoding, node))

    def _feed_floats(self, node: Node) -> None:
        editor = self._editor
        for source in filter(is_float, node.all_input_nodes):
            node.replace_input_with(source, self._as(source, None, node))
        if not has_weights(editor, node):
            return
        scheme = placement.scheme_of(node) if placement.on_target(node) else None
        if weights := scheme.weights if scheme else self._weights_on_host(node):
            quantize_layer(editor, node, weights, None, self._weights)
        if scheme and scheme.dynamic:
            with editor.graph.inserting_before(node):
                result = type_of(arg(node).meta["val"])
                node.update_arg(
                    0, editor.call(ops.FAKE_QUANTIZE_ROWS, (arg(node),), {}, node, result)
                )

    def _weights_on_host(self, node: Node) -> Weights | None:
        """A layer on the host computes in float, but its weights stay as small as they would be."""
        schemes = self._placer.targets.main.schemes_for(node)
        if treatment_of(node).precision == "float" or not schemes or schemes[0].weights is None:
            return None
        return Weights(8, "channel") if _PER_CHANNEL in self._placer.host else None

    def _as(self, source: Node, encoding: Encoding | None, user: Node) -> Node:
        """`source` on the given grid, or in float."""
        editor = self._editor
        if source.target is ops.FAKE_QUANTIZE and self._grids[source] == self._grids.get(
            arg(source)
        ):
            source = arg(source)
        if self._grids.get(source) == encoding:
            return source
        if (source, encoding) not in self._converted:
            if encoding and source in editor.constants:
                exact = editor.constants[source]
                scale = torch.full([1] * exact.ndim, encoding.scale)
                bits = torch.iinfo(encoding.dtype).bits
                node = quantized_constant(
                    editor, user, exact, encoding.quantize(exact), scale, encoding.zero_point, bits
                )
                node.meta["is_operand"] = True
            else:
                with editor.graph.inserting_before(user):
                    node = self._conversion(source, encoding, like=user if encoding else source)
            self._converted[source, encoding] = node
        return self._converted[source, encoding]

    def _conversion(self, source: Node, encoding: Encoding | None, like: Node) -> Node:
        args: Any = (
            (source, encoding.scale, encoding.zero_point, encoding.dtype) if encoding else (source,)
        )
        op = ops.FAKE_QUANTIZE if encoding else ops.DEQUANTIZE
        return self._editor.call(op, args, {}, like, type_of(source.meta["val"]))

    def _place_conversion(self, node: Node) -> None:
        """With a fallback, it goes to the target of the op that has its integers, if it can."""
        targets = self._placer.targets
        near = [arg(node)] if node.target is ops.DEQUANTIZE else [*node.users, arg(node)]
        sides = [placement.scheme_of(n).on_fallback for n in near if placement.on_target(n)]
        reasons = []
        for side in dict.fromkeys(sides if targets.fallback and sides else [False]):
            target = targets.fallback if side and targets.fallback else targets.main
            (scheme,) = on_side(target.schemes[:1], side)
            placement.put_on_target(node, scheme)
            if (reason := self._placer.refusal(node, scheme, planned=False)) is None:
                return
            reasons.append(reason)
        placement.put_on_host(node, reasons[0])
