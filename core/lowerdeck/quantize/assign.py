"""Chooses the encoding of every value that an integer op reads or writes."""

import dataclasses
from collections.abc import Container, Iterator, Sequence

import torch
from networkx.utils import UnionFind
from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.formats.encodings import Encoding, encoding_of
from lowerdeck.formats.schemes import Activations
from lowerdeck.formats.targets import Targets
from lowerdeck.formats.weights import has_weights
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, is_float, sole_user
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.ir.origin import key_of
from lowerdeck.ir.state import SHARED_STATE
from lowerdeck.quantize import state
from lowerdeck.quantize.calibration import Calibration, Range, Statistics, range_source
from lowerdeck.quantize.islands import in_integers
from lowerdeck.quantize.masks import MARGIN, softmax_feeders
from lowerdeck.quantize.tuning import Tuning

# One value may be wanted in two integer types.
_Slot = tuple[Node, Activations]
# How many times wider than the other one end of a carried state may be calibrated.
_STATE_SPREAD = 8
_MOST_COARSER = 16


def quantized_operands(editor: Editor, node: Node) -> list[Node]:
    """The float tensors that an integer op reads, its weight and bias aside."""
    return (
        [arg(node)] if has_weights(editor, node) else list(filter(is_float, node.all_input_nodes))
    )


class Assignment:
    """Values that must share a scale are joined in one group, and each group gets an encoding."""

    def __init__(
        self,
        editor: Editor,
        targets: Targets,
        calibration: Calibration,
        tuning: Tuning,
        watched: Sequence[Node] = (),
        apart: Container[tuple[Node, Node]] = (),
    ) -> None:
        """`seen` will also hold the statistics of `watched`, from the same pass over the data.

        `apart` pairs an op with an operand that is requantized for it, and keeps its own scale.
        """
        self._apart, self._calibration, self._tuning = apart, calibration, tuning
        self._editor, self._rule, self._watched = editor, targets.rule, watched
        self.seen: dict[Node, Statistics] = {}
        self._groups = UnionFind()
        self._fixed: dict[_Slot, Encoding] = {}
        self.ops = [n for n in editor.graph.nodes if placement.is_op(n) and in_integers(n)]
        for node in self.ops:
            self._constrain(node)
        self._encodings = self._fixed | dict(self._calibrated())

    def output(self, node: Node) -> Encoding | None:
        return self._encodings[self._groups[_output_slot(node)]] if is_float(node) else None

    def operand(self, node: Node, source: Node) -> Encoding:
        shared = self.output(node) if self._shares_scale(node) else None
        return shared or self._encodings[self._groups[source, _activations(node)]]

    def coarsened(self) -> set[tuple[Node, Node]]:
        """Each op with an operand that sharing its scale makes far too coarse for other readers."""
        found = set()
        for node in filter(self._shares_scale, self.ops):
            operands, grid = quantized_operands(self._editor, node), self.output(node)
            for operand in operands if len(operands) > 1 else ():
                chain = [operand]
                while chain[-1].target in MOVEMENT:
                    chain.append(arg(chain[-1]))
                source = next((each for each in chain if each in self.seen), operand)
                is_read_elsewhere = any(len(each.users) > 1 for each in chain)
                is_computed = source in self.seen and source not in self._editor.constants
                if grid and is_read_elsewhere and is_computed:
                    low, high = self.seen[source].bounds
                    own = Encoding.for_range(low, high, _activations(node))
                    if low < high and own.scale * _MOST_COARSER <= grid.scale:
                        found.add((node, operand))
        return found

    def keep_state_on_one_scale(self) -> None:
        """For integer inputs and outputs, which leave no float to carry state between calls."""
        editor = self._editor
        for store in state.stores(editor, state.buffers(editor).values()):
            slots = self._slots_of(store)
            for slot in slots:
                self._join(slots[0], slot)
            agreed = (self._tuning.state_grids.get(n.meta.get(SHARED_STATE, "")) for n in store)
            if slots and (grid := next(filter(None, agreed), None)):
                self._fixed.setdefault(self._groups[slots[0]], grid)
        self._encodings = self._fixed | dict(self._calibrated())
        for link in state.passed_back(editor):
            slots = self._slots_of(next(s for s in state.stores(editor, [link]) if link[0] in s))
            if self._have_like_ranges(slots):
                for slot in slots:
                    self._join(slots[0], slot)
                self._encodings = self._fixed | dict(self._calibrated())

    def _slots_of(self, values: Container[Node]) -> list[_Slot]:
        slots = [slot for slot in self._groups if slot[0] in values]
        return slots if len({kind for _, kind in slots}) == 1 else []

    def _have_like_ranges(self, slots: Sequence[_Slot]) -> bool:
        """Far apart, they are not state, unless calibration saw only its first value of zero."""
        roots = {self._groups[slot] for slot in slots}
        grids = [(self._encodings[root], Encoding.for_range(0, 0, root[1])) for root in roots]
        scales = [grid.scale for grid, of_zeros in grids if grid != of_zeros]
        is_near = max(scales, default=0) <= _STATE_SPREAD * min(scales, default=0)
        return is_near and roots.isdisjoint(self._fixed)

    def _shares_scale(self, node: Node) -> bool:
        return is_float(node) and (node.target in MOVEMENT or self._rule(node).shares_scale)

    def _constrain(self, node: Node) -> None:
        kind, output = _activations(node), _output_slot(node)
        for source in quantized_operands(self._editor, node):
            self._groups[source, kind]
            self._keep_given((source, kind), source)
        if not is_float(node):
            return
        self._groups[output]
        if demanded := self._rule(node).output_encoding:
            self._fixed[output] = demanded(kind)
        for source in quantized_operands(self._editor, node) if self._shares_scale(node) else ():
            if (node, source) not in self._apart:
                self._join((source, kind), output)
        if user := sole_user(output[0]):
            self._keep_given(output, user)

    def _keep_given(self, slot: _Slot, node: Node) -> None:
        """Fix a slot to the encoding of a quantize that the model came with."""
        given = encoding_of(node) if node.target in (ops.FAKE_QUANTIZE, ops.PIXELS) else None
        kind = slot[1]
        if given and given.dtype.itemsize == kind.dtype.itemsize:
            given = given.as_dtype(kind.dtype)
            if not kind.symmetric or given.zero_point == Encoding.for_range(-1, 1, kind).zero_point:
                self._fixed.setdefault(self._groups[slot], given)

    def _join(self, first: _Slot, second: _Slot) -> None:
        """Groups fixed to different encodings stay apart, and a requantize goes between them."""
        roots = {self._groups[first], self._groups[second]}
        fixed = {self._fixed[root] for root in roots if root in self._fixed}
        if len(fixed) < 2:
            self._groups.union(*roots)
            if fixed:
                self._fixed[self._groups[first]] = fixed.pop()

    def _calibrated(self) -> Iterator[tuple[_Slot, Encoding]]:
        groups: dict[_Slot, list[Node]] = {}
        for slot in self._groups:
            node, root = slot[0], self._groups[slot]
            moved = node.target in MOVEMENT and in_integers(node) and _activations(node) == slot[1]
            if root not in self._fixed and not moved:
                groups.setdefault(root, []).append(node)
        feeders = softmax_feeders(self._editor.graph)
        wanted = dict.fromkeys(node for members in groups.values() for node in members)
        wanted |= dict.fromkeys(scores for node in wanted for scores in feeders.get(node, ()))
        observed = [*wanted, *self._watched]
        seen = self.seen = self._calibration.statistics(self._editor, observed, feeders)
        returned = {
            self._groups[_output_slot(n)] for n in self.ops if is_float(n) and _is_returned(n)
        }
        symmetric = {
            self._groups[arg(node, position), _activations(node)]
            for node in self.ops
            for position in self._rule(node).symmetric_operands
        }
        for root, members in groups.items():
            levels = 2 ** torch.iinfo(root[1].dtype).bits - 1
            ranges = []
            for node in members:
                # Clipping the largest outputs or scores would change which one wins.
                clip = root not in returned and node not in feeders
                weighted = self._tuning.histograms.get(key_of(range_source(node)))
                span = seen[node].range(levels, clip, weighted)
                if span.masked:
                    scores = [seen[s].range(levels, clip=False) for s in feeders[node]]
                    span = _with_room_for_mask(span, scores, is_scores=node in feeders[node])
                ranges.append(span)
            low, high = min(r.low for r in ranges), max(r.high for r in ranges)
            kind = dataclasses.replace(root[1], symmetric=True) if root in symmetric else root[1]
            yield root, Encoding.for_range(low, high, kind)


def _with_room_for_mask(span: Range, scores: list[Range], is_scores: bool) -> Range:
    """Masked entries saturate at the range's floor, which has to be low enough to shut them out."""
    if is_scores:
        return Range(span.low - MARGIN, span.high)
    # A mask must pull the highest score down to the scores' own floor.
    depth = max(s.high - s.low for s in scores) + MARGIN
    return Range(min(span.low, 0) - depth, span.high)


def _activations(node: Node) -> Activations:
    kind = placement.scheme_of(node).activations
    assert kind is not None
    return kind


def _output_slot(node: Node) -> _Slot:
    return placement.last_fused(node), _activations(node)


def _is_returned(node: Node) -> bool:
    return any(user.op == "output" for user in placement.last_fused(node).users)
