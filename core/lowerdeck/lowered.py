"""The result of lowering."""

import functools
import os
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from lowerdeck import execution, exir, files, placement
from lowerdeck.errors import InputError, VerificationError
from lowerdeck.ir import ops
from lowerdeck.ir.nodes import aten, op_name
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.program import user_inputs
from lowerdeck.pipeline import Pipeline, Plan
from lowerdeck.pte import Pte, choose_method
from lowerdeck.report import Check, Fallback, IntegerTensor, PartitionSummary, Report, Substitution
from lowerdeck.runtime import Executor
from lowerdeck.signature import flatten_inputs, zero_inputs
from lowerdeck.subgraphs import real_subgraph
from lowerdeck.target import Partition, Target
from lowerdeck.verify import POOR_QUANTIZATION_DB, Verifier

_LAYERS = (aten.convolution.default, aten.linear.default)


@dataclass
class LoweredMethod:
    source: ExportedProgram
    example: list[Any] | None
    pipeline: Pipeline
    plan: Plan

    @property
    def trial_inputs(self) -> list[Any]:
        return zero_inputs(self.source) if self.example is None else self.example

    def as_stored(self, inputs: Sequence[Any]) -> list[Any]:
        """Copies of the inputs, in the memory layouts that the program reads."""
        stored = []
        for node, value in zip(user_inputs(self.plan.editor.program), inputs, strict=True):
            if isinstance(value, torch.Tensor):
                nhwc = any(user.target is ops.AS_STORED for user in node.users)
                layout = torch.channels_last if nhwc else torch.contiguous_format
                value = value.detach().clone(memory_format=layout)
            stored.append(value)
        return self.plan.boundary.quantized(stored)

    def run(self, executor: Executor, inputs: Sequence[Any]) -> list[Any]:
        outputs = executor.run(self.pipeline.method, self.as_stored(inputs))
        # The runtime returns the inputs that the model writes to before the model's own outputs.
        specs = self.plan.editor.program.graph_signature.output_specs
        count = sum(spec.kind == OutputKind.USER_OUTPUT for spec in specs)
        return self.plan.boundary.dequantized(outputs[len(outputs) - count :])


class Lowered:
    """An ExecuTorch program, with the means to run, check and save it."""

    def __init__(
        self,
        target: Target,
        methods: dict[str, LoweredMethod],
        buffer: bytes,
        seconds: dict[str, float],
    ) -> None:
        self._target, self._methods, self._seconds = target, methods, seconds
        self._delegates = [d for method in methods.values() for d in method.plan.delegates.values()]
        self.buffer = buffer
        self.artifacts = {name: data for d in self._delegates for name, data in d.artifacts.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the .pte, and any artifacts beside it. A failure leaves an existing .pte as it was."""
        execution.save_artifacts(execution.artifacts_folder(Path(path)), self.artifacts)
        files.write_whole(path, self.buffer)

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
        self.report.verification, self._seconds["verify"] = checks, time.perf_counter() - start
        for check in checks:
            self._conclude(check)
        return checks

    def _conclude(self, check: Check) -> None:
        for index, output in enumerate(check.outputs):
            if output.problem:
                raise VerificationError(f"output {index} of {check.method} {output.problem}")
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

    def _load(self) -> Executor:
        return execution.load(self.buffer, [d.backend_id for d in self._delegates], self.artifacts)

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

    @functools.cached_property
    def report(self) -> Report:
        plans = {name: method.plan for name, method in self._methods.items()}
        told = (method.pipeline.calibration.warning for method in self._methods.values())
        return Report(
            target=self._target.name,
            options=self._target.options(),
            executor=self._target.executor,
            bytes=len(self.buffer),
            partitions=[summary for plan in plans.values() for summary in _partitions(plan)],
            fallbacks=[f for name, plan in plans.items() for f in _fallbacks(name, plan)],
            substitutions=[s for n, plan in plans.items() for s in _substitutions(n, plan)],
            integer_io=[e for name, plan in plans.items() for e in _integer_io(name, plan)],
            kernels=Pte(self.buffer).kernels,
            seconds=self._seconds,
            cost=self._target.total_cost(self._delegates),
            warnings=list(dict.fromkeys(filter(None, told))),
        )


def _partitions(plan: Plan) -> list[PartitionSummary]:
    summaries = []
    for position, delegate in plan.delegates.items():
        part = plan.steps[position]
        assert isinstance(part, Partition)
        counts = dict(Counter(op_name(op.target) for op in part.ops))
        size = len(delegate.blob) + sum(map(len, delegate.named_data.values()))
        summaries.append(
            PartitionSummary(
                part.method, delegate.backend_id, counts, len(part.inputs), len(part.outputs), size
            )
        )
    return summaries


def _integer_io(method: str, plan: Plan) -> list[IntegerTensor]:
    return [
        IntegerTensor(
            method, side, index, str(grid.dtype).removeprefix("torch."), grid.scale, grid.zero_point
        )
        for side, grids in (("input", plan.boundary.inputs), ("output", plan.boundary.outputs))
        for index, grid in grids.items()
    ]


def _fallbacks(method: str, plan: Plan) -> list[Fallback]:
    """Conversions at a partition's edges are not the model's ops, so they are not listed."""
    reasons = {}
    for step in plan.steps:
        if (
            isinstance(step, Node)
            and placement.is_op(step)
            and step.target not in placement.CONVERSIONS
        ):
            reasons.setdefault(origin_of(step), placement.host_reason(step))
    return [Fallback(o.op, reason, o.source, o.module, method) for o, reason in reasons.items()]


def _substitutions(method: str, plan: Plan) -> list[Substitution]:
    layers = {
        op.origin: op.scheme.name
        for step in plan.steps
        if isinstance(step, Partition)
        for op in step.ops
        if op.target in _LAYERS and set(op.origin.passed_over) - {op.scheme.name}
    }
    return [
        Substitution(o.op, name, next(iter(o.passed_over.values())), o.source, o.module, method)
        for o, name in layers.items()
    ]
