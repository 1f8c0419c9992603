"""The result of lowering."""

import copy
import functools
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lowerdeck.driver.on_device import on_device
from lowerdeck.driver.program import Program
from lowerdeck.errors import InputError
from lowerdeck.execute.stock import Executor
from lowerdeck.ir.buckets import by_method, method_of
from lowerdeck.ir.program import user_inputs
from lowerdeck.options import Metric
from lowerdeck.pipeline.method import choose
from lowerdeck.pipeline.subgraphs import real_subgraph
from lowerdeck.pte import choose_method, companions
from lowerdeck.pte.lifetimes import WRITE_ROW
from lowerdeck.report import Check, Evaluation
from lowerdeck.util.lock import TORCH
from lowerdeck.verify.evaluation import evaluate, named_calls
from lowerdeck.verify.verification import Verification, verify
from lowerdeck.verify.verifier import Request


class Lowered:
    """An ExecuTorch program, with the means to run, check and save it."""

    def __init__(self, program: Program, verification: Verification | None = None) -> None:
        self._program, self._verification = program, verification
        self._methods, self._constant_methods = (
            program.methods,
            program.options.constant_methods or {},
        )
        self._load: Callable[[], Executor] = program.load
        self._load_repeatable: Callable[[], Executor] = program.load_repeatable
        self.buffer, self.artifacts, self.report = program.buffer, program.artifacts, program.report
        self.weights = program.weights  # the .ptd file, if the weights are external
        # What `lower` was given as `precision`, and what it widened for accuracy.
        self.precision: dict[Any, str] = {
            **self.report.widened,
            **(program.options.precision or {}),
        }

    def save(
        self, path: str | os.PathLike[str], *, etrecord: str | os.PathLike[str] | None = None
    ) -> None:
        """Write the .pte, with any .ptd and artifacts beside it. A failure changes no file."""
        others = {}
        if etrecord is not None:
            from lowerdeck.pte import exir

            self._require_no_buckets("an ETRecord")
            programs = {name: m.with_debug_handles() for name, m in self._methods.items()}
            others[Path(etrecord)] = exir.etrecord(programs, self._program.emit())
        companions.save(Path(path), self.buffer, self.weights, self.artifacts, others)

    def run(self, /, *inputs: Any, method: str | None = None, **keyword_inputs: Any) -> list[Any]:
        """Run the emitted program. Like the model, it keeps its state and may write to inputs."""
        if method and method in self._constant_methods:
            return self._executor.run(method, inputs)
        chosen, flat = self._request(method, (inputs, keyword_inputs))
        chosen.guards.require(flat)
        outputs, written = chosen.run(self._executor, flat)
        for position, value in written.items():
            flat[position].detach().copy_(value)
        return outputs

    def reset(self) -> None:
        """Set the mutable state that `run` keeps back to its first values."""
        vars(self).pop("_executor", None)

    def verify(
        self, /, *inputs: Any, method: str | None = None, **keyword_inputs: Any
    ) -> list[Check]:
        """Check the program against PyTorch: on these inputs, or on examples and their like.

        With `calls=`, on just those calls, in order, from the first state. Each is a tuple of
        inputs, or a pair of a method's name and that. With neither, it gives what `lower` found.
        With `run=`, what is judged is what `run(method, inputs)` returns from your own device.
        """
        if callable(keyword_inputs.get("run")):
            with on_device(self._program, keyword_inputs.pop("run")) as load:
                return self._running_on(load).verify(*inputs, method=method, **keyword_inputs)
        start, named = time.perf_counter(), by_method(self._methods)
        name = method and choose_method(list(named), method)
        check = functools.partial(verify, load=self._load_repeatable, default_method=name)
        with TORCH:
            if self._is_sequence(inputs, keyword_inputs):
                found = check(self._methods, calls=list(keyword_inputs["calls"]))
            elif inputs or keyword_inputs:
                chosen, flat = self._request(name, (inputs, keyword_inputs))
                found = check(self._methods, calls=[(chosen.name, flat)], repeat=True)
            elif self._verification and name in (
                None,
                *(method_of(c.method) for c in self._verification.checks),
            ):
                found = self._verification
            else:
                found = check({x.name: x for x in named[name]} if name else self._methods)
            found.rank_layers()
            seconds = self.report.seconds
            seconds["verify"] = seconds.get("verify", 0) + time.perf_counter() - start
            with found.reported_in(self.report):
                found.require_right()
        for warning in found.warnings(self.report):
            warnings.warn(warning, stacklevel=2)
        is_reused = found is self._verification
        return [
            each for each in found.checks if not is_reused or name in (None, method_of(each.method))
        ]

    def evaluate(
        self, batches: Iterable[Any], metric: Metric | None = None, *, method: str | None = None
    ) -> Evaluation:
        """Judge the program against the float model over a data set, from the first state.

        `batches` are as for calibration. One may be a pair of another method's name and its
        inputs, which is run for the state that it leaves. `metric(actual, expected)` is averaged.
        """
        judged = choose_method(list(by_method(self._methods)), method)
        calls = named_calls(self._methods, batches, judged)
        with TORCH:
            found = evaluate(self._methods, self._load_repeatable(), calls, {judged: metric})
        self.report.evaluation = found[judged]
        return found[judged]

    def _is_sequence(self, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
        """A model may have an input of that name."""
        names = {node.name for m in self._methods.values() for node in user_inputs(m.source)}
        return not inputs and list(keywords) == ["calls"] and "calls" not in names

    def _request(self, name: str | None, arguments: tuple[Any, Any]) -> Request:
        return choose(self._methods, name, *arguments)

    def _require_no_buckets(self, what: str) -> None:
        if any(name != method_of(name) for name in self._methods):
            raise InputError(f"{what} holds one graph for each method, so it cannot have buckets")

    def _running_on(self, load: Callable[[], Executor]) -> "Lowered":
        """The same program, whose `run` and `verify` use another executor."""
        clone = copy.copy(self)
        clone._load = clone._load_repeatable = load
        clone._verification = None
        vars(clone).pop("_executor", None)
        return clone

    @functools.cached_property
    def _executor(self) -> Executor:
        return self._load()

    @functools.cached_property
    def edge(self) -> Any:
        """An `EdgeProgramManager` in which each delegate holds its partition's real subgraph."""
        from lowerdeck.pte import exir

        self._require_no_buckets("an edge program")
        if WRITE_ROW in self.report.kernels and any(
            each.decisions.room is not None for each in self._methods.values()
        ):
            raise InputError("an edge program cannot run in strips, so leave out max_sram")
        with TORCH:
            programs = {
                name: m.pipeline.emit(m.plan, functools.partial(real_subgraph, m.plan.editor))
                for name, m in self._methods.items()
            }
            return exir.edge_manager(programs, self._constant_methods)
