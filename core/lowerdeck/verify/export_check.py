"""Checks the exported graph against the module that it came from, since export can be wrong."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from lowerdeck.errors import InputError
from lowerdeck.ir.eager import Eager, Snapshot
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.passes.checks import float_bar
from lowerdeck.pipeline.frontend import BUFFER_ADVICE
from lowerdeck.util import compare
from lowerdeck.verify.other_inputs import other_values


def first_difference(
    module: Snapshot, program: ExportedProgram, calls: Sequence[Sequence[Any]]
) -> tuple[int, str] | None:
    """The position of the first call in which the two differ, and how they do."""
    theirs, ours = Eager(module, program), Evaluator(program)
    for position, inputs in enumerate(calls):
        expected, actual = (_with_seed(run, inputs) for run in (theirs, ours))
        if len(actual) != len(expected):
            return position, f"it has {len(actual)} outputs, and the module {len(expected)}"
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            if problem := compare.judge_float(*pair, float_bar(program)).problem:
                return position, f"output {index} {problem}"
    return None


def require_state_in_buffers(
    module: Snapshot, program: ExportedProgram, example: Sequence[Any]
) -> str | None:
    """Export keeps a plain attribute's first value for ever. Returns a warning, if one is due.

    Models also assign attributes that they never read, or that only cache, so the test is to call.
    """
    if not module.assigned:
        return None
    # Zeros are a common example, and add nothing to a running sum.
    calls = [example, *(each[-1] for each in other_values(program, example)[:1]), example]
    names = ", ".join(f"self.{name}" for name in module.assigned)
    if (found := first_difference(module, program, calls)) and found[0] > 0:
        raise InputError(f"the model keeps state from call to call in {names}: {BUFFER_ADVICE}")
    run, seen = Eager(module, program), []
    for _ in range(2):
        run(example)
        seen.append(run.plain_attributes())
    for name in module.assigned:
        numbers = [[x for x in each.get(name, ()) if isinstance(x, int | float)] for each in seen]
        if numbers[0] != numbers[1]:
            return f"each call changes self.{name}, and the program keeps only its first value"
    return None


def _with_seed(run: Any, inputs: Sequence[Any]) -> list[Any]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return run(inputs)
