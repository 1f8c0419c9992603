"""Finds the op at which a compiled partition stops computing what its reference does.

The judge is `verify`'s own. To try some ops, the final graph runs in PyTorch with just those on the
device, so they are blamed exactly when they make the model's outputs wrong.
"""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from lowerdeck.errors import ExecutionError, InputError
from lowerdeck.execute.stock import Executor
from lowerdeck.formats import placement
from lowerdeck.formats.encodings import Encoding
from lowerdeck.formats.half import HALF_MAX
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.nodes import arg, is_float
from lowerdeck.ir.program import written_inputs
from lowerdeck.pipeline.compiling import try_to_compile
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.partition import make_partition
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.rules import Op, Value
from lowerdeck.target import Partition
from lowerdeck.util import compare
from lowerdeck.verify.blame import vendor_fault
from lowerdeck.verify.isolation import EDGE_OPS, CompiledPart, reference_values
from lowerdeck.verify.other_inputs import calibration_batches
from lowerdeck.verify.references import Call
from lowerdeck.verify.verifier import Verifier

# A value inside the model has no bar of its own in `verify`, so only gross damage counts there.
_GROSS_DB = 15.0
_FEWEST_VALUES = 8

# Says what is wrong when these parts run on the device, or gives None.
Probe = Callable[[Sequence[CompiledPart]], str | None]


@dataclass
class Miscompile:
    """The partition at `position` in the plan is right until its op at `index` is added."""

    position: int
    partition: Partition
    index: int
    problem: str
    # Takes parts that stand in for the partition's first ops.
    probe: Probe

    @property
    def op(self) -> Op:
        return self.partition.ops[self.index]


class Examiner:
    """Examines a method's present plan, on its example and the first calibration batches."""

    def __init__(self, method: LoweredMethod) -> None:
        self._method, self._plan = method, method.plan
        self._parts = {
            position: CompiledPart(self._plan.editor, step, self._plan.delegates[position])
            for position, step in enumerate(self._plan.steps)
            if isinstance(step, Partition)
        }
        # What is wrong, if no partition is to blame for it.
        self.unexplained: str | None = None

    def find(self, executor: Executor) -> Miscompile | None:
        """`executor` has loaded the whole program."""
        example = self._method.example
        samples = [] if example is None else [example]
        samples += calibration_batches(self._method.pipeline.calibration, example)
        if not samples:
            self.unexplained = "there are no example inputs to run it on"
            return None
        verifier = Verifier([self._method], lambda method, x: method.results(executor, x))
        try:
            calls = verifier.calls([(self._method, samples[0])], vary=True)
        except InputError:
            return None  # PyTorch refuses these inputs too, so they prove nothing.
        if problem := _problem(verifier, calls):
            with contextlib.suppress(ExecutionError):  # Then the problem is that it does not run.
                if fault := vendor_fault(self._method, samples[0]):
                    problem += f"; {fault.detail}"
            return self._in_outputs(verifier.failing_calls or calls, problem)
        return next((found for inputs in samples for found in self._hidden(inputs)), None)

    def _in_outputs(self, calls: list[Call], problem: str) -> Miscompile | None:
        def probe(parts: Sequence[CompiledPart], after: Sequence[CompiledPart] = ()) -> str | None:
            run = _PartlyOnDevice(self._method, [*after, *parts])
            return _problem(Verifier([self._method], lambda _, x: run.results(x)), calls)

        parts = list(self._parts.values())
        first = bisect.bisect(range(len(parts) + 1), 0, key=lambda n: bool(probe(parts[:n])))
        if not 0 < first <= len(parts):
            # It is wrong with no partition on the device, or right with all of them there.
            self.unexplained = f"{problem}, and no compiled partition is at fault"
            return None
        narrowed = functools.partial(probe, after=parts[: first - 1])
        return self._bisected(list(self._parts)[first - 1], problem, narrowed)

    def _hidden(self, inputs: Sequence[Any]) -> Iterator[Miscompile]:
        """Partitions that are wrong on the reference's own inputs, though the outputs are right."""
        work = [
            step
            for step in self._plan.steps
            if isinstance(step, Partition)
            or (placement.is_op(step) and step.target not in EDGE_OPS)
        ]
        if len(work) < 2:
            return
        edges = [[*part.partition.inputs, *part.partition.outputs] for part in self._parts.values()]
        values = _Values(self._method, inputs, [value for each in edges for value in each])
        for position, part in self._parts.items():
            if problem := values.problem(part):
                yield self._bisected(position, problem, functools.partial(self._alone, inputs))

    def _alone(self, inputs: Sequence[Any], parts: Sequence[CompiledPart]) -> str | None:
        edges = [value for p in parts for value in (*p.partition.inputs, *p.partition.outputs)]
        return next(filter(None, map(_Values(self._method, inputs, edges).problem, parts)), None)

    def _bisected(self, position: int, problem: str, probe: Probe) -> Miscompile:
        """The shortest run of ops that is still wrong ends with the one at fault."""
        whole, editor = self._parts[position].partition, self._plan.editor
        targets, heads = self._method.pipeline.targets, [op.node for op in whole.ops]

        def is_wrong(last: int) -> bool:
            part = make_partition(editor, targets, whole.method, heads[: last + 1])
            delegate = try_to_compile(targets, part)
            return delegate is not None and bool(probe([CompiledPart(editor, part, delegate)]))

        index = bisect.bisect(range(len(heads) - 1), 0, key=is_wrong)
        return Miscompile(position, whole, index, problem, probe)


def _problem(verifier: Verifier, calls: list[Call]) -> str | None:
    try:
        return verifier.problem(calls)
    except ExecutionError as error:
        return f"it does not run: {error}"


class _PartlyOnDevice(Evaluator):
    """Runs a plan in PyTorch, but takes the outputs of some compiled parts from the device."""

    def __init__(self, method: LoweredMethod, parts: Sequence[CompiledPart]) -> None:
        super().__init__(method.plan.editor.program)
        self._steps = method.plan.steps
        self._ending_with = {part.partition.ops[-1].node: part for part in parts}

    def results(self, inputs: Sequence[Any]) -> list[Any]:
        return self(inputs) + [self.inputs_after[at] for at in written_inputs(self._program)]

    def run(self, *flat: Any, **_: Any) -> Any:
        """In the plan's order: the graph's may read a part's output before one of its inputs."""
        self.env = dict(zip(self.graph.find_nodes(op="placeholder"), flat, strict=True))
        for step in self._steps:
            for head in [op.node for op in step.ops] if isinstance(step, Partition) else [step]:
                self._value(placement.last_fused(head))
                if part := self._ending_with.get(head):
                    outputs = (value.node for value in part.partition.outputs)
                    self.env.update(zip(outputs, part.run(self.env), strict=True))
        return self._value(self.graph.output_node())

    def _value(self, node: Node) -> Any:
        if node not in self.env:
            for source in node.all_input_nodes:
                self._value(source)
            self.env[node] = self.run_node(node)
        return self.env[node]


def _unrounded(node: Node) -> Node:
    while node.target in placement.CONVERSIONS:
        node = arg(node)
    return node


class _Values:
    """What the reference and the float model compute at the edges of some partitions."""

    def __init__(
        self, method: LoweredMethod, inputs: Sequence[Any], edges: Sequence[Value]
    ) -> None:
        wanted = {value.node for value in edges}
        self._reference = reference_values(method.plan, inputs, wanted)
        self._exact = reference_values(
            method.plan, inputs, set(map(_unrounded, wanted)), UnroundedRun
        )

    def problem(self, part: CompiledPart) -> str | None:
        try:
            results = part.run(self._reference)
        except ExecutionError as error:
            return f"it does not run: {error}"
        for value, actual in zip(part.partition.outputs, results, strict=True):
            if is_float(value.node) and (problem := self._damage(value, actual)):
                return f"a value inside the model {problem}"
        return None

    def _damage(self, value: Value, actual: Tensor) -> str | None:
        exact, reference = self._exact[_unrounded(value.node)], self._reference[value.node]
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
