"""The result of lowering."""

import copy
import functools
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from lowerdeck.errors import InputError, VerificationError
from lowerdeck.execute import loading
from lowerdeck.execute.stock import Executor
from lowerdeck.ir.guards import dynamic_sizes
from lowerdeck.ir.program import user_inputs
from lowerdeck.ir.signature import flatten_inputs, named_call, split_arguments
from lowerdeck.pipeline.linking import as_linked
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.subgraphs import real_subgraph
from lowerdeck.pipeline.summary import summarize
from lowerdeck.pte import choose_method, exir, weights_file
from lowerdeck.recovery.tally import Metric
from lowerdeck.report import Check, Evaluation
from lowerdeck.util import files
from lowerdeck.util.lock import TORCH
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify.blame import find_cause
from lowerdeck.verify.evaluation import evaluate
from lowerdeck.verify.export_check import first_difference
from lowerdeck.verify.figures import warnings_of
from lowerdeck.verify.verifier import Request, Verifier


class Lowered:
    """An ExecuTorch program, with the means to run, check and save it."""

    def __init__(
        self,
        methods: dict[str, LoweredMethod],
        stopwatch: Stopwatch,
        external_weights: bool,
        constant_methods: Mapping[str, Any] | None = None,
    ) -> None:
        self._methods, self._constant_methods = methods, constant_methods or {}
        self._delegates = [d for method in methods.values() for d in method.plan.delegates.values()]
        self._tried_at_one: set[Any] = set()
        # What `lower` was given as `precision`, and what it widened to meet a floor.
        self.precision: dict[Any, str] = {}
        emitted = self._emit()
        self.buffer: bytes
        self.weights: bytes | None  # the .ptd file, if the weights are external
        self.buffer, self.weights = (
            weights_file.split(exir.file_of(emitted))
            if external_weights
            else (exir.bytes_of(emitted), None)
        )
        self.artifacts = {name: data for d in self._delegates for name, data in d.artifacts.items()}
        needs = [delegate.backend_id for delegate in self._delegates]
        self._load: Callable[[], Executor] = functools.partial(
            loading.load, self.buffer, needs, self.artifacts, self.weights
        )
        size = len(self.buffer) + len(self.weights or b"")
        self.report = summarize(methods, emitted.executorch_program, size, stopwatch)

    def save(
        self, path: str | os.PathLike[str], *, etrecord: str | os.PathLike[str] | None = None
    ) -> None:
        """Write the .pte, with any .ptd and artifacts beside it. A failure changes no file."""
        path, folder = Path(path), loading.artifacts_folder(Path(path))
        contents = {folder / name: data for name, data in self.artifacts.items()}
        if self.weights is not None:
            if path.suffix == ".ptd":
                raise InputError(f"{path} is the name that the weights need: choose a .pte")
            contents[path.with_suffix(".ptd")] = self.weights
        if etrecord is not None:
            programs = {name: m.with_debug_handles() for name, m in self._methods.items()}
            contents[Path(etrecord)] = exir.etrecord(programs, self._emit())
        files.write_together(contents | {path: self.buffer}, within=folder)

    def run(self, /, *inputs: Any, method: str | None = None, **keyword_inputs: Any) -> list[Any]:
        """Run the emitted program. Like the model, it keeps its state and may write to inputs."""
        if method and method in self._constant_methods:
            return self._executor.run(method, inputs)
        chosen, flat = self._request(method, (inputs, keyword_inputs))
        chosen.guards.require(flat)
        self._require_same_at_size_one(chosen, flat)
        outputs, written = chosen.run(self._executor, flat)
        for position, value in written.items():
            flat[position].detach().copy_(value)
        return outputs

    def _require_same_at_size_one(self, method: LoweredMethod, inputs: list[Any]) -> None:
        """Export takes every dynamic size for 2 or more, and records no guard to say so."""
        ones = tuple(
            (position, dim)
            for position, dim, _ in dynamic_sizes(method.source)
            if (inputs[position] if dim is None else inputs[position].shape[dim]) == 1
        )
        if ones and method.module and (method.pipeline.method, ones) not in self._tried_at_one:
            if found := first_difference(method.module, method.source, [inputs]):
                raise InputError(
                    f"at a size of 1 the model does something else than export saw: {found[1]}"
                )
            self._tried_at_one.add((method.pipeline.method, ones))

    def reset(self) -> None:
        """Set the mutable state that `run` keeps back to its first values."""
        vars(self).pop("_executor", None)

    def verify(
        self, /, *inputs: Any, method: str | None = None, **keyword_inputs: Any
    ) -> list[Check]:
        """Check the program against PyTorch: on these inputs, or on examples and their like.

        With `calls=`, on just those calls, in order, from the first state. Each is a tuple of
        inputs, or a pair of a method's name and that.
        """
        start, executor, checks = time.perf_counter(), self._load(), []
        is_sequence = self._is_sequence(inputs, keyword_inputs)
        given = bool(inputs or keyword_inputs)
        if is_sequence:
            groups = [[self._request(*_parsed(c, method)) for c in keyword_inputs["calls"]]]
        elif given:
            groups = [[self._request(method, (inputs, keyword_inputs))]]
        else:
            groups = [list(map(_with_example, group)) for group in self._groups(method)]
        if not groups[0]:
            raise InputError("calls is empty, so there is nothing to verify")
        for requests in groups:
            for each, flat in requests:
                each.guards.require(flat)
            with TORCH:
                checks += _check(requests, executor, vary=not given, repeat=not is_sequence)
        self.report.verification = checks
        self.report.seconds["verify"] = time.perf_counter() - start
        for check in checks:
            self._conclude(check)
        return checks

    def evaluate(
        self, batches: Iterable[Any], metric: Metric | None = None, *, method: str | None = None
    ) -> Evaluation:
        """Judge the program against the float model over a data set, from the first state.

        `batches` are as for calibration. One may be a pair of another method's name and its
        inputs, which is run for the state that it leaves. `metric(actual, expected)` is averaged.
        """
        if isinstance(batches, Tensor) or not isinstance(batches, Iterable):
            raise InputError("evaluate takes an iterable of input tuples")
        names = list(self._methods)
        judged, given = choose_method(names, method), map(named_call, batches)
        calls = ((choose_method(names, name or judged), batch) for name, batch in given)
        with TORCH:
            found = evaluate(self._methods, self._load(), calls, {judged: metric})[judged]
        self.report.evaluation = found
        return found

    def _is_sequence(self, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
        """A model may have an input of that name."""
        names = {node.name for m in self._methods.values() for node in user_inputs(m.source)}
        return not inputs and list(keywords) == ["calls"] and "calls" not in names

    def _request(self, name: str | None, arguments: tuple[Any, Any]) -> Request:
        chosen = self._methods[choose_method(list(self._methods), name)]
        return chosen, flatten_inputs(chosen.source, *arguments)

    def _groups(self, only: str | None) -> list[list[LoweredMethod]]:
        """The methods that share state are verified together, and each other one alone."""
        if only:
            return [[self._methods[choose_method(list(self._methods), only)]]]
        groups: dict[str | None, list[LoweredMethod]] = {}
        for name, each in self._methods.items():
            groups.setdefault(None if each.slots else name, []).append(each)
        return list(groups.values())

    def _conclude(self, check: Check) -> None:
        for output in check.outputs:
            if output.problem:
                cause = check.cause or "no pass and no op is wrong alone, only in combination"
                told = f"{output.name} of {check.method} {output.problem}"
                raise VerificationError(told if output.unverified else f"{told}; {cause}")
        for warning in warnings_of(check, bool(self.report.recovery)):
            if warning not in self.report.warnings:
                self.report.warnings.append(warning)
            warnings.warn(warning, stacklevel=3)

    def _emit(self) -> Any:
        with TORCH:
            programs = {
                name: m.pipeline.emit(as_linked(m.plan)) for name, m in self._methods.items()
            }
            banks = (m.pipeline.targets.main.memory_banks() for m in self._methods.values())
            return exir.to_executorch(programs, next(banks), self._constant_methods)

    def _running_on(self, load: Callable[[], Executor]) -> "Lowered":
        """The same program, whose `run` and `verify` use another executor."""
        twin = copy.copy(self)
        twin._load = load
        vars(twin).pop("_executor", None)
        return twin

    @functools.cached_property
    def _executor(self) -> Executor:
        return self._load()

    @functools.cached_property
    def edge(self) -> Any:
        """An `EdgeProgramManager` in which each delegate holds its partition's real subgraph."""
        with TORCH:
            programs = {
                name: m.pipeline.emit(m.plan, functools.partial(real_subgraph, m.plan.editor))
                for name, m in self._methods.items()
            }
            return exir.edge_manager(programs, self._constant_methods)


def _parsed(call: Any, default: str | None) -> tuple[str | None, tuple[Any, Any]]:
    name, inputs = named_call(call)
    return name or default, split_arguments(inputs)


def _with_example(method: LoweredMethod) -> Request:
    if method.example is None:
        raise InputError("the exported program holds no example inputs, so verify needs some")
    return method, method.example


def _check(requests: list[Request], executor: Executor, vary: bool, repeat: bool) -> list[Check]:
    methods = list({method.name: method for method, _ in requests}.values())
    verifier = Verifier(methods, lambda method, inputs: method.results(executor, inputs))
    checks = verifier.check(verifier.calls(requests, vary, repeat))
    if failing := verifier.failing_calls:
        subject = failing[-1].subject
        (check,) = (each for each in checks if each.method == subject.method.name)
        check.cause = find_cause(
            subject.method, [c.inputs for c in failing if c.subject is subject]
        )
    return checks
