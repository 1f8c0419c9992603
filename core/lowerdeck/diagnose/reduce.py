"""Shrinks a failing model to a few of its own ops, which fail in the same way."""

import contextlib
import functools
import io
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.api import lower
from lowerdeck.errors import AccuracyError, InputError, LowerdeckError, Refusal, VerificationError
from lowerdeck.frontend.preparation import working_copy
from lowerdeck.frontend.selectors import selected
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.extract import extract
from lowerdeck.ir.nodes import is_size, is_tensor, tensor_inputs
from lowerdeck.ir.signature import example_inputs
from lowerdeck.options import EXAMPLE, Options
from lowerdeck.util import progress
from lowerdeck.worker import Worker, WorkerDied

_WIDEST_NEIGHBOURHOOD = 3
_options: Options  # in the worker


@dataclass(frozen=True)
class Failure:
    """Two failures are the same if their kinds are."""

    kind: str
    message: str = field(compare=False)
    node: str = field(default="", compare=False)  # where it shows, if that is known


@dataclass
class Reduction:
    program: ExportedProgram
    options: Options  # without the options that no longer apply
    failure: Failure
    ops_before: int
    ops: list[str]


def failure_of(options: Options, program: ExportedProgram) -> Failure | None:
    try:
        lower(program, **options.as_arguments())
    except InputError:
        raise
    except AccuracyError:
        return None  # The program is right, and its formats are the user's choice.
    except VerificationError as error:
        assert error.report and error.report.verification
        cause = error.report.verification[0].cause
        kind = f"mismatch in {cause.name}" if cause else "mismatch"
        return Failure(kind, str(error), cause.node if cause else "")
    except LowerdeckError as error:
        # Sizes, counters and the passes that ran before change as the graph shrinks.
        return Failure(type(error).__name__ + re.sub(r"[\d_]+", "", str(error)), str(error))
    return None


def reduce(
    options: Options,
    source: ExportedProgram,
    timeout: float,
    make_options: Callable[[], Options] | None = None,
) -> Reduction:
    """Each try is a saved .pt2 in another process, so a crash or a hang is one more way to fail.

    That process gets pickled options, or calls `make_options` for some that do not pickle.
    """
    graph, worker = _Graph(source), Worker()

    def attempt(program: ExportedProgram) -> Failure | None:
        if not worker.calls:
            worker.call(_start, make_options or options)
        try:
            return worker.call(_try, archive(program), program is not source, timeout=timeout)
        except WorkerDied as death:
            # What it printed last changes from try to try.
            return Failure(str(death).partition(": ")[0], f"the process failed: {death}")

    @functools.cache
    def outcome(*names: str) -> Failure | None:
        try:
            return attempt(graph.part(names))
        except (InputError, Refusal):
            return None

    with contextlib.closing(worker):
        original, everything = attempt(source), list(graph.ops)
        if original is None:
            raise LowerdeckError("the model lowers and verifies, so there is nothing to reduce")
        starts = (*graph.neighbourhoods(original.node), everything)
        start = next((names for names in starts if outcome(*names) == original), None)
        if start is None:
            # It needs its state, its calibration data or a write through an alias.
            return Reduction(source, options, original, len(everything), graph.describe(everything))
        names = _minimized(start, lambda names: outcome(*names) == original)
        part, failure = graph.part(names), outcome(*names)
    assert failure is not None
    return Reduction(
        part, _narrowed(options, part), failure, len(everything), graph.describe(names)
    )


def _narrowed(options: Options, part: ExportedProgram) -> Options:
    """The options for a part of the model, which has inputs of its own and only some modules."""
    matches = functools.partial(selected, working_copy(part))
    dropped = dict.fromkeys(
        ("test_data", "min_snr_db", "metric", "min_metric", "recover", "dump_dir")
    )
    kept = {
        "keep_on_host": list(filter(matches, options.keep_on_host or ())),
        "precision": {key: name for key, name in (options.precision or {}).items() if matches(key)},
    }
    return Options(**options.as_arguments(**dropped, **kept, calibration=EXAMPLE))


def _start(options: Options | Callable[[], Options]) -> None:
    global _options
    _options = options() if callable(options) else options


def _try(saved: bytes, is_part: bool) -> Failure | None:
    program = torch.export.load(io.BytesIO(saved))
    return failure_of(_narrowed(_options, program) if is_part else _options, program)


def archive(program: ExportedProgram) -> bytes:
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


def _minimized(items: list[str], fails: Callable[[list[str]], bool]) -> list[str]:
    """Delta debugging: drop ever shorter runs, until no single item can go."""
    length = math.ceil(len(items) / 2)
    while len(items) > 1:
        progress.announce(f"{len(items)} ops fail")
        rests = (items[:at] + items[at + length :] for at in range(0, len(items), length))
        if smaller := next((rest for rest in rests if rest and fails(rest)), None):
            items, length = smaller, min(length, math.ceil(len(smaller) / 2))
        elif length == 1:
            break
        else:
            length = math.ceil(length / 2)
    return items


class _Graph:
    """The model's ops, and the values that they have on its example inputs."""

    def __init__(self, source: ExportedProgram) -> None:
        inputs = example_inputs(source)
        if inputs is None:
            raise InputError("the exported program holds no example inputs, which reduce needs")
        self._editor = Editor(working_copy(source))
        self._values: dict[Node, Any] = {}
        Evaluator(self._editor.program, self._values.__setitem__)(inputs)
        self.ops = {
            node.name: node
            for node in self._editor.graph.nodes
            if node.op == "call_function" and node.users and not is_size(node)
            if node.target is not operator.getitem
        }

    def describe(self, names: Sequence[str]) -> list[str]:
        return [str(self.ops[name].meta["origin"]) for name in names]

    def neighbourhoods(self, name: str) -> Iterator[list[str]]:
        near = {self.ops[name]} if name in self.ops else set()
        for _ in range(_WIDEST_NEIGHBOURHOOD + 1 if near else 0):
            yield [name for name, node in self.ops.items() if node in near]
            around = {n for node in near for n in (*node.all_input_nodes, *node.users)}
            near |= around - self._editor.constants.keys()

    def part(self, names: Sequence[str]) -> ExportedProgram:
        """Whatever these ops read from the others becomes an input, with the value that it had."""
        kept = [self.ops[name] for name in names]
        kept += [user for node in kept if not is_tensor(node) for user in node.users]
        inside = set(kept)
        read = (source for node in kept for source in tensor_inputs(node))
        inputs = [n for n in dict.fromkeys(read) if n not in inside | self._editor.constants.keys()]
        outputs = [n for n in kept if is_tensor(n) and not (n.users and inside >= n.users.keys())]
        if not (inputs and outputs):
            raise Refusal("it computes nothing")
        program = extract(self._editor, inputs, outputs)
        values = [self._values[node] for node in inputs]
        values = [
            v if n.op == "placeholder" else v.contiguous()
            for n, v in zip(inputs, values, strict=True)
        ]
        program._example_inputs = tuple(value.clone() for value in values), {}
        return program
