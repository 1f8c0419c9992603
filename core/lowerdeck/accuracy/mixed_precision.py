"""Finds the cheapest ops to give a wider format, for a method to reach some accuracy.

Each round estimates every rounding's noise, and removes those that give most for their cost.
The result is measured, and the last round is cut down to what is needed.
"""

from collections.abc import Callable, Container, Iterator, Sequence

import torch
from torch.fx import Node

from lowerdeck.accuracy.costs import Costs, Growth, scheme_of, weight_of
from lowerdeck.accuracy.noise import noise_shares
from lowerdeck.accuracy.runs import Call, few_of
from lowerdeck.formats import placement
from lowerdeck.formats.schemes import Scheme
from lowerdeck.formats.weights import weight_position
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.ir.origin import TURNED, Origin, origin_of
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.quantize.islands import in_integers
from lowerdeck.quantize.weights import WEIGHT_FORMAT
from lowerdeck.util import progress

Choice = dict[Origin, Scheme]
_ROUND_SHARE, _CALLS_TO_ESTIMATE, _HALVINGS = 0.7, 4, 4
# Doubling the time of all ops counts as this much of doubling the file.
_TIME_WEIGHT = 0.25
# A rounding with less than this share of the mean noise stays, even if widening it is free.
_NEGLIGIBLE = 0.02
_PASSING = (*MOVEMENT, *placement.CONVERSIONS)


class Widening:
    def __init__(
        self,
        pipeline: Pipeline,
        calls: Sequence[Call],
        fixed: Container[str],
        budget: Growth | None,
    ) -> None:
        """`fixed` has the selectors of the single ops whose format the user has chosen."""
        self._pipeline, self._calls = pipeline, few_of(calls, pipeline.final, _CALLS_TO_ESTIMATE)
        ours = pipeline.decisions.formats
        self._free = {
            origin
            for node in pipeline.canonical.graph.nodes
            if (origin := node.meta.get("origin")) and origin.selector not in fixed
            if not treatment_of(node).keep_on_host
            and origin.name not in pipeline.decisions.in_float
            if treatment_of(node).precision in (None, ours.get(origin.op.rpartition(".")[0]))
            or origin.name.endswith(TURNED)
        }
        self._refused = set[tuple[Origin, Scheme]]()
        self._on_host = _on_host(pipeline.final)
        self._choice: Choice = {}
        self._estimated: tuple[Editor | None, dict[Node, float]] = None, {}
        self._costs, self.budget = Costs(pipeline.final), budget

    def until(self, is_enough: Callable[[Pipeline], bool]) -> Pipeline:
        """Widens, at least once, until a pipeline is good enough or nothing is left.

        Within a budget there is one round, which spends all of it that is needed.
        """
        best, self._choice = self._pipeline, {}
        while moves := self._best_moves(best.final):
            trial = self._widened_by(moves)
            if self._note_refusals(trial.final, _with(self._choice, moves)):
                continue
            if is_enough(trial):
                return self._fewest(moves, is_enough) or trial
            best, self._choice = trial, _with(self._choice, moves)
            progress.note(f"widened {len(self._choice)} ops")
            if self.budget:
                break
        return best

    def _fewest(
        self, moves: list[Choice], is_enough: Callable[[Pipeline], bool]
    ) -> Pipeline | None:
        best, low, high = None, 0, len(moves)
        for _ in range(_HALVINGS):
            if (middle := (low + high) // 2) > low:
                if is_enough(trial := self._widened_by(moves[:middle])):
                    best, high = trial, middle
                else:
                    low = middle
        return best

    def _widened_by(self, moves: Sequence[Choice]) -> Pipeline:
        choice = sorted(_with(self._choice, moves).items(), key=lambda pair: pair[0].handle or 0)
        chosen = {origin.selector: scheme.name for origin, scheme in choice}
        return self._pipeline.revised(precision={**self._pipeline.decisions.precision, **chosen})

    def _note_refusals(self, final: Editor, choice: Choice) -> bool:
        """An op that the target lacks in the wider format would go to the host."""
        refused = {(o, choice[o]) for o in _on_host(final) - self._on_host if o in choice}
        self._refused |= refused
        return bool(refused)

    def _best_moves(self, final: Editor) -> list[Choice]:
        if final is not self._estimated[0]:
            self._estimated = final, noise_shares(final, self._calls)
        shares, costs = self._estimated[1], Costs(final)
        moves = [(self._move(site), noise) for site, noise in shares.items() if noise > 0]
        moves = [(move, noise) for move, noise in moves if self._is_new(move)]
        least = _NEGLIGIBLE * sum(noise for _, noise in moves) / max(len(moves), 1)
        moves = [(move, noise) for move, noise in moves if noise >= least]
        moves.sort(key=lambda pair: _price(costs.of(pair[0])) / pair[1])
        share = 1 if self.budget else _ROUND_SHARE
        left, best = share * sum(noise for _, noise in moves), list[Choice]()
        for move, noise in moves:
            if left > 0 and self._can_afford([*best, move]):
                best.append(move)
                left -= noise
        return best

    def _is_new(self, move: Choice) -> bool:
        return _with(self._choice, [move]) != self._choice

    def _can_afford(self, moves: Sequence[Choice]) -> bool:
        budget = self.budget
        return not budget or self._costs.of(_with(self._choice, moves)).is_within(budget)

    def _move(self, site: Node) -> Choice:
        """What it takes to be rid of one rounding, or to make it finer. Empty if nothing does."""
        if site.target is ops.FAKE_QUANTIZE:
            bits = torch.iinfo(arg(site, 3)).bits
            nodes = [n for n in _beside(site) if in_integers(n) and _bits(scheme_of(n)) <= bits]
            return self._widened(nodes, lambda scheme: _bits(scheme) > bits)
        if site.target is ops.FAKE_QUANTIZE_ROWS:
            return self._widened(list(site.users), lambda scheme: not scheme.dynamic)
        bits = arg(site, weight_position(site)).meta[WEIGHT_FORMAT].bits
        return self._widened([site], lambda scheme: _weight_bits(scheme) > bits)

    def _widened(self, nodes: Sequence[Node], helps: Callable[[Scheme], bool]) -> Choice:
        move = {}
        for node in nodes:
            if origin_of(node) not in self._free:
                return {}
            if (scheme := next(filter(helps, self._wider(node)), None)) is None:
                return {}
            for member in placement.with_fused(node):
                if member.target not in placement.CONVERSIONS and origin_of(member) in self._free:
                    move[origin_of(member)] = scheme
        return move

    def _wider(self, node: Node) -> list[Scheme]:
        """Cheapest first. An op without weights gains nothing from a scheme that is for them."""
        targets, origin = self._pipeline.targets, origin_of(node)
        is_table, has_weights = node.target is aten.embedding.default, weight_of(node) is not None
        if not (placement.on_target(node) or is_table):
            return []
        now = placement.scheme_of(node) if placement.on_target(node) else targets.main.schemes[0]
        usual = {scheme.name for scheme in targets.of(now).schemes}
        found = [
            scheme
            for scheme in targets.named_schemes
            if scheme.on_fallback == now.on_fallback and (origin, scheme) not in self._refused
            if is_table or _bits(scheme) >= _bits(now)
            if not has_weights or _weight_bits(scheme) >= _weight_bits(now) or is_table
            if has_weights or scheme.activations or scheme.is_float
            if not scheme.dynamic or is_table or node.target is aten.linear.default
        ]
        if has_weights:
            return sorted(found, key=lambda scheme: (_weight_bits(scheme), scheme.width))
        return sorted(found, key=lambda s: (s.is_float, s.name not in usual, s.width))


def _price(growth: Growth) -> float:
    return growth.size + _TIME_WEIGHT * growth.time


def _bits(scheme: Scheme) -> int:
    """Of its activations. A range for each row is worth about one more."""
    return scheme.width[1] + scheme.dynamic + (scheme.half and not scheme.activations)


def _weight_bits(scheme: Scheme) -> int:
    return scheme.width[2]


def _beside(site: Node) -> Iterator[Node]:
    """The ops that write and read a quantized value, and those that move it in between."""
    node = arg(site)
    while node.op == "call_function" and (placement.is_fused(node) or node.target in _PASSING):
        yield from [node] * (node.target in MOVEMENT)
        node = arg(node)
    yield from [node] * placement.is_op(node)
    waiting = list(site.users)
    while waiting:
        node = waiting.pop()
        if placement.is_op(node) and node.target not in placement.CONVERSIONS:
            yield node
            waiting += node.users if node.target in MOVEMENT else ()


def _on_host(final: Editor) -> set[Origin]:
    steps = (n for n in final.graph.nodes if placement.is_op(n) and not placement.on_target(n))
    return {origin_of(node) for node in steps if node.target not in placement.CONVERSIONS}


def _with(choice: Choice, moves: Sequence[Choice]) -> Choice:
    """Where two want one op, the wider format wins."""
    merged = dict(choice)
    for origin, scheme in (pair for move in moves for pair in move.items()):
        both = (merged.get(origin, scheme), scheme)
        merged[origin] = max(both, key=lambda each: (_bits(each), _weight_bits(each)))
    return merged
