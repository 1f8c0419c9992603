"""Checks the exported graph against the module that it came from, since export can be wrong."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch.export import ExportedProgram

from lowerdeck.errors import InputError
from lowerdeck.frontend.lowerable import BUFFER_ADVICE
from lowerdeck.ir.eager import Eager, Snapshot
from lowerdeck.ir.evaluate import Evaluator, ModelRefuses, as_refusal
from lowerdeck.passes.managing.checks import float_bar
from lowerdeck.util import compare
from lowerdeck.verify.other_inputs import other_values, with_size_one


def first_difference(
    module: Snapshot, program: ExportedProgram, calls: Sequence[Sequence[Any]]
) -> tuple[int, str] | None:
    """The position of the first call in which the two differ, and how they do."""
    theirs, ours = Eager(module, program), Evaluator(program)
    for position, inputs in enumerate(calls):
        expected, actual = theirs(inputs), ours(inputs)
        if len(actual) != len(expected):
            return position, f"it has {len(actual)} outputs, and the module {len(expected)}"
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            if problem := compare.judge_float(*pair, float_bar(program)).problem:
                return position, f"output {index} {problem}"
    return None


def guards_against_one(
    module: Snapshot, program: ExportedProgram, example: Sequence[Any]
) -> Iterator[str]:
    """A guard for each size at which the model does something else if it is 1.

    Export takes every dynamic size for 2 or more, and records no guard to say so.
    """
    for size, inputs in with_size_one(program, example):
        with contextlib.suppress(ModelRefuses):
            with as_refusal():
                difference = first_difference(module, program, [inputs])
            if difference:
                yield f"{size} >= 2"


def require_state_in_buffers(
    module: Snapshot, program: ExportedProgram, example: Sequence[Any]
) -> None:
    """Refuses state in a plain attribute, of which export keeps the first value for ever.

    Models also assign attributes that they never read, or that only cache, so the test is to call.
    """
    if not module.assigned:
        return
    # Zeros are a common example, and add nothing to a running sum.
    calls = [example, *(each[-1] for each in other_values(example)[:1]), example]
    found = first_difference(module, program, calls)
    held = module.assigned if found and found[0] > 0 else _counters_read(module, program, example)
    if held:
        names = ", ".join(f"self.{name}" for name in dict.fromkeys(held))
        raise InputError(f"the model keeps state from call to call in {names}: {BUFFER_ADVICE}")


class _WriteOnly:
    """Stands for a counter. It can be added to, and any other use of it raises."""

    def __add__(self, other: Any) -> "_WriteOnly":
        return self

    __radd__ = __sub__ = __add__

    def __bool__(self, *_: Any) -> bool:
        raise TypeError("the counter is read")

    __eq__ = __bool__


def _counters_read(module: Snapshot, program: ExportedProgram, example: Sequence[Any]) -> list[str]:
    """The numbers that each call changes and also reads, whose effect may come much later."""
    run, seen = Eager(module, program), []
    for _ in range(2):
        run(example)
        seen.append(run.plain_attributes())

    def changes(name: str) -> bool:
        first, second = ([x for x in s.get(name, ()) if isinstance(x, int | float)] for s in seen)
        return first != second

    def is_read(name: str) -> bool:
        trial = Eager(module, program)
        trial(example)
        trial.map_attribute(name, lambda x: _WriteOnly() if isinstance(x, int | float) else x)
        trial.around_model = as_refusal
        try:
            trial(example)
        except ModelRefuses:
            return True
        return False

    return [name for name in module.assigned if changes(name) and is_read(name)]
