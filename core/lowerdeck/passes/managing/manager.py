"""Runs passes in order on an `ExportedProgram` or a bare `GraphModule`."""

import contextlib
import graphlib
import heapq
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from lowerdeck.errors import InputError, LowerdeckError, LoweringError, PassError, first_line
from lowerdeck.ir.editor import Editor
from lowerdeck.passes.managing.adapter import Program, apply_pass, module_of, name_of, takes_module
from lowerdeck.passes.managing.checks import Difference, Numerics, check_structure

Pass = Callable[[Any], Any]
# (before, after) as passes, their classes or their names; or torch.fx's predicate on two passes.
Constraint = tuple[Any, Any] | Callable[[Pass, Pass], bool]


class OwnPass:
    """One of the pipeline's passes. It edits in place and keeps the graph's shapes up to date.

    So the manager need not look at the graph before and after, which would cost more than the pass.
    """

    def __init__(
        self, name: str, edit: Callable[[Any], object], keeps_results: bool = True
    ) -> None:
        """Unless it `keeps_results`, later passes are held to what this one leaves."""
        self.__name__, self._edit, self.keeps_results = name, edit, keeps_results

    def __call__(self, subject: Program | Editor) -> None:
        try:
            self._edit(subject)
        except LowerdeckError:
            raise
        except Exception as error:
            raise LoweringError(f"the pass {self.__name__} failed: {first_line(error)}") from error


class ResultChanged(PassError):
    """The numeric check found that a pass changed what the program computes."""

    def __init__(self, name: str, earlier: list[str], difference: Difference) -> None:
        super().__init__(f"pass {name!r} changed the result {_after(earlier)}: {difference}")
        self.name, self.difference = name, difference

    def __reduce__(self) -> tuple[Any, ...]:
        return PassError, self.args


@dataclass(frozen=True)
class PassRecord:
    name: str
    step: int
    seconds: float
    nodes_before: int
    nodes_after: int
    modified: bool


class PassRunner:
    """Edits the program that it is given, so a pass that holds that program is never out of date.

    Checks run on the result, and with `check_structure` after each pass too. `check_numerics` runs
    the program after each pass, on `example_inputs` or on the program's own.
    """

    def __init__(
        self,
        passes: Iterable[Pass] = (),
        constraints: Iterable[Constraint] = (),
        steps: int = 1,
        *,
        checks: Iterable[Pass] = (),
        check_structure: bool = False,
        check_numerics: bool = False,
        example_inputs: Sequence[Any] | None = None,
        dump_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if steps < 1:
            raise InputError(f"steps must be at least 1, not {steps}")
        self.passes: list[Pass] = []
        self.constraints: list[Constraint] = []
        self.checks: list[Pass] = []
        self.steps, self.dump_dir, self.example_inputs = steps, dump_dir, example_inputs
        self.check_structure, self.check_numerics = check_structure, check_numerics
        for each in passes:
            self.add_pass(each)
        for constraint in constraints:
            self.add_constraint(constraint)
        for check in checks:
            self.add_check(check)

    def add_pass(self, new: Pass) -> None:
        if not callable(new) or isinstance(new, type):
            raise InputError(
                f"a pass must be a function or an instance that can be called, not {new!r}"
            )
        self.passes.append(new)

    def add_constraint(self, constraint: Any, after: Any = None) -> None:
        """Takes a `Constraint`, or the two halves of a (before, after) pair."""
        constraint = constraint if after is None else (constraint, after)
        if not callable(constraint) and not (
            isinstance(constraint, tuple | list) and len(constraint) == 2
        ):
            raise InputError(
                f"a constraint must be a (before, after) pair or a predicate, not {constraint!r}"
            )
        self.constraints.append(constraint)

    def add_check(self, check: Pass) -> None:
        """A check takes the program, and fails by raising or by returning False."""
        if not callable(check):
            raise InputError(f"a check must be callable, not {check!r}")
        self.checks.append(check)

    def run(self, program: Program) -> list[PassRecord]:
        if not isinstance(program, ExportedProgram | GraphModule):
            raise InputError(
                f"passes run on an ExportedProgram or a GraphModule, not {type(program).__name__}"
            )
        numerics = Numerics(program, self.example_inputs) if self.check_numerics else None
        return self._drive(program, numerics)

    def _drive(
        self, subject: Program | Editor, numerics: Numerics | None, after: Any = None
    ) -> list[PassRecord]:
        """The pipeline's passes share an open `Editor`, and one numeric check spans its stages."""
        program, passes, records = _program_of(subject), self._ordered(), list[PassRecord]()
        self._dump(program, 0, "input")
        after = after or (lambda *_: None)
        after("input", program)
        for step in range(self.steps):
            for each in passes:
                records.append(self._run(each, subject, step, records, numerics))
                after(records[-1].name, program)
            if not any(record.modified for record in records if record.step == step):
                break
        if not (self.check_structure and records):
            self._check(program, [record.name for record in records])
        return records

    def _run(
        self,
        each: Pass,
        subject: Program | Editor,
        step: int,
        done: list[PassRecord],
        numerics: Numerics | None,
    ) -> PassRecord:
        program, name, earlier = _program_of(subject), name_of(each), [r.name for r in done]
        before, start, modified = len(program.graph.nodes), time.perf_counter(), True
        if isinstance(each, OwnPass):
            each(subject)
        else:
            with _blamed_on(f"pass {name!r}", earlier):
                modified = apply_pass(each, program)
        seconds = time.perf_counter() - start
        with _blamed_on(f"pass {name!r}", earlier):
            self._dump(program, len(done) + 1, name)
            if self.check_structure:
                check_structure(program)
        if numerics and isinstance(each, OwnPass) and not each.keeps_results:
            numerics.remember(program)
        elif difference := numerics and numerics.difference(program):
            raise ResultChanged(name, earlier, difference)
        if self.check_structure:
            self._check(program, [*earlier, name])
        return PassRecord(name, step, seconds, before, len(program.graph.nodes), modified)

    def _check(self, program: Program, ran: list[str]) -> None:
        for check in self.checks:
            with _blamed_on(f"check {name_of(check)!r}", ran):
                if check(module_of(program) if takes_module(check) else program) is False:
                    raise AssertionError("it returned False")

    def _ordered(self) -> list[Pass]:
        """The order given, changed only as far as the constraints demand."""
        sorter = graphlib.TopologicalSorter[int](dict.fromkeys(range(len(self.passes)), ()))
        for (i, first), (j, second) in itertools.permutations(enumerate(self.passes), 2):
            if any(_must_precede(constraint, first, second) for constraint in self.constraints):
                sorter.add(j, i)
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            cycle = " before ".join(repr(name_of(self.passes[index])) for index in error.args[1])
            raise PassError(f"the constraints form a cycle: {cycle}") from None
        ready, order = list[int](), []
        while sorter.is_active():
            for index in sorter.get_ready():
                heapq.heappush(ready, index)
            order.append(heapq.heappop(ready))
            sorter.done(order[-1])
        return [self.passes[index] for index in order]

    def _dump(self, program: Program, position: int, name: str) -> None:
        if self.dump_dir is not None:
            folder = Path(self.dump_dir)
            folder.mkdir(parents=True, exist_ok=True)
            text = module_of(program).print_readable(print_output=False)
            stem = re.sub(r"\W+", "_", name)
            (folder / f"{position:03d}_{stem}.txt").write_text(text, encoding="utf-8")


def _program_of(subject: Program | Editor) -> Program:
    return subject.program if isinstance(subject, Editor) else subject


@contextlib.contextmanager
def _blamed_on(culprit: str, earlier: list[str]) -> Iterator[None]:
    """Users' passes and checks may raise anything."""
    try:
        yield
    except Exception as error:
        raise PassError(f"{culprit} failed {_after(earlier)}: {first_line(error)}") from error


def _must_precede(constraint: Constraint, first: Pass, second: Pass) -> bool:
    if callable(constraint):
        return not constraint(second, first)
    return all(
        wanted == each
        or wanted == name_of(each)
        or (isinstance(wanted, type) and isinstance(each, wanted))
        for wanted, each in zip(constraint, (first, second), strict=True)
    )


def _after(names: list[str]) -> str:
    return f"after {', '.join(map(repr, names))}" if names else "with no pass before it"
