"""Runs a new program once, and plans again without whatever the runtime rejects."""

import functools

from lowerdeck.driver.program import Program
from lowerdeck.errors import ExecutionError, LoweringError, MissingExecutor
from lowerdeck.ir.evaluate import Evaluator, ModelRefuses, as_refusal
from lowerdeck.ir.nodes import dtype_of, is_tensor
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify import trial_run


class TrialRun:
    """One run of the whole program is cheap. Only if it fails is each part tried by itself."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stage = stopwatch.stage
        self._parts_are_proven = False

    def revise(self, program: Program) -> bool:
        """Returns whether the methods have new plans."""
        if not _is_worth_trying(program):
            return False
        with self._stage("trial"):
            failure = _first_failure(program)
            if failure and self._parts_are_proven:
                method, error = failure
                trial_run.blame_host_op(method.pipeline, method.plan, method.trial_inputs)
                raise LoweringError(f"the runtime rejects the emitted program: {error}")
        self._parts_are_proven = failure is not None
        for method in program.methods.values() if failure else ():
            prove = functools.partial(trial_run.prove_delegate, method.plan.editor)
            method.plan = method.pipeline.plan(prove)
        return failure is not None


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
