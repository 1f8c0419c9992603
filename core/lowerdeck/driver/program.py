"""The .pte of some planned methods, with its report and the means to load it here."""

import functools

from lowerdeck.driver.summary import delegates_by_target, summarize
from lowerdeck.errors import UnsupportedError
from lowerdeck.execute import loading
from lowerdeck.execute.data_files import left_out_of
from lowerdeck.execute.own_kernels import needs_pytorch
from lowerdeck.execute.stock import Executor
from lowerdeck.ir.draws import has_draws
from lowerdeck.options import Options
from lowerdeck.pipeline.linking import as_linked
from lowerdeck.pipeline.method import Methods
from lowerdeck.pte import Pte, calls, is_built_in, notes, weights_file
from lowerdeck.pte.emitter import Emitted, emit_program
from lowerdeck.runners import Runner
from lowerdeck.target import Target
from lowerdeck.util.lock import TORCH
from lowerdeck.util.stopwatch import Stopwatch


class Program:
    """Links and emits the methods' present plans."""

    def __init__(self, methods: Methods, options: Options, stopwatch: Stopwatch) -> None:
        self.methods, self.options = methods, options
        self._cost: dict[str, int] = {}
        with stopwatch.stage("compile"):
            for target, by_method in delegates_by_target(methods):
                target.accept(cost := target.total_cost([x for own in by_method for x in own]))
                self._cost = cost | self._cost
                target.link(by_method)
        self.delegates = [d for method in methods.values() for d in method.plan.delegates.values()]
        self.artifacts = {name: data for d in self.delegates for name, data in d.artifacts.items()}
        self.draws = any(has_draws(method.plan.editor.program) for method in methods.values())
        with stopwatch.stage("emit"):
            emitted = self.emit()
            if any(self._cost.values()):
                emitted.file.named_data[notes.COST] = notes.encoded(self._cost)
            self.buffer: bytes
            self.weights: bytes | None  # the .ptd file, if the weights are external
            self.buffer, self.weights = (
                weights_file.split(emitted.file)
                if options.external_weights
                else (emitted.to_bytes(), None)
            )
            size = len(self.buffer) + len(self.weights or b"")
            self.report = summarize(methods, emitted.file.program, size, stopwatch)
            self._count_ram(emitted)
        decided = [each.decisions for each in methods.values()]
        chosen = (pair for x in decided for pair in (*x.formats.items(), *x.precision.items()))
        self.report.widened = {k: name for k, name in chosen if k not in (options.precision or {})}
        self.report.accuracy = [each.accuracy for each in decided if each.accuracy]
        self.report.warnings += left_out_of([options.calibration, options.test_data])
        self._require_runnable(options.chosen_runner)

    def _count_ram(self, emitted: Emitted) -> None:
        target = next(iter(self.methods.values())).pipeline.targets.main
        if type(target).ram_bytes is not Target.ram_bytes:
            whole = Pte(emitted.to_bytes() if self.weights else self.buffer)
            if (ram := target.ram_bytes(whole, self.report.cost)) is not None:
                self.report.cost["sram_bytes"] = ram

    def _require_runnable(self, runner: Runner | None) -> None:
        """Refuses a program that needs a delegate or a kernel which its runner lacks."""
        if runner:
            runner.check_delegates(Pte(self.buffer))
        # A fallback that is made of kernels brings them along, unless a runner says what there is.
        own = {each.backend_id for each in self.delegates if each.kernel_calls and not runner}
        first = next(iter(self.methods.values())).pipeline
        # Every op has been placed, so one that is missing writes to a buffer, or converts an edge.
        for kernel in self.report.kernels:
            if not (kernel in first.host or is_built_in(kernel) or kernel.split("::")[0] in own):
                ops = (op for each in self.methods.values() if (op := each.op_that_needs(kernel)))
                raise UnsupportedError(
                    f"{next(ops, 'the program')} needs {kernel}, which "
                    f"{first.targets.main.name}'s host lacks"
                )
        if runner:
            runner.check_program(Pte(self.buffer))

    def emit(self, pins_draws: bool = False) -> Emitted:
        with TORCH:
            programs = {
                name: method.pipeline.emit(as_linked(method.plan), pins_draws=pins_draws)
                for name, method in self.methods.items()
            }
            self.peaks = {k: x.graph_module.meta.get(calls.PEAK) for k, x in programs.items()}
            banks = (m.pipeline.targets.main.memory_banks() for m in self.methods.values())
            guards = {name: method.guards for name, method in self.methods.items()}
            return emit_program(
                programs, next(banks), self.options.constant_methods, guards, self.options.feeding
            )

    def load(self) -> Executor:
        return self._load(self.buffer, self.weights)

    def load_repeatable(self) -> Executor:
        """Like `load`, but any random draws are pinned, as they are in PyTorch's runs."""
        return self._load(self.checkable, None) if self.draws else self.load()

    @functools.cached_property
    def checkable(self) -> bytes:
        """The program with its weights inside, and with any random draws pinned."""
        is_so = not (self.draws or self.weights)
        return self.buffer if is_so else self.emit(pins_draws=True).to_bytes()

    def _load(self, buffer: bytes, weights: bytes | None) -> Executor:
        needs = [delegate.backend_id for delegate in self.delegates]
        needs += filter(needs_pytorch, self.report.kernels)
        return loading.load(buffer, needs, self.artifacts, weights)
