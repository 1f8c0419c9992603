"""Keeps values of very different ranges, such as a detector's boxes and scores, off one scale."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.formats.half import HALF_MAX
from lowerdeck.formats.schemes import Scheme
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, is_float
from lowerdeck.ir.opsets import HEAVY
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.quantize.calibration import Statistics
from lowerdeck.quantize.islands import in_integers
from lowerdeck.quantize.placer import Placer

# A part that spans this many steps keeps about 25 dB.
_LEAST_STEPS = 32
# Factors this far apart, with none in between, put a tensor's channels in different units.
_UNIT_GAP = 16
_BY_CONSTANT = (aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.sub.Tensor)
# What these read holds masks, whose size is not a range.
_SOFTMAXES = (aten.softmax.int, aten.log_softmax.int)


class MixedRanges:
    """Finds the ops at a model's end that put such values in one tensor, and widens them.

    Before a layer nothing is done: the layer would have to be widened too, and leave an NPU.
    """

    def __init__(self, editor: Editor) -> None:
        self._editor, self._tail = editor, set[Node]()
        for node in reversed(editor.graph.nodes):
            if ops.plain_op(node.target) not in (*HEAVY, *_SOFTMAXES) and all(
                user in self._tail for user in node.users
            ):
                self._tail.add(node)
        self._joins = [n for n in editor.graph.nodes if n in self._tail and self._may_mix(n)]

    def watched(self) -> list[Node]:
        """The values whose ranges decide it, or are needed once the ops are widened."""
        near = (s for node in self._onward(self._joins) for s in (node, *node.all_input_nodes))
        return [node for node in dict.fromkeys(near) if is_float(node)]

    def widen(self, placer: Placer, seen: Mapping[Node, Statistics]) -> bool:
        """Returns whether any op got another format."""
        changed = False
        for node in self._joins:
            if not in_integers(node):
                continue
            smallest, largest = self._extents(node, seen)
            steps = largest / smallest * _LEAST_STEPS if smallest else 0
            if steps > _levels(placement.scheme_of(node)):
                for each in filter(_is_free, self._onward([node])):
                    changed |= _widen(placer, each, steps, largest)
        return changed

    def _may_mix(self, node: Node) -> bool:
        if not (is_float(node) and _is_free(node)):
            return False
        return node.target is aten.cat.default or self._units(node) is not None

    def _units(self, node: Node) -> Tensor | None:
        """The sizes of an op's constant, if they fall in two groups that are far apart."""
        fixed = [
            self._editor.constants[s] for s in node.all_input_nodes if s in self._editor.constants
        ]
        if node.target not in _BY_CONSTANT or len(fixed) != 1 or len(node.all_input_nodes) != 2:
            return None
        sizes = fixed[0].abs().flatten().unique()
        sizes = sizes[sizes.isfinite()]
        if node.target in (aten.mul.Tensor, aten.div.Tensor):
            sizes = sizes[sizes > 0]
        return sizes if (sizes[1:] >= _UNIT_GAP * sizes[:-1]).any() else None

    def _extents(self, node: Node, seen: Mapping[Node, Statistics]) -> tuple[float, float]:
        """The range of the narrowest part of the result, and that of the whole."""
        whole = _extent(seen[node])
        if (units := self._units(node)) is None:
            parts = [_extent(seen[part]) for part in arg(node)]
            return min(filter(None, parts), default=0), whole
        if node.target in (aten.mul.Tensor, aten.div.Tensor):
            return whole * float(units[0] / units[-1]), whole
        (source,) = (s for s in node.all_input_nodes if s not in self._editor.constants)
        return _extent(seen[source]) + float(units[0]), whole

    def _onward(self, starts: list[Node]) -> list[Node]:
        reached = set(starts)
        for node in self._editor.graph.nodes:
            if node.op == "call_function" and not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
        return sorted(reached)


def _is_free(node: Node) -> bool:
    """Whether it is an integer op whose format the user has not chosen."""
    return placement.is_op(node) and in_integers(node) and not treatment_of(node).precision


def _extent(seen: Statistics) -> float:
    span = seen.range(levels=255, clip=False)
    return max(span.high, 0) - min(span.low, 0)


def _levels(scheme: Scheme) -> int:
    assert scheme.activations is not None
    return 2 ** torch.iinfo(scheme.activations.dtype).bits // (1 + scheme.activations.symmetric)


def _widen(placer: Placer, node: Node, steps: float, largest: float) -> bool:
    """To float if the target has it, or else to more bits, or else to the host."""
    named = placer.targets.named_schemes
    floats = [s for s in named if s.is_float and (not s.half or largest < HALF_MAX)]
    wider = [s for s in named if s.activations and _levels(s) >= steps]
    side = placement.scheme_of(node).on_fallback
    options = [*sorted(floats, key=lambda s: s.half), *wider]
    for scheme in sorted(options, key=lambda s: s.on_fallback != side):
        if placer.refusal(node, scheme) is None:
            placement.put_on_target(node, scheme)
            return True
    if not all(map(placer.host_takes, placement.with_fused(node))):
        return False
    placement.put_on_host(node, "it holds values of very different ranges, which one scale ruins")
    return True
