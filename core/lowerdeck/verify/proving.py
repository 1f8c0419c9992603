"""Emits the planned methods, and plans again until the program is known to run."""

import functools
from collections.abc import Callable
from typing import Protocol, TypeVar

from lowerdeck.errors import ExecutionError, LoweringError, UnsupportedError
from lowerdeck.execute.stock import Executor
from lowerdeck.ir.evaluate import Evaluator, ModelRefuses, as_refusal
from lowerdeck.ir.nodes import dtype_of, is_tensor
from lowerdeck.pipeline.host import Host
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.summary import costs_of
from lowerdeck.pte import Pte, is_built_in
from lowerdeck.report import Report
from lowerdeck.runners import Runner
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify import trial_run
from lowerdeck.verify.repair import Repairer


class Program(Protocol):
    buffer: bytes
    report: Report
    _load: Callable[[], Executor]


P = TypeVar("P", bound=Program)


def finish(
    methods: dict[str, LoweredMethod],
    stopwatch: Stopwatch,
    emit: Callable[[], P],
    runner: Runner | None,
    repair: bool,
) -> tuple[P, list[str]]:
    """`emit` makes a program of the methods' present plans. Also returns what repair warns of."""
    lowered, told = _proven(methods, stopwatch, emit), list[str]()
    if runner:
        runner.check_delegates(Pte(lowered.buffer))
    for method in methods.values() if repair else ():
        repairer = Repairer(method, stopwatch)
        while repairer.mend(lowered._load):
            lowered = _proven(methods, stopwatch, emit)
        told += filter(None, [repairer.warning])
    return lowered, told


def require_kernels(
    methods: dict[str, LoweredMethod], kernels: list[str], host: Host, has_runner: bool
) -> None:
    """Every op has been placed, so one that is missing writes to a buffer, or converts an edge."""
    # A fallback that is made of kernels brings them along, unless a runner says what there is.
    delegates = (each for method in methods.values() for each in method.plan.delegates.values())
    own = {each.backend_id for each in delegates if each.kernel_calls and not has_runner}
    for kernel in kernels:
        if kernel not in host and not is_built_in(kernel) and kernel.partition("::")[0] not in own:
            ops = (op for method in methods.values() if (op := method.op_that_needs(kernel)))
            target = next(iter(methods.values())).pipeline.targets.main
            raise UnsupportedError(
                f"{next(ops, 'the program')} needs {kernel}, which {target.name}'s host lacks"
            )


def _proven(methods: dict[str, LoweredMethod], stopwatch: Stopwatch, emit: Callable[[], P]) -> P:
    """One run of the whole program is cheap. Only if it fails is each part tried by itself."""

    def emitted() -> P:
        with stopwatch.stage("compile"):
            target.link([list(method.plan.delegates.values()) for method in methods.values()])
        with stopwatch.stage("emit"):
            return emit()

    for target, cost in costs_of(methods):
        target.accept(cost)
    lowered = emitted()
    is_cheap = all(each.trial_run for m in methods.values() for each in m.pipeline.targets)
    # Which of the host's kernels take complex values is known only by trying.
    steps = (step for method in methods.values() for step in method.plan.steps)
    is_doubtful = any(is_tensor(step) and dtype_of(step).is_complex for step in steps)  # type: ignore[arg-type]
    if not (is_cheap or is_doubtful) or _trial_failure(lowered, methods, stopwatch) is None:
        return lowered
    for method in methods.values():
        prove = functools.partial(trial_run.prove_delegate, method.plan.editor)
        method.plan = method.pipeline.plan(prove)
    lowered = emitted()
    if failure := _trial_failure(lowered, methods, stopwatch):
        method, error = failure
        with stopwatch.stage("trial"):
            trial_run.blame_host_op(method.pipeline, method.plan, method.trial_inputs)
        raise LoweringError(f"the runtime rejects the emitted program: {error}", "trial")
    return lowered


def _trial_failure(
    lowered: Program, methods: dict[str, LoweredMethod], stopwatch: Stopwatch
) -> tuple[LoweredMethod, ExecutionError] | None:
    with stopwatch.stage("trial"):
        executor = lowered._load()
        for name, method in methods.items():
            try:
                executor.run(name, method.as_stored(method.trial_inputs))
            except ExecutionError as error:
                model = Evaluator(method.source)
                model.around_model = as_refusal
                try:
                    model(method.trial_inputs)
                except ModelRefuses:
                    continue  # PyTorch refuses these inputs too, so they prove nothing.
                return method, error
    return None
