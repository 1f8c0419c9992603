"""Works around miscompiled ops, with the cheapest remedy that gives the right numbers.

A fence keeps an op apart from the neighbours that the vendor's compiler fuses it with. If the op is
wrong even then, it is refused in that format, and placing it again tries its rewrites, then wider
formats, then any fallback target, and last the host.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from lowerdeck.errors import ExecutionError, UnsupportedError, VerificationError
from lowerdeck.execute.stock import Executor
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
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify.isolation import CompiledPart
from lowerdeck.verify.miscompiles import Examiner, Miscompile

# Past this the format is too narrow for the model, which is the user's choice to make.
_MOST_REMEDIES = 40
_MISCOMPILED = "is miscompiled"


class Repairer:
    """Changes one method's plan until its program is right."""

    def __init__(self, method: LoweredMethod, stopwatch: Stopwatch) -> None:
        self._method, self._stage = method, stopwatch.stage
        self._refused: dict[Origin, list[Miscompile]] = {}
        self._remedies = 0
        self.warning: str | None = None

    def mend(self, load: Callable[[], Executor]) -> bool:
        """Apply one remedy, or return False if there is no need. `load` loads the whole program."""
        with self._stage("repair"):
            found = self._find(load)
            if found is None:
                return False
            self._remedies += 1
            if self._remedies > _MOST_REMEDIES:
                raise _beyond_repair(found, f"{_MOST_REMEDIES} remedies were not enough")
            fenced = self._fenced(found)
        self._method.plan = fenced or self._placed_again(found)
        return True

    def _find(self, load: Callable[[], Executor]) -> Miscompile | None:
        if not self._method.plan.delegates:
            return None
        examiner = Examiner(self._method)
        try:
            executor = load()
        except ExecutionError as error:
            found, examiner.unexplained = None, str(error)
        else:
            found = examiner.find(executor)
        if examiner.unexplained:
            self.warning = f"{self._method.pipeline.method} is not repaired: {examiner.unexplained}"
        return found

    def _fenced(self, found: Miscompile) -> Plan | None:
        for action, split in self._fences(found):
            trial = self._compiled(split(found.partition.ops[: found.index + 1]))
            if not trial or found.probe(trial):
                continue
            if parts := self._compiled(split(found.partition.ops)):
                plan = self._method.plan.with_partition_as(
                    found.position, [(part.partition, part.delegate) for part in parts]
                )
                plan.repairs.append(self._repair(found, "fence", action))
                return plan
        return None

    def _fences(
        self, found: Miscompile
    ) -> Iterator[tuple[str, Callable[[Sequence[Op]], list[Partition]]]]:
        """Each fence with a function that sets it into a run of the partition's ops."""
        editor, whole, at = self._method.plan.editor, found.partition, found.index

        def part(ops: Sequence[Op]) -> Partition:
            targets = self._method.pipeline.targets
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

    def _compiled(self, partitions: list[Partition]) -> list[CompiledPart]:
        """Empty unless all of them compile."""
        parts = []
        for partition in partitions:
            if (delegate := try_to_compile(self._method.pipeline.targets, partition)) is None:
                return []
            parts.append(CompiledPart(self._method.plan.editor, partition, delegate))
        return parts

    def _placed_again(self, found: Miscompile) -> Plan:
        """This starts from the canonical graph, so a fence that is still needed is found again."""
        pipeline, op = self._method.pipeline, found.op
        known = pipeline.excluded.setdefault(op.origin.name, {})
        # A backend's pass may bring the piece back. Then the whole op has to leave the format.
        key = next((k for k in ((op.scheme, op.target), op.scheme) if k not in known), None)
        if key is None:
            raise _beyond_repair(found, "it cannot be placed otherwise")
        known[key] = f"{op_name(op.target)} {_MISCOMPILED} in {op.scheme.name}: {found.problem}"
        if op.scheme.activations and op.scheme.activations.dtype.itemsize > 1:
            # fp16 has fewer digits than 16-bit integers, and would pass only by its lower bar.
            known.setdefault(FP16, known[key])
        self._refused.setdefault(op.origin, []).append(found)
        try:
            plan = pipeline.plan()
        except UnsupportedError as error:
            raise _beyond_repair(found, str(error)) from None
        plan.repairs = [self._outcome(plan, tries) for tries in self._refused.values()]
        return plan

    def _outcome(self, plan: Plan, tries: list[Miscompile]) -> Repair:
        first, origin = tries[0], tries[0].op.origin
        ops = [op for step in plan.steps if isinstance(step, Partition) for op in step.ops]
        pieces = [op for op in ops if op.origin is origin]
        wider = sorted({op.scheme.name for op in pieces} - {first.op.scheme.name})
        if not pieces or _MISCOMPILED in host_reasons(plan).get(origin, ""):
            return self._repair(first, "host", "it runs on the host")
        if not first.op.scheme.on_fallback and any(op.scheme.on_fallback for op in pieces):
            return self._repair(first, "fallback", "it runs on the fallback target")
        if wider:
            return self._repair(first, "format", f"it runs in {' and '.join(wider)}")
        return self._repair(first, "rewrite", f"it is written without {op_name(first.op.target)}")

    def _repair(self, found: Miscompile, remedy: str, action: str) -> Repair:
        origin, method = found.op.origin, self._method.pipeline.method
        return Repair(
            origin.op, remedy, action, found.problem, origin.source, origin.module, method
        )


def _beyond_repair(found: Miscompile, why: str) -> VerificationError:
    return VerificationError(
        f"{found.op.origin} {_MISCOMPILED} ({found.problem}), and is beyond repair: {why}"
    )
