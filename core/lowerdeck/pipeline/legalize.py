"""Places every op: on the target as it is, on the target in pieces, or on the host."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.fx import Node

from lowerdeck.errors import Refusal, UnsupportedError, require
from lowerdeck.formats import placement
from lowerdeck.formats.schemes import Scheme
from lowerdeck.formats.targets import Targets, on_side
from lowerdeck.forms import FORMS
from lowerdeck.ir import marks
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.lengths import bounds_of, lengths_around
from lowerdeck.ir.nodes import is_composite, is_size, is_tensor, rank_of, tensor_inputs
from lowerdeck.ir.ops import AS_STORED, plain_op
from lowerdeck.ir.opsets import HEAVY, MOVEMENT, RECURRENT
from lowerdeck.ir.origin import Origin, origin_of
from lowerdeck.ir.regions import MARKERS
from lowerdeck.ir.tracer import Tracer, between, from_pytorch
from lowerdeck.ir.treatments import treat, treatment_of
from lowerdeck.passes.layout.lone_movement import islands
from lowerdeck.pipeline.contest import Contest, Look
from lowerdeck.pipeline.decisions import Exclusions
from lowerdeck.pipeline.host.faults import faults_of
from lowerdeck.pipeline.host.kernels import Host
from lowerdeck.rewrites import Rewrite
from lowerdeck.rewrites.custom import own_definition
from lowerdeck.rules import Op
from lowerdeck.target import Target

_Trail = tuple[tuple[Rewrite, Any], ...]
_MAX_DEPTH = 8
KEPT_REASON = "keep_on_host asks for it"
_EXACT_REASON = "it needs fp32, to count, draw, solve, turn a large angle or decide a jump"


class Legalizer:
    def __init__(self, editor: Editor, targets: Targets, host: Host, excluded: Exclusions) -> None:
        self.editor, self.targets, self.host, self.excluded = editor, targets, host, excluded
        self._tracer = Tracer(editor, FORMS)

    def run(self) -> None:
        for node in list(self.editor.graph.nodes):
            if placement.on_host(node) and self.host.refusal(node):
                placement.forget(node)  # A pass has sent it to a host that lacks its kernel.
            if not node._erased and _needs_placing(node):
                try:
                    self._place(node, ())
                except Refusal as refusal:
                    raise UnsupportedError(
                        f"{origin_of(node)} can run neither on {self.targets} nor on its "
                        f"host: {refusal}"
                    ) from None
        self.editor.remove_dead_code()

    def gather_on_fallback(self) -> None:
        """Moving data between the fallback's ops is not worth a call to the main target."""

        def only_moves(node: Node) -> bool:
            is_main = placement.on_target(node) and not placement.scheme_of(node).on_fallback
            return is_main and node.target in MOVEMENT

        for island in islands(self.editor.graph.nodes, only_moves) if self.targets.fallback else ():
            beside = {n for node in island for n in (*node.all_input_nodes, *node.users)}
            placed = filter(placement.on_target, beside - set(island))
            if {placement.scheme_of(node).on_fallback for node in placed} == {True}:
                for node in island:
                    fits = (
                        s for s in self.schemes(node) if s.on_fallback and not self.refusal(node, s)
                    )
                    placement.put_on_target(node, next(fits, placement.scheme_of(node)))

    def avoid_host_faults(self, node: Node) -> None:
        """Rewrites a node that is left to a host kernel which is known to get it wrong."""
        self._work_around(node, (), "its kernel is faulty")

    def host_takes(self, node: Node) -> bool:
        return self.host.refusal(node) is None

    def schemes(self, node: Node) -> list[Scheme]:
        """The schemes that the user's choices allow for this node, best first."""
        kept = treatment_of(node).keep_on_host
        sides = [(target, side) for target, side in self.targets.sides() if side or not kept]
        return [s for target, side in sides for s in self._schemes_on(node, target, side)]

    def _schemes_on(self, node: Node, target: Target, side: bool) -> list[Scheme]:
        asked = treatment_of(node)
        schemes, named = (
            on_side(x, side) for x in (target.schemes_for(node), target.named_schemes)
        )
        if marks.is_marked(node, marks.EXACT):
            return [scheme for scheme in named if scheme.is_float and not scheme.half]
        if asked.precision == "float":
            return sorted((s for s in named if s.is_float), key=lambda scheme: scheme.half)[:1]
        if chosen := [scheme for scheme in named if scheme.name == asked.precision]:
            return chosen + [scheme for scheme in schemes if scheme.is_float]
        if asked.precision and not side and self.targets.fallback:
            return []  # It is one of the fallback's formats.
        if asked.given_weights and node.target is torch.ops.aten.linear.default:
            schemes = on_side(target.schemes_keeping(asked.given_weights), side) or schemes
        failed = self.excluded.get(origin_of(node).name, ())
        if schemes and any(isinstance(key, tuple) for key in failed):
            # A piece was miscompiled, so any wider format is better than the host.
            wider = [each for each in named if each.width > schemes[0].width]
            return list(dict.fromkeys(schemes + wider))
        return schemes

    def refusal(self, node: Node, scheme: Scheme, planned: bool = True) -> str | None:
        """Why the target does not take the node as it stands, or None if it does."""
        try:
            failed = self.excluded.get(origin_of(node).name, {})
            if late := failed.get(scheme) or failed.get((scheme, plain_op(node.target))):
                return late
            target = self.targets.of(scheme)
            rule = target.rules[node.target]
            computed = [s for s in tensor_inputs(node) if s not in self.editor.constants]
            require(computed, "it reads no computed tensor")
            # A quantize before it would hide from the emitter how the input lies in memory.
            require(not (node.target is AS_STORED and scheme.activations), "it reads a float input")
            if self.editor.dynamic:
                for length in lengths_around(node):
                    may_vary = target.dynamic_shapes and isinstance(length, torch.SymInt)
                    require(may_vary and bounds_of(length)[0], "a size depends on the data")
            target.check(Op(self.editor, node, rule, scheme if planned else None))
        except Refusal as refusal:
            return str(refusal)
        return None

    def _place(self, node: Node, trail: _Trail, on_host: str | None = None) -> None:
        """With `on_host`, the node is to stay on the host for that reason."""
        if node.target in MARKERS:
            placement.put_on_host(node, "the host makes the jumps, around the ops of its body")
            return
        if "not_canonical" in node.meta and _has_size_for_a_tensor(node):
            # Only its form makes a tensor of the size, and no rule or kernel can do without.
            raise Refusal(node.meta["not_canonical"])
        origin, asked = origin_of(node), treatment_of(node)
        wanted = f"it is to stay {asked.precision or 'float'}, which the target is not"
        wanted = _EXACT_REASON if marks.is_marked(node, marks.EXACT) else wanted
        reason = on_host or (KEPT_REASON if asked.keep_on_host else wanted)
        schemes = [] if on_host else self.schemes(node)
        for scheme in schemes:
            careful = scheme.activations is not None and any(
                s.is_float and s.on_fallback == scheme.on_fallback for s in schemes
            )
            if scheme.on_fallback:
                treat(node, fallback_reason=treatment_of(node).fallback_reason or reason)
            refused = self._fit(node, scheme, careful, trail)
            if refused is None:
                return
            if not scheme.on_fallback:
                earlier = treatment_of(node).passed_over
                treat(node, passed_over={**earlier, scheme.name: earlier.get(scheme.name, refused)})
                reason = refused
        missing = self.host.refusal(node)
        if missing is None:
            placement.put_on_host(node, reason)
            return
        mark, failures = node.prev, [node.meta.get("not_canonical")]
        if self._work_around(node, trail, reason):
            return
        for rewrite in self._rewrites(node, trail, self.targets.main):
            deeper = (*trail, (rewrite, node.target))
            cheap = on_host or (reason if rewrite.for_host else None)

            def place(piece: Node, deeper: _Trail = deeper, cheap: str | None = cheap) -> None:
                self._place(piece, deeper, on_host if piece.target in HEAVY else cheap)

            with marks.marked(node, marks.EXACT) if rewrite.exact else contextlib.nullcontext():
                failure = self._rewrite(node, rewrite, place)
            if failure is None:
                if not trail:
                    self._gather_on_host(_pieces_after(mark, origin), reason)
                return
            failures.append(failure)
        whole = f"{reason}, and {missing}" if schemes and not trail else missing
        in_pieces = [each for each in dict.fromkeys(failures) if each and each != missing]
        raise Refusal(f"{whole}; in pieces, {'; or '.join(in_pieces)}" if in_pieces else whole)

    def _work_around(self, node: Node, trail: _Trail, reason: str) -> bool:
        """Avoid a fault of the host's kernel. The pieces stay on the host, which is exact."""
        for fault in faults_of(node):
            if (fault.rewrite, node.target) not in trail:
                deeper = (*trail, (fault.rewrite, node.target))
                place = functools.partial(self._place, trail=deeper, on_host=reason)
                with marks.marked(node, fault.mark):
                    if self._rewrite(node, fault.rewrite, place) is None:
                        return True
        return False

    def _gather_on_host(self, pieces: list[Node], reason: str) -> None:
        """Cheap pieces of an op that needs the host anyway would only add calls and roundings."""
        pieces = list(filter(placement.is_op, pieces))
        if not all(map(placement.on_target, pieces)):
            for piece in filter(placement.on_target, pieces):
                if piece.target not in HEAVY and self.host.refusal(piece) is None:
                    placement.put_on_host(piece, reason)

    def _fit(self, node: Node, scheme: Scheme, careful: bool, trail: _Trail) -> str | None:
        """Put the node on the target, whole or in pieces, or say why that cannot be done."""
        reason = self.refusal(node, scheme)
        if reason and scheme in self.excluded.get(origin_of(node).name, {}):
            return reason
        target, details = self.targets.of(scheme), []
        has_rule = target.rules.get(node.target) is not None

        def attempt(rewrite: Rewrite, look: Look | None = None) -> bool:
            def fit_piece(piece: Node) -> None:
                if refused := self._fit(piece, scheme, careful, (*trail, (rewrite, node.target))):
                    # torch's own `prims` would mean nothing to the user.
                    if getattr(piece.target, "namespace", None) != "prims":
                        details.append(refused)
                    raise Refusal(refused)

            return self._rewrite(node, rewrite, fit_piece, look) is None

        rewrites = [
            rewrite
            for rewrite in self._rewrites(node, trail, target)
            if not (rewrite.for_host or (careful and rewrite.fragile))
        ]
        # One that comes before those that compete, such as a user's own, keeps its turn.
        earlier = list(itertools.takewhile(lambda rewrite: not rewrite.by_cost, rewrites))
        if reason and any(map(attempt, earlier)):
            return None
        if rivals := [rewrite for rewrite in rewrites if rewrite.by_cost]:
            contest = Contest(self.editor, target, scheme, attempt, self.host_takes(node))
            try:
                winner = contest.quickest(node, reason is None, rivals)
            except Refusal as slower:
                return f"{reason}; in pieces, {slower}" if reason else str(slower)
            if winner and attempt(winner):
                return None
        if reason is None:
            placement.put_on_target(node, scheme)
            return None
        if any(map(attempt, rewrites[len(earlier) :])):
            return None
        # The root cause is more use than "no such op": the first piece that had a rule and failed.
        causes = [cause for cause in details if cause != reason]
        if not causes or (trail and has_rule):
            return reason
        return causes[0] if trail else f"{reason}; in pieces, {causes[0]}"

    def _rewrites(self, node: Node, trail: _Trail, target: Target) -> Iterator[Rewrite]:
        op = node.target
        if len(trail) < _MAX_DEPTH:
            candidates = [*target.rewrites.of(op), *_torch_decompositions(op), *own_definition(op)]
            yield from (rewrite for rewrite in candidates if (rewrite, op) not in trail)

    def _rewrite(
        self, node: Node, rewrite: Rewrite, settle: Any, look: Look | None = None
    ) -> str | None:
        """Keep a rewrite only if `settle` takes each of its pieces. With `look`, only show them."""
        graph, mark = self.editor.graph, node.prev
        try:
            result, pieces = self._tracer.expand(node, rewrite.bound_to(node.target))
            if isinstance(result, list | tuple):
                used = {user.args[1] for user in node.users}
                require(used <= set(range(len(result))), "the rewrite lacks an output")
                ranks = ((result[user.args[1]], user) for user in filter(is_tensor, node.users))  # type: ignore[index]
                require(
                    all(is_tensor(x) and rank_of(x) == rank_of(user) for x, user in ranks),
                    "the rewrite gives another output",
                )
                result = [item if index in used else None for index, item in enumerate(result)]
        except Refusal as refusal:
            self._tracer.undo(mark, node)
            return str(refusal)
        # As a user of the result, this node follows it when the pieces are rewritten in turn.
        with graph.inserting_before(node):
            holder = graph.call_function(operator.pos, (result,))
        try:
            for piece in reversed(pieces):
                if not piece.users:
                    graph.erase_node(piece)
            for piece in pieces:
                if not piece._erased and _needs_placing(piece):
                    settle(piece)
        except Refusal as refusal:
            self._tracer.undo(mark, node)
            return str(refusal)
        if look:
            try:
                look(list(filter(placement.is_op, between(mark, holder))))
            finally:
                self._tracer.undo(mark, node)
            return None
        result = holder.args[0]
        graph.erase_node(holder)
        self.editor.replace(node, result)
        return None


def _pieces_after(mark: Node, origin: Origin) -> list[Node]:
    pieces, node = [], mark.next
    while node.op == "placeholder" or node.meta.get("origin") is origin:
        pieces.append(node)
        node = node.next
    return pieces


def _has_size_for_a_tensor(node: Node) -> bool:
    formals = node.target._schema.arguments if isinstance(node.target, OpOverload) else ()
    return any(
        isinstance(formal.type, torch.TensorType) and isinstance(given, Node) and is_size(given)
        for formal, given in zip(formals, node.args, strict=False)
    )


def _needs_placing(node: Node) -> bool:
    """Conversions are placed by the quantization stage."""
    if node.target in placement.CONVERSIONS or placement.is_placed(node):
        return False
    return placement.is_op(node)


@functools.cache
def _torch_decompositions(op: Any) -> list[Rewrite]:
    if not isinstance(op, OpOverload) or op in _IRREDUCIBLE or op in RECURRENT:
        return []
    functions = [decomposition_table.get(op), op.decompose if is_composite(op) else None]
    return [Rewrite((op,), from_pytorch(each), fragile=True) for each in functions if each]


# torch takes these apart into its `prims`, or into ops whose canonical form they are.
_IRREDUCIBLE = {
    getattr(getattr(torch.ops.aten, name), overload)
    for name, overload in (
        ("reshape", "default"), ("permute", "default"), ("slice", "Tensor"), ("expand", "default"),
        ("linear", "default"), ("matmul", "default"), ("clamp", "default"), ("cat", "default"),
        ("add", "Tensor"), ("sub", "Tensor"), ("mul", "Tensor"), ("div", "Tensor"),
        ("_to_copy", "default"), ("embedding", "default"), ("index_select", "default"),
        ("max_pool2d", "default"), ("where", "self"), ("softmax", "int"),
        ("cumsum", "default"),  # This one becomes a square of its length.
    )
}  # fmt: skip
