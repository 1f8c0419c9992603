"""Works around miscompiled ops and those that overflow fp16, with the cheapest remedy that works.

A fence keeps an op apart from the neighbours that the vendor's compiler fuses it with. If the op is
wrong even then, it is refused in that format, and placing it again tries its rewrites, then wider
formats, then any fallback target, and last the host.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from torch.fx import Node

from lowerdeck.errors import MissingExecutor, Revise, UnsupportedError, VerificationError
from lowerdeck.formats import placement
from lowerdeck.formats.schemes import FP16
from lowerdeck.ir.nodes import op_name
from lowerdeck.pipeline.decisions import Barrier, Excluded, Fault
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.partition import make_partition, with_barrier
from lowerdeck.target import Partition
from lowerdeck.util import progress
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify import half_precision
from lowerdeck.verify.isolation import CompiledPart, compiled_part
from lowerdeck.verify.miscompiles import Miscompile, find_hidden_miscompile, find_miscompile
from lowerdeck.verify.verification import Verification
from lowerdeck.verify.verifier import Findings, Verifier

# Past this the format is too narrow for the model, which is the user's choice to make.
_MOST_REMEDIES = 40
# When more fp16 ops than this are blamed, their rounding adds up, and none is at fault alone.
_MOST_LONE_HALVES = 3


def repair(verification: Verification, stopwatch: Stopwatch, sets_fences: bool = True) -> None:
    """Asks for one remedy. If it returns, the program is right or nothing can be blamed."""
    wrong = [(verifier, found) for verifier, found in verification.groups if found.problem]
    with stopwatch.stage("repair" if wrong else "verify"), progress.hidden():
        for verifier, found in wrong:
            _mend(verifier, found, sets_fences)
        for verifier, found in () if wrong else verification.groups:
            has_run = not any(check.not_run for check in found.checks)
            if has_run and (hidden := find_hidden_miscompile(verifier)):
                _work_around(hidden, sets_fences)


def _mend(verifier: Verifier, found: Findings, sets_fences: bool) -> None:
    methods, calls = [each.method for each in verifier.subjects.values()], found.failing_calls
    if not found.crash and any(op.scheme.half for method in methods for op in method.plan.ops):
        _widen(methods, half_precision.overflowing(calls))
    try:
        miscompile = find_miscompile(verifier, found)
    except MissingExecutor:
        return
    if miscompile and miscompile.op.scheme.half and not found.crash:
        faults = (fault for method in methods for fault in method.decisions.faults)
        if sum(each.is_miscompile and each.scheme.half for each in faults) >= _MOST_LONE_HALVES:
            _widen(methods, half_precision.noisiest(calls))
    if miscompile:
        _work_around(miscompile, sets_fences)


def _widen(methods: Sequence[LoweredMethod], reasons: Mapping[Node, str]) -> None:
    """Takes these ops out of fp16, if any is still in it."""
    for method in methods:
        faults = [
            Fault(op.origin, op.target, op.scheme, why, is_miscompile=False)
            for op in method.plan.ops
            if (why := next(filter(None, map(reasons.get, placement.with_fused(op.node))), None))
            if op.scheme not in method.decisions.excluded.get(op.origin.name, ())
        ]
        if faults:
            _place_again(method, {f: ([(f.scheme, f.piece), f.scheme], f.problem) for f in faults})


def _work_around(found: Miscompile, sets_fences: bool) -> NoReturn:
    method, op, decisions = found.method, found.op, found.method.decisions
    fault = Fault(op.origin, op.target, op.scheme, found.problem)
    if sum(each.is_miscompile for each in decisions.faults) >= _MOST_REMEDIES:
        raise _beyond_repair(fault, f"{_MOST_REMEDIES} remedies were not enough")
    for cuts in (False, True) if sets_fences and found.index else ():
        if _is_mended_by_barrier(found, cuts):
            barrier = Barrier(op.node.name, cuts, replace(fault, is_fenced=True))
            faults = (*decisions.faults, barrier.fault)
            method.revise(barriers=(*decisions.barriers, barrier), faults=faults)
    known = decisions.excluded.get(op.origin.name, {})
    # A backend's pass may bring the piece back. Then the whole op has to leave the format.
    left: list[Excluded] = [k for k in ((op.scheme, op.target), op.scheme) if k not in known][:1]
    if not left:
        raise _beyond_repair(fault, "it cannot be placed otherwise")
    if op.scheme.activations and op.scheme.activations.dtype.itemsize > 1:
        # fp16 has fewer digits than 16-bit integers, and would pass only by its lower bar.
        left.append(FP16)
    why = f"{op_name(op.target)} is miscompiled in {op.scheme.name}: {found.problem}"
    _place_again(method, {fault: (left, why)})


def _place_again(
    method: LoweredMethod, faults: Mapping[Fault, tuple[list[Excluded], str]]
) -> NoReturn:
    """Each fault comes with what its op is to leave, and why. Barriers are then found anew."""
    excluded = method.decisions.excluding(
        (fault.origin, each, why) for fault, (left, why) in faults.items() for each in left
    )
    revised = method.revised(excluded=excluded, faults=(*method.decisions.faults, *faults))
    try:
        _ = revised.pipeline.final
    except UnsupportedError as error:
        raise _beyond_repair(next(iter(faults)), str(error)) from None
    raise Revise({method.name: revised})


def _is_mended_by_barrier(found: Miscompile, cuts: bool) -> bool:
    method, whole = found.method, found.partition
    editor, targets = method.plan.editor, method.pipeline.targets

    def compiled(partition: Partition) -> list[CompiledPart]:
        pieces = with_barrier(editor, targets, partition, found.index, cuts)
        parts = [part for each in pieces if (part := compiled_part(method, each))]
        return parts if len(parts) == len(pieces) else []

    (first, *others) = with_barrier(editor, targets, whole, found.index, cuts)
    if not others and len(first.outputs) == len(whole.outputs):
        return False  # It would change nothing.
    heads = [op.node for op in whole.ops[: found.index + 1]]
    trial = compiled(make_partition(editor, targets, whole.method, heads))
    return bool(trial and not found.probe(trial) and compiled(whole))


def _beyond_repair(fault: Fault, why: str) -> VerificationError:
    return VerificationError(
        f"{fault.origin} is wrong ({fault.problem}), and is beyond repair: {why}"
    )
