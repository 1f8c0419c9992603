"""Works around miscompiled ops and those that overflow fp16, with the cheapest remedy that works.

A fence keeps an op apart from the neighbours that the vendor's compiler fuses it with. If the op is
wrong even then, it is refused in that format, and placing it again tries its rewrites, then wider
formats, then any fallback target, and last the host.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch.fx import Node

from lowerdeck.errors import MissingExecutor, UnsupportedError, VerificationError
from lowerdeck.formats import placement
from lowerdeck.formats.schemes import FP16
from lowerdeck.ir.nodes import op_name
from lowerdeck.ir.origin import Origin
from lowerdeck.pipeline.compiling import try_to_compile
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.partition import make_partition, operands
from lowerdeck.pipeline.planning import Plan
from lowerdeck.pipeline.summary import host_reasons
from lowerdeck.report import Repair
from lowerdeck.rules import Op, value_of
from lowerdeck.target import Partition
from lowerdeck.util import progress
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify import half_precision
from lowerdeck.verify.isolation import CompiledPart
from lowerdeck.verify.miscompiles import Miscompile, find_hidden_miscompile, find_miscompile
from lowerdeck.verify.verification import Verification
from lowerdeck.verify.verifier import Findings, Verifier

# Past this the format is too narrow for the model, which is the user's choice to make.
_MOST_REMEDIES = 40
# When more fp16 ops than this are blamed, their rounding adds up, and none is at fault alone.
_MOST_LONE_HALVES = 3


class Repairer:
    """Applies one remedy at a time to the plans of a program that is wrong."""

    def __init__(self, stopwatch: Stopwatch, sets_fences: bool = True) -> None:
        self._stage, self._sets_fences = stopwatch.stage, sets_fences
        # For each of the model's ops that has left a format, its first piece there, and why.
        self._refused: dict[Origin, tuple[Op, str]] = {}
        self._remedies = self._remedies_in_half = 0

    def revise(self, verification: Verification) -> bool:
        """Returns whether a method has a new plan. If none has, any fault is beyond a remedy."""
        for verifier, found in verification.groups:
            if found.problem and self._mend(verifier, found):
                return True
        if any(found.problem for _, found in verification.groups):
            return False
        for verifier, found in verification.groups:
            if not any(check.not_run for check in found.checks):
                with self._stage("verify"), progress.hidden():
                    hidden = find_hidden_miscompile(verifier)
                if hidden:
                    self._work_around(hidden)
                    return True
        return False

    def _mend(self, verifier: Verifier, found: Findings) -> bool:
        methods, calls = [each.method for each in verifier.subjects.values()], found.failing_calls
        has_halves = any(op.scheme.half for method in methods for op in _ops(method.plan))
        with self._stage("repair"), progress.hidden():
            narrow = half_precision.overflowing(calls) if has_halves and not found.crash else {}
        if any(self._widen(method, narrow) for method in methods):
            return True
        with self._stage("repair"), progress.hidden():
            try:
                miscompile = find_miscompile(verifier, found)
            except MissingExecutor:
                return False
            if miscompile and miscompile.op.scheme.half and not found.crash:
                self._remedies_in_half += 1
                is_spread = self._remedies_in_half > _MOST_LONE_HALVES
                narrow = half_precision.noisiest(calls) if is_spread else {}
        if miscompile and not any(self._widen(method, narrow) for method in methods):
            self._work_around(miscompile)
        return miscompile is not None

    def _widen(self, method: LoweredMethod, reasons: Mapping[Node, str]) -> bool:
        """Takes the method's ops among these out of fp16. Returns whether there were any."""
        excluded, fresh = method.pipeline.excluded, []
        for op in _ops(method.plan):
            why = next(filter(None, map(reasons.get, placement.with_fused(op.node))), None)
            if why and op.scheme not in excluded.setdefault(op.origin.name, {}):
                excluded[op.origin.name] |= dict.fromkeys([(op.scheme, op.target), op.scheme], why)
                fresh.append((op, why))
        if fresh:
            self._place_again(method, fresh)
        return bool(fresh)

    def _work_around(self, found: Miscompile) -> None:
        self._remedies += 1
        if self._remedies > _MOST_REMEDIES:
            raise _beyond_repair(
                found.op, found.problem, f"{_MOST_REMEDIES} remedies were not enough"
            )
        with self._stage("repair"), progress.hidden():
            fenced = self._fenced(found) if self._sets_fences else None
        if fenced:
            found.method.plan = fenced
            return
        op = found.op
        known = found.method.pipeline.excluded.setdefault(op.origin.name, {})
        # A backend's pass may bring the piece back. Then the whole op has to leave the format.
        key = next((k for k in ((op.scheme, op.target), op.scheme) if k not in known), None)
        if key is None:
            raise _beyond_repair(op, found.problem, "it cannot be placed otherwise")
        known[key] = f"{op_name(op.target)} is miscompiled in {op.scheme.name}: {found.problem}"
        if op.scheme.activations and op.scheme.activations.dtype.itemsize > 1:
            # fp16 has fewer digits than 16-bit integers, and would pass only by its lower bar.
            known.setdefault(FP16, known[key])
        self._place_again(found.method, [(op, found.problem)])

    def _place_again(self, method: LoweredMethod, refused: Sequence[tuple[Op, str]]) -> None:
        """This starts from the canonical graph, so a fence that is still needed is found again."""
        for op, problem in refused:
            self._refused.setdefault(op.origin, (op, problem))
        try:
            method.plan = method.pipeline.plan()
        except UnsupportedError as error:
            raise _beyond_repair(*refused[0], str(error)) from None
        own = {node.meta.get("origin") for node in method.plan.editor.graph.nodes}
        outcomes = (_outcome(method, *each) for o, each in self._refused.items() if o in own)
        method.plan.repairs = list(outcomes)

    def _fenced(self, found: Miscompile) -> Plan | None:
        for action, split in self._fences(found):
            trial = _compiled(found.method, split(found.partition.ops[: found.index + 1]))
            if not trial or found.probe(trial):
                continue
            if parts := _compiled(found.method, split(found.partition.ops)):
                plan = found.method.plan.with_partition_as(
                    found.position, [(part.partition, part.delegate) for part in parts]
                )
                plan.repairs.append(_repair(found.method, found.op, found.problem, "fence", action))
                return plan
        return None

    def _fences(
        self, found: Miscompile
    ) -> Iterator[tuple[str, Callable[[Sequence[Op]], list[Partition]]]]:
        """Each fence with a function that sets it into a run of the partition's ops."""
        editor, whole, at = found.method.plan.editor, found.partition, found.index

        def part(ops: Sequence[Op]) -> Partition:
            targets = found.method.pipeline.targets
            return make_partition(editor, targets, whole.method, [op.node for op in ops])

        def exposed(ops: Sequence[Op]) -> list[Partition]:
            plain = part(ops)
            shown = {*hidden, *(value.node for value in plain.outputs)}
            # An earlier fence of this kind stays.
            shown |= {v.node for v in whole.outputs if len(ops) == len(whole.ops)}
            outputs = [value_of(editor, node) for node in sorted(shown)]
            return [dataclasses.replace(plain, outputs=outputs)]

        if at:
            written = {value.node for value in part(whole.ops[:at]).outputs}
            hidden = written & set(operands(found.op.node)) - {v.node for v in whole.outputs}
            if hidden:
                yield "its operands are also outputs of the partition", exposed
            yield "the partition is cut before it", lambda ops: [part(ops[:at]), part(ops[at:])]


def _compiled(method: LoweredMethod, partitions: list[Partition]) -> list[CompiledPart]:
    """Empty unless all of them compile."""
    parts = []
    for partition in partitions:
        if (delegate := try_to_compile(method.pipeline.targets, partition)) is None:
            return []
        parts.append(CompiledPart(method.plan.editor, partition, delegate))
    return parts


def _ops(plan: Plan) -> list[Op]:
    return [op for partition, _ in plan.compiled() for op in partition.ops]


def _outcome(method: LoweredMethod, first: Op, problem: str) -> Repair:
    """What the present plan has made of an op that was refused."""
    pieces = [op for op in _ops(method.plan) if op.origin is first.origin]
    wider = sorted({op.scheme.name for op in pieces} - {first.scheme.name})
    on_host = host_reasons(method.plan).get(first.origin, "")
    if not pieces or any(
        why in on_host for why in method.pipeline.excluded[first.origin.name].values()
    ):
        remedy = "host", "it runs on the host"
    elif not first.scheme.on_fallback and any(op.scheme.on_fallback for op in pieces):
        remedy = "fallback", "it runs on the fallback target"
    elif wider:
        remedy = "format", f"it runs in {' and '.join(wider)}"
    else:
        remedy = "rewrite", f"it is written without {op_name(first.target)}"
    return _repair(method, first, problem, *remedy)


def _repair(method: LoweredMethod, op: Op, problem: str, remedy: str, action: str) -> Repair:
    origin = op.origin
    return Repair(origin.op, remedy, action, problem, origin.source, origin.module, method.name)


def _beyond_repair(op: Op, problem: str, why: str) -> VerificationError:
    return VerificationError(f"{op.origin} is wrong ({problem}), and is beyond repair: {why}")
