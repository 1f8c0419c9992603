"""Takes an op off its target when the vendor's compiler or the runtime rejects it."""

import functools
from collections.abc import Sequence
from typing import NoReturn

import torch

from lowerdeck.driver.program import Program
from lowerdeck.errors import (
    ExecutionError,
    LoweringError,
    MissingExecutor,
    Refusal,
    UnsupportedError,
)
from lowerdeck.formats import placement
from lowerdeck.ir.buckets import method_of
from lowerdeck.ir.evaluate import Evaluator, ModelRefuses, as_refusal
from lowerdeck.ir.nodes import dtype_of, is_tensor, tensor_inputs
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.regions import loop
from lowerdeck.ir.shapes import example_size
from lowerdeck.pipeline.decisions import Excluded
from lowerdeck.pipeline.method import LoweredMethod, Methods
from lowerdeck.pipeline.partition import first_faulty_op
from lowerdeck.rules import Op
from lowerdeck.target import Partition, Rejected
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify import isolation


def exclude_what_does_not_compile(methods: Methods) -> None:
    for method in methods.values():
        try:
            _ = method.plan
        except Rejected as rejected:
            _exclude(method, rejected.ops)


def exclude_what_does_not_run(program: Program, stopwatch: Stopwatch) -> None:
    """One run of the whole program is cheap. Only if it fails is each part tried by itself."""
    if not _is_worth_trying(program):
        return
    with stopwatch.stage("trial"):
        if failure := _first_failure(program):
            method, error = failure
            exclude_parts_that_do_not_run(method)
            _blame_host_op(method)
            raise LoweringError(f"the runtime rejects the emitted program: {error}")


def exclude_parts_that_do_not_run(method: LoweredMethod) -> None:
    editor, targets, rejected = method.plan.editor, method.pipeline.targets, []
    for whole, delegate in method.plan.compiled():
        if error := _error_of(isolation.CompiledPart(editor, whole, delegate)):
            index = first_faulty_op(editor, targets, whole, functools.partial(_fails, method))
            rejected.append((whole.ops[index], f"the runtime rejects it: {error}"))
    if rejected:
        _exclude(method, rejected)


def _exclude(method: LoweredMethod, ops: Sequence[tuple[Op, str]]) -> NoReturn:
    """Of an op that became a loop, only that kind of piece leaves at first."""
    known, in_loops = (
        method.decisions.excluded,
        {origin_of(n) for n in method.pipeline.canonical.graph.nodes if n.target is loop},
    )

    def left(op: Op) -> Excluded:
        piece = op.scheme, op.target
        is_first = op.origin in in_loops and piece not in known.get(op.origin.name, ())
        return piece if is_first else op.scheme

    excluded = method.decisions.excluding((op.origin, left(op), why) for op, why in ops)
    if excluded == method.decisions.excluded:
        raise LoweringError(f"{ops[0][0].origin}: {ops[0][1]}", "compile") from None
    method.revise(excluded=excluded)


def _fails(method: LoweredMethod, partition: Partition) -> bool:
    part = isolation.compiled_part(method, partition)
    return part is not None and _error_of(part) is not None


def _error_of(part: isolation.CompiledPart) -> ExecutionError | None:
    inputs, outputs = (
        [torch.ones(list(map(example_size, v.shape)), dtype=v.stored_dtype) for v in values]
        for values in (part.partition.inputs, part.partition.outputs)
    )
    try:
        part.run_stored(inputs, [each.shape for each in outputs])
    except ExecutionError as error:
        return error
    return None


def _is_worth_trying(program: Program) -> bool:
    methods = program.methods.values()
    is_cheap = all(each.trial_run for method in methods for each in method.pipeline.targets)
    # Which of the host's kernels take complex values is known only by trying.
    steps = (step for method in methods for step in method.plan.steps)
    return is_cheap or any(is_tensor(step) and dtype_of(step).is_complex for step in steps)  # type: ignore[arg-type]


def _first_failure(program: Program) -> tuple[LoweredMethod, ExecutionError] | None:
    try:
        executor = program.load()
    except MissingExecutor:
        return None
    for name, method in program.methods.items():
        try:
            executor.run(method_of(name), method.as_stored(method.trial_inputs))
        except ExecutionError as error:
            model = Evaluator(method.source)
            model.around_model = as_refusal
            try:
                model(method.trial_inputs)
            except ModelRefuses:
                continue  # PyTorch refuses these inputs too, so they prove nothing.
            return method, error
    return None


def _blame_host_op(method: LoweredMethod) -> None:
    """Runs each host op alone on its real operands, and raises for the first whose kernel fails."""
    suspects = isolation.host_ops(method.plan)
    wanted = {source for node in suspects for source in tensor_inputs(node)}
    values = isolation.reference_values(method.plan, method.trial_inputs, wanted)
    for node in suspects:
        if not all(source in values for source in tensor_inputs(node)):
            continue
        try:
            isolation.run_host_op(method, node, values)
        except Refusal:
            continue
        except ExecutionError as error:
            raise UnsupportedError(
                f"{origin_of(node)} can run neither on {method.pipeline.targets} nor on its host: "
                f"{placement.host_reason(node)}, and the host's kernel fails: {error}"
            ) from None
