"""The one loop that lowers again, and the steps of each of its attempts.

A step that finds something to change raises `Revise`. No step keeps anything between attempts:
all that has been learned is in each method's `Decisions`.
"""

from collections.abc import Callable
from typing import TypeVar

from lowerdeck.driver.accuracy import hold_to_bar
from lowerdeck.driver.fragile_values import widen_fragile_values
from lowerdeck.driver.mending import mend_accuracy
from lowerdeck.driver.program import Program
from lowerdeck.driver.ram import hold_to_ram
from lowerdeck.driver.rejections import exclude_what_does_not_compile, exclude_what_does_not_run
from lowerdeck.driver.repair import repair
from lowerdeck.driver.shared_state import agree_on_state
from lowerdeck.errors import Revise
from lowerdeck.execute.heap import HeapMeter
from lowerdeck.options import Options
from lowerdeck.pipeline.method import Methods
from lowerdeck.quantize.caches import require_rounded_cache
from lowerdeck.target import Target
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify.verification import Verification, verify

T = TypeVar("T")


def settle(attempt: Callable[[Methods], T], methods: Methods) -> T:
    """Makes attempts, each with the decisions that the last one asked for, until one ends."""
    while True:
        try:
            return attempt(methods)
        except Revise as revision:
            methods = {**methods, **revision.methods}


def attempt(
    options: Options, stopwatch: Stopwatch, methods: Methods
) -> tuple[Program, Verification | None]:
    widen_fragile_values(methods, stopwatch)
    mend_accuracy(methods, options, stopwatch)
    exclude_what_does_not_compile(methods)
    if options.cache == "int8":
        require_rounded_cache([each.plan.editor for each in methods.values()])
    agree_on_state(methods)
    program, found = Program(methods, options, stopwatch), None
    hold_to_ram(program)
    if options.verify is not False:
        with stopwatch.stage("verify"):
            calls = None if options.verify is True else options.verify
            meter = HeapMeter(program.load_repeatable)
            is_here = program.report.executor == Target.executor
            found = verify(methods, meter.load if is_here else program.load_repeatable, calls)
            program.report.peak_bytes = meter.bytes
    if not found or found.crash or program.draws:
        exclude_what_does_not_run(program, stopwatch)
    if found:
        with found.reported_in(program.report):
            if options.repair:
                repair(found, stopwatch)
            with stopwatch.stage("verify"):
                found.rank_layers(only_if_poor=True)
                found.require_right()
    hold_to_bar(program, found, stopwatch)
    return program, found
