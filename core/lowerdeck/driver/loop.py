"""The loop that emits a program, tries it, and revises its plans until nothing is wrong."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lowerdeck.driver.program import Program
from lowerdeck.driver.repair import Repairer
from lowerdeck.driver.shared_state import agree_on_state
from lowerdeck.driver.trial import TrialRun
from lowerdeck.errors import UnsupportedError, VerificationError
from lowerdeck.pipeline.host import Host
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pte import Pte, is_built_in
from lowerdeck.runners import Runner
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify.verification import Verification, verify


def settle(
    methods: Mapping[str, LoweredMethod],
    emit: Callable[[], Program],
    stopwatch: Stopwatch,
    checks: bool | Sequence[Any],
    repairs: bool,
) -> tuple[Program, Verification | None]:
    """`emit` makes a program of the present plans. `checks` may list the calls to verify."""
    trial, repairer = TrialRun(stopwatch), Repairer(stopwatch)
    while True:
        agree_on_state(methods.values())
        program, found = emit(), None
        if checks is not False:
            with stopwatch.stage("verify"):
                calls = None if checks is True else checks
                found = verify(program.methods, program.load_repeatable, calls)
        has_run = found and not (found.crash or program.draws)
        if not has_run and trial.revise(program):
            continue
        try:
            if not (found and repairs and repairer.revise(found)):
                return program, found
        except VerificationError as error:
            assert found is not None
            error.report, program.report.verification = program.report, found.checks
            raise


def require_runnable(program: Program, host: Host, runner: Runner | None) -> Program:
    """Refuses a program that needs a delegate or a kernel which its runner lacks."""
    if runner:
        runner.check_delegates(Pte(program.buffer))
    # A fallback that is made of kernels brings them along, unless a runner says what there is.
    own = {each.backend_id for each in program.delegates if each.kernel_calls and not runner}
    methods = program.methods.values()
    # Every op has been placed, so one that is missing writes to a buffer, or converts an edge.
    for kernel in program.report.kernels:
        if kernel not in host and not is_built_in(kernel) and kernel.partition("::")[0] not in own:
            ops = (op for method in methods if (op := method.op_that_needs(kernel)))
            target = next(iter(methods)).pipeline.targets.main
            raise UnsupportedError(
                f"{next(ops, 'the program')} needs {kernel}, which {target.name}'s host lacks"
            )
    return program
