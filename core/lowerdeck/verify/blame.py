"""Finds why a program is wrong: the first pass that changes the result, or the first wrong op."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.errors import ExecutionError, Refusal
from lowerdeck.formats.encodings import Encoding
from lowerdeck.ir.evaluate import Visitor
from lowerdeck.ir.nodes import op_name
from lowerdeck.ir.ops import plain_op
from lowerdeck.ir.origin import Origin, origin_of
from lowerdeck.passes.managing.checks import Numerics, float_bar
from lowerdeck.passes.managing.manager import ResultChanged
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.partition import first_faulty_op, make_partition
from lowerdeck.quantize.pt2e import without_rounding
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.report import Cause
from lowerdeck.rules import Op
from lowerdeck.target import Partition
from lowerdeck.util import compare, progress
from lowerdeck.verify import isolation
from lowerdeck.verify.export_check import first_difference
from lowerdeck.verify.isolation import CompiledPart, compiled_part

# A composite such as softmax may be some steps off and still right, but never this far.
_GROSS_DB = 30.0
_EXPORT_ADVICE = (
    ". Export follows one path through the model, keeps state only in buffers, and takes a dynamic "
    "size for 2 or more, which Dim(min=2) makes official"
)


def find_cause(method: LoweredMethod, calls: Sequence[Sequence[Any]]) -> Cause | None:
    """`calls` holds the inputs of each call, up to the wrong one."""
    if found := method.module and first_difference(method.module, method.source, calls):
        return _cause("export", "export", None, found[1] + _EXPORT_ADVICE)
    with progress.hidden():
        return _first_wrong_pass(method, calls[-1]) or _first_wrong_op(method, calls[-1])


def _first_wrong_pass(method: LoweredMethod, inputs: Sequence[Any]) -> Cause | None:
    def in_float(program: ExportedProgram, visit: Visitor) -> UnroundedRun:
        return UnroundedRun(without_rounding(program, saturating=False), visit)

    try:
        method.replay(Numerics(method.source, inputs, in_float))
    except ResultChanged as change:
        return _cause("pass", change.name, change.difference.first_at, change.difference.detail)
    return None


def _first_wrong_op(method: LoweredMethod, inputs: Sequence[Any]) -> Cause | None:
    """Each op runs alone on the reference's own values, so that no error is inherited."""
    if fault := vendor_fault(method, inputs):
        return fault
    worst: tuple[float, Cause] | None = None
    for origin, ratio, problem in _wrong_ops(method, inputs):
        cause = _cause("op", origin.op, origin, problem)
        if ratio < _GROSS_DB:
            return cause
        if worst is None or ratio < worst[0]:
            worst = ratio, cause
    return worst[1] if worst else None


def vendor_fault(method: LoweredMethod, inputs: Sequence[Any]) -> Cause | None:
    """The op with which a partition first departs from what the vendor's compiler was given."""
    plan, targets = method.plan, method.pipeline.targets
    values = isolation.reference_values(plan, inputs)

    def fault(part: CompiledPart | None) -> str | None:
        if part is None:
            return None
        target = targets.of(part.partition.scheme)
        return target.vendor_fault(part.delegate, part.stored_inputs(values))

    for whole, delegate in plan.compiled():
        part = CompiledPart(plan.editor, whole, delegate)
        if isolation.was_reached(whole, values) and (problem := fault(part)):
            at = first_faulty_op(
                plan.editor, targets, whole, lambda x: fault(compiled_part(method, x))
            )
            return _cause("op", whole.ops[at].origin.op, whole.ops[at].origin, problem)
    return None


def _wrong_ops(method: LoweredMethod, inputs: Sequence[Any]) -> Iterator[tuple[Origin, float, str]]:
    plan, on_host = method.plan, set(isolation.host_ops(method.plan))
    values, needed_db = isolation.reference_values(plan, inputs), float_bar(plan.editor.program)
    for step in (each for each in plan.steps if isolation.was_reached(each, values)):
        for each in step.ops if isinstance(step, Partition) else [step] * (step in on_host):
            node = each.node if isinstance(each, Op) else each
            try:
                if isinstance(each, Op):
                    found = _judge_on_target(method, [each], values, needed_db)
                else:
                    actual = isolation.run_host_op(method, each, values)
                    expected = [values[output] for output in isolation.outputs_of(each)]
                    found = [
                        compare.judge_float(a, e, needed_db)
                        for a, e in zip(actual, expected, strict=True)
                    ]
            except (Refusal, ExecutionError):
                continue  # It cannot stand alone, which says nothing of its numbers.
            for verdict in found:
                if verdict.problem:
                    piece = op_name(plain_op(node.target))
                    problem = f"its {piece}, run alone, {verdict.problem}"
                    yield origin_of(node), _ratio(verdict), problem
    yield from _wrong_wholes(method, values, needed_db)


def _wrong_wholes(
    method: LoweredMethod, values: dict[Node, Any], needed_db: float
) -> Iterator[tuple[Origin, float, str]]:
    """A vendor's compiler may go wrong only when it sees the pieces of an op together."""
    for step in (each for each in method.plan.steps if isolation.was_reached(each, values)):
        pieces: dict[Origin, list[Op]] = defaultdict(list)
        for op in step.ops if isinstance(step, Partition) else ():
            pieces[op.origin].append(op)
        for origin, ops in pieces.items():
            # Roundings add up over pieces that are not fp32.
            exact = all(op.scheme.is_float and not op.scheme.half for op in ops)
            bar = needed_db if exact else min(needed_db, _GROSS_DB)
            try:
                found = _judge_on_target(method, ops, values, bar) if len(ops) > 1 else []
            except (Refusal, ExecutionError):
                continue
            for verdict in found:
                if verdict.problem:
                    problem = f"run alone with all of its {len(ops)} pieces, it {verdict.problem}"
                    yield origin, _ratio(verdict), problem


def _ratio(verdict: compare.Verdict) -> float:
    return -math.inf if verdict.snr_db is None else verdict.snr_db


def _judge_on_target(
    method: LoweredMethod, ops: list[Op], values: dict[Node, Any], needed_db: float
) -> list[compare.Verdict]:
    editor, targets = method.plan.editor, method.pipeline.targets
    part = make_partition(editor, targets, method.pipeline.method, [op.node for op in ops])
    if not part.inputs or all(op.target in isolation.EDGE_OPS for op in ops):
        return []
    if (compiled := compiled_part(method, part)) is None:
        return []
    expected = [values[result.node] for result in part.outputs]
    actual = compiled.run_stored(compiled.stored_inputs(values), [x.shape for x in expected])
    own_db = min(_GROSS_DB if op.scheme.dynamic else op.scheme.needed_db for op in ops)
    return [
        _judge_steps(result.encoding, mine, theirs, needed_db)
        if isinstance(result.encoding, Encoding)
        else compare.judge_float(mine, theirs, min(needed_db, own_db))
        for result, mine, theirs in zip(part.outputs, actual, expected, strict=True)
    ]


def _judge_steps(
    encoding: Encoding, actual: Tensor, expected: Tensor, needed_db: float
) -> compare.Verdict:
    steps = (actual.long() - encoding.quantize(expected).long()).abs().max().item()
    ratio = compare.snr_db(encoding.dequantize(actual), expected)
    problem = f"is up to {steps} steps from the quantized reference ({ratio:.1f} dB)"
    return compare.Verdict(problem if steps > 1 and ratio < needed_db else None, ratio)


def _cause(kind: str, name: str, origin: Origin | None, detail: str) -> Cause:
    where = (origin.name, origin.op, origin.module, origin.source) if origin else ("",) * 4
    return Cause(kind, name, *where, detail)
