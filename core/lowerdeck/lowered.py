"""The result of lowering."""

import copy
import functools
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lowerdeck.errors import InputError, VerificationError
from lowerdeck.execute import loading
from lowerdeck.execute.stock import Executor
from lowerdeck.ir.signature import flatten_inputs
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.subgraphs import real_subgraph
from lowerdeck.pipeline.summary import summarize
from lowerdeck.pte import choose_method, exir, weights_file
from lowerdeck.report import Check
from lowerdeck.target import Target
from lowerdeck.util import files
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify.blame import find_cause
from lowerdeck.verify.verifier import POOR_QUANTIZATION_DB, Verifier


class Lowered:
    """An ExecuTorch program, with the means to run, check and save it."""

    def __init__(
        self,
        target: Target,
        methods: dict[str, LoweredMethod],
        stopwatch: Stopwatch,
        external_weights: bool,
    ) -> None:
        self._target, self._methods = target, methods
        self._delegates = [d for method in methods.values() for d in method.plan.delegates.values()]
        emitted = self._emit()
        self.buffer: bytes
        self.weights: bytes | None  # the .ptd file, if the weights are external
        self.buffer, self.weights = (
            weights_file.split(exir.file_of(emitted))
            if external_weights
            else (emitted.buffer, None)
        )
        self.artifacts = {name: data for d in self._delegates for name, data in d.artifacts.items()}
        needs = [delegate.backend_id for delegate in self._delegates]
        self._load: Callable[[], Executor] = functools.partial(
            loading.load, self.buffer, needs, self.artifacts, self.weights
        )
        size = len(self.buffer) + len(self.weights or b"")
        self.report = summarize(target, methods, emitted.executorch_program, size, stopwatch)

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
        """Run the emitted program. Mutable buffers keep their values from call to call."""
        chosen = self._methods[choose_method(list(self._methods), method)]
        return chosen.run(self._executor, flatten_inputs(chosen.source, inputs, keyword_inputs))

    def verify(
        self, /, *inputs: Any, method: str | None = None, **keyword_inputs: Any
    ) -> list[Check]:
        """Check the program against PyTorch, on these inputs or else on each method's examples."""
        start, given = time.perf_counter(), bool(inputs or keyword_inputs)
        names = [choose_method(list(self._methods), method)] if given or method else self._methods
        executor, checks = self._load(), []
        for name in names:
            each = self._methods[name]
            flat = flatten_inputs(each.source, inputs, keyword_inputs) if given else each.example
            if flat is None:
                raise InputError(
                    "the exported program holds no example inputs, so verify needs some"
                )
            run = functools.partial(each.run, executor)
            verifier = Verifier(name, each.source, each.plan.editor.program, run)
            checks.append(verifier.check(flat, vary_sizes=not given))
            if verifier.failing_inputs is not None:
                checks[-1].cause = find_cause(each, verifier.failing_inputs)
        self.report.verification = checks
        self.report.seconds["verify"] = time.perf_counter() - start
        for check in checks:
            self._conclude(check)
        return checks

    def _conclude(self, check: Check) -> None:
        for index, output in enumerate(check.outputs):
            if output.problem:
                cause = check.cause or "no pass and no op is wrong alone, only in combination"
                raise VerificationError(
                    f"output {index} of {check.method} {output.problem}; {cause}"
                )
            if (
                output.reference_snr_db is not None
                and output.reference_snr_db < POOR_QUANTIZATION_DB
            ):
                worst = check.worst_layers[:1]
                advice = "".join(f"; {x.module or x.op} ({x.source}) loses most" for x in worst)
                warning = (
                    f"quantization is poor: output {index} of {check.method} is only "
                    f"{output.reference_snr_db:.1f} dB from float{advice}"
                )
                if warning not in self.report.warnings:
                    self.report.warnings.append(warning)
                warnings.warn(warning, stacklevel=3)

    def _emit(self) -> Any:
        programs = {name: m.pipeline.emit(m.plan) for name, m in self._methods.items()}
        return exir.to_executorch(programs, self._target.memory_banks())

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
        return exir.edge_manager(
            {
                name: m.pipeline.emit(m.plan, functools.partial(real_subgraph, m.plan.editor))
                for name, m in self._methods.items()
            }
        )
