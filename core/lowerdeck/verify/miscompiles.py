"""Finds the op at which a compiled partition stops computing what its reference does.

The judge is `verify`'s own. To try some ops, the final graph runs in PyTorch with just those on the
device, so they are blamed exactly when they make the model's outputs wrong.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from lowerdeck.errors import ExecutionError
from lowerdeck.formats import placement
from lowerdeck.formats.encodings import Encoding
from lowerdeck.formats.half import HALF_MAX
from lowerdeck.ir.nodes import arg, is_float
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.partition import first_faulty_op
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.rules import Op, Value
from lowerdeck.target import Partition
from lowerdeck.util import compare
from lowerdeck.util.bisection import first_failing
from lowerdeck.verify.blame import vendor_fault
from lowerdeck.verify.isolation import (
    EDGE_OPS,
    CompiledPart,
    compiled_part,
    reference_values,
    was_reached,
)
from lowerdeck.verify.partial_runs import compiled_parts, partly_on_device
from lowerdeck.verify.references import Subject
from lowerdeck.verify.verifier import Findings, Verifier

# A value inside the model has no bar of its own in `verify`, so only gross damage counts there.
_GROSS_DB = 15.0
_FEWEST_VALUES = 8

# Says what is wrong when these parts run on the device, or gives None.
Probe = Callable[[Sequence[CompiledPart]], str | None]


@dataclass
class Miscompile:
    """A partition that is right until its op at `index` is added."""

    method: LoweredMethod
    partition: Partition
    index: int
    problem: str
    # Takes parts that stand in for the partition's first ops.
    probe: Probe

    @property
    def op(self) -> Op:
        return self.partition.ops[self.index]


def find_miscompile(verifier: Verifier, found: Findings) -> Miscompile | None:
    """The op that makes the outputs wrong, if a partition is to blame for them."""
    assert found.problem is not None

    def probe(parts: Sequence[CompiledPart], after: Sequence[CompiledPart] = ()) -> str | None:
        return verifier.judge(partly_on_device([*after, *parts]), found.failing_calls).problem

    parts, problem = compiled_parts(verifier.subjects.values()), found.problem
    if not parts or probe([]) or not probe(parts):
        return None  # It is wrong with no partition on the device, or right with all of them there.
    first, last = first_failing(parts, probe), found.failing_calls[-1]
    method = verifier.subjects[parts[first].partition.method].method
    with contextlib.suppress(ExecutionError):  # Then the problem is that it does not run.
        if last.subject.method is method and (fault := vendor_fault(method, last.inputs)):
            problem += f"; {fault.detail}"
    narrowed = functools.partial(probe, after=parts[:first])
    return _bisected(method, parts[first].partition, problem, narrowed)


def find_hidden_miscompile(verifier: Verifier) -> Miscompile | None:
    """An op that is grossly wrong on the reference's own values, though the outputs are right."""
    for subject in filter(_has_inner_edges, verifier.subjects.values()):
        own = (c for c in reversed(verifier.calls) if c.subject is subject and not c.is_made_up)
        method, parts = subject.method, compiled_parts([subject])
        for call in {each.label: each for each in own}.values():
            values = _Values(method, call.inputs, parts)
            for part in parts:
                if problem := values.problem(part):
                    probe = functools.partial(_first_damage, method, call.inputs)
                    return _bisected(method, part.partition, problem, probe)
    return None


def _has_inner_edges(subject: Subject) -> bool:
    plan = subject.method.plan
    on_host = (s for s in plan.steps if isinstance(s, Node) and s.target not in EDGE_OPS)
    return bool(plan.delegates) and (len(plan.delegates) > 1 or any(map(placement.is_op, on_host)))


def _first_damage(
    method: LoweredMethod, inputs: Sequence[Any], parts: Sequence[CompiledPart]
) -> str | None:
    return next(filter(None, map(_Values(method, inputs, parts).problem, parts)), None)


def _bisected(method: LoweredMethod, whole: Partition, problem: str, probe: Probe) -> Miscompile:
    def is_wrong(partition: Partition) -> object:
        return (part := compiled_part(method, partition)) and probe([part])

    index = first_faulty_op(method.plan.editor, method.pipeline.targets, whole, is_wrong)
    return Miscompile(method, whole, index, problem, probe)


def _unrounded(node: Node) -> Node:
    while node.target in placement.CONVERSIONS:
        node = arg(node)
    return node


class _Values:
    """What the reference and the float model compute at the edges of some partitions."""

    def __init__(
        self, method: LoweredMethod, inputs: Sequence[Any], parts: Sequence[CompiledPart]
    ) -> None:
        wanted = {v.node for p in parts for v in (*p.partition.inputs, *p.partition.outputs)}
        self._reference = reference_values(method.plan, inputs, wanted)
        self._exact = reference_values(
            method.plan, inputs, set(map(_unrounded, wanted)), UnroundedRun
        )

    def problem(self, part: CompiledPart) -> str | None:
        if not was_reached(part.partition, self._reference):
            return None
        try:
            results = part.run(self._reference)
        except ExecutionError as error:
            return f"it does not run: {error}"
        for value, actual in zip(part.partition.outputs, results, strict=True):
            if is_float(value.node) and (problem := self._damage(value, actual)):
                return f"a value inside the model {problem}"
        return None

    def _damage(self, value: Value, actual: Tensor) -> str | None:
        exact, reference = self._exact.get(_unrounded(value.node)), self._reference[value.node]
        if exact is None or exact.shape != reference.shape:
            exact = reference  # Rounding has changed a choice, such as which rows an expert gets.
        # A mask's entries saturate, in fp16 and in integers, and do their job all the same.
        kept = (exact.abs() < HALF_MAX) & reference.isfinite()
        if kept.sum() < _FEWEST_VALUES or not exact[kept].any():
            return None
        actual, exact, reference = actual[kept], exact[kept], reference[kept]
        step = value.encoding.scale if isinstance(value.encoding, Encoding) else 0
        ratio, bar = compare.snr_db(actual, exact), compare.snr_db(reference, exact)
        if ratio >= min(bar - 2 * compare.QUANTIZED_SLACK_DB, _GROSS_DB):
            return None
        is_close = bool(((actual - reference).abs() <= step * 1.001).all())
        return None if is_close else f"matches float to only {ratio:.1f} dB"
