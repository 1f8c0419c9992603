"""Finds why a program is wrong: the first pass that changes the result, or the first wrong op."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck import alone, compare, progress
from lowerdeck.compiling import Rejected, compile_partition
from lowerdeck.constants import mutated_targets
from lowerdeck.errors import ExecutionError, PassError, Refusal
from lowerdeck.ir.nodes import MOVEMENT, is_float, op_name
from lowerdeck.ir.ops import plain_op
from lowerdeck.ir.origin import Origin, describe, key_of, origin_of
from lowerdeck.method import LoweredMethod
from lowerdeck.partition import make_partition
from lowerdeck.quantize.encodings import Encoding
from lowerdeck.quantize.pt2e import without_rounding
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.report import Cause
from lowerdeck.rules import Op, Value
from lowerdeck.stages import Stages
from lowerdeck.target import Partition
from lowerdeck.verify import float_bar

# A composite such as softmax may be some steps off and still right, but never this far.
_GROSS_DB = 30.0


def find_cause(method: LoweredMethod, inputs: Sequence[Any]) -> Cause | None:
    with progress.hidden():
        return _first_wrong_pass(method, inputs) or _first_wrong_op(method, inputs)


class _Found(PassError):
    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class _Watcher:
    """Runs the program after each pass, in float."""

    def __init__(self, method: LoweredMethod, inputs: Sequence[Any]) -> None:
        final = method.plan.editor.program
        self._inputs, self._needed_db = inputs, float_bar(final)
        # A second call shows a wrong write to a buffer.
        self._calls = 2 if mutated_targets(final) else 1
        self._expected, self._moments, _ = self._run(method.source)

    def __call__(self, name: str, program: ExportedProgram) -> None:
        try:
            outputs, moments, origins = self._run(program)
        except Exception as error:
            raise _Found(_cause("pass", name, None, f"its graph does not run: {error}")) from None
        for index, (actual, expected) in enumerate(zip(outputs, self._expected, strict=True)):
            if problem := compare.judge_float(actual, expected, self._needed_db).problem:
                changed = (
                    origins[key]
                    for key, now in moments.items()
                    if not torch.allclose(now, self._moments.get(key, now), 1e-3, 0, True)
                )
                raise _Found(_cause("pass", name, next(changed, None), f"output {index} {problem}"))
        self._moments = moments

    def _run(
        self, program: ExportedProgram
    ) -> tuple[list[Any], dict[str, Tensor], dict[str, Origin]]:
        """Passes change layouts, so values are compared by figures that no permute changes."""
        moments, origins = {}, {}

        def visit(node: Node, value: Any) -> None:
            if node.op == "call_function" and is_float(node) and node.target not in MOVEMENT:
                wide = value.double()
                moments[key_of(node)] = torch.stack([wide.abs().sum(), wide.square().sum()])
                origins[key_of(node)] = node.meta.get("origin") or describe(node)

        run = UnroundedRun(without_rounding(program, saturating=False), visit)
        outputs = [value for _ in range(self._calls) for value in run(self._inputs)]
        return outputs, moments, origins


def _first_wrong_pass(method: LoweredMethod, inputs: Sequence[Any]) -> Cause | None:
    try:
        method.replay(Stages(_Watcher(method, inputs)))
    except _Found as found:
        return found.cause
    return None


def _first_wrong_op(method: LoweredMethod, inputs: Sequence[Any]) -> Cause | None:
    """Each op runs alone on the reference's own values, so that no error is inherited."""
    worst: tuple[float, Cause] | None = None
    for origin, ratio, problem in _wrong_ops(method, inputs):
        cause = _cause("op", origin.op, origin, problem)
        if ratio < _GROSS_DB:
            return cause
        if worst is None or ratio < worst[0]:
            worst = ratio, cause
    return worst[1] if worst else None


def _wrong_ops(method: LoweredMethod, inputs: Sequence[Any]) -> Iterator[tuple[Origin, float, str]]:
    plan, on_host = method.plan, set(alone.host_ops(method.plan))
    values, needed_db = alone.reference_values(plan, inputs), float_bar(plan.editor.program)
    for step in plan.steps:
        for each in step.ops if isinstance(step, Partition) else [step] * (step in on_host):
            node = each.node if isinstance(each, Op) else each
            try:
                if isinstance(each, Op):
                    found = _judge_on_target(method, each, values, needed_db)
                else:
                    actual = alone.host_op_alone(method.pipeline, plan, each)(values)
                    expected = [values[output] for output in alone.outputs_of(each)]
                    found = [
                        compare.judge_float(a, e, needed_db)
                        for a, e in zip(actual, expected, strict=True)
                    ]
            except (Refusal, Rejected, ExecutionError):
                continue  # It cannot stand alone, which says nothing of its numbers.
            for verdict in found:
                if verdict.problem:
                    piece = op_name(plain_op(node.target))
                    ratio = -math.inf if verdict.snr_db is None else verdict.snr_db
                    yield origin_of(node), ratio, f"its {piece}, run alone, {verdict.problem}"


def _judge_on_target(
    method: LoweredMethod, op: Op, values: dict[Node, Any], needed_db: float
) -> list[compare.Verdict]:
    editor, target = method.plan.editor, method.pipeline.target
    part = make_partition(editor, target, method.pipeline.method, [op.node])
    if not part.inputs or op.target in alone.EDGE_OPS:
        return []
    operands = [_stored(value, values[value.node]) for value in part.inputs]
    (result,), delegate = part.outputs, compile_partition(editor, target, part)
    expected = values[result.node]
    (actual,) = alone.run_partition(editor, part, delegate, operands, [expected.shape])
    if not isinstance(result.encoding, Encoding):
        own_db = _GROSS_DB if op.scheme.dynamic else op.scheme.needed_db
        return [compare.judge_float(actual, expected, min(needed_db, own_db))]
    steps = (actual.long() - result.encoding.quantize(expected).long()).abs().max().item()
    ratio = compare.snr_db(result.encoding.dequantize(actual), expected)
    problem = f"is up to {steps} steps from the quantized reference ({ratio:.1f} dB)"
    return [compare.Verdict(problem if steps > 1 and ratio < needed_db else None, ratio)]


def _stored(value: Value, real: Tensor) -> Tensor:
    return value.encoding.quantize(real) if isinstance(value.encoding, Encoding) else real


def _cause(kind: str, name: str, origin: Origin | None, detail: str) -> Cause:
    where = (origin.name, origin.op, origin.module, origin.source) if origin else ("",) * 4
    return Cause(kind, name, *where, detail)
