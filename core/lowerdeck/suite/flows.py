"""A flow is a way to lower and run a case, with the tolerance that its results are held to."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

import lowerdeck
from lowerdeck import registry
from lowerdeck.errors import LoweringError
from lowerdeck.execute import loading, stock
from lowerdeck.frontend.export import export, saved_and_loaded
from lowerdeck.ir.evaluate import private_copy
from lowerdeck.partitioner import Partitioner
from lowerdeck.pte import Pte, is_built_in, kernel_name, schema
from lowerdeck.suite.cases import Sample, SavedSample
from lowerdeck.suite.reach import reachable_db
from lowerdeck.suite.results import ExpectedFailure, Outcome
from lowerdeck.target import Target
from lowerdeck.util import compare
from lowerdeck.util.stopwatch import Stopwatch

# Enough to tell a quantized result from a wrong one, however hard the case is to quantize.
QUANTIZED_DB = 10.0
# For `TargetFlow.margin_db`. A backend that computes an op in pieces rounds more often than the
# estimate does, which costs up to 7 dB, and `verify` allows a program 3 dB below its reference.
MARGIN_DB = 10.0
# These stop in ExecuTorch's own steps around a partitioner, as they do in the `portable` flow.
_BEYOND_THE_STOCK_FLOW = tuple(
    ExpectedFailure(f"field/{case}", Outcome.LOWER_FAILED, reason)
    for reason, cases in {
        "torch.export alone fixes a recurrent layer's length": ["lstm_of_any_length"],
        "to_edge fails on an input that is written with a result that has a gradient": [
            "cache_as_input"
        ],
        "to_edge takes no complex arithmetic": ["rotary_as_complex", "log_mel", "power_spectrum"],
        "to_edge takes no repeat_interleave, which is not core ATen": ["repeated_by_duration"],
        "ExecuTorch has no bound for what nms keeps, and no kernel": ["detector_with_nms"],
    }.items()
    for case in cases
)
_NOT_CORE_ATEN = (
    *("camera_matrix_inverse", "eager_qat_fake_quantize", "flex_attention_softcap"),
    *("moe_grouped_mm", "sampling_head", "snake_decoder_with_noise"),
)
_BEYOND_THE_STOCK_FLOW += (
    *(
        ExpectedFailure(f"block/{case}", Outcome.LOWER_FAILED, "to_edge takes only core ATen")
        for case in _NOT_CORE_ATEN
    ),
    ExpectedFailure(
        "block/moe_token_dispatch", Outcome.CRASH, "the host cannot add no rows to a tensor"
    ),
)


class MissingKernels(Exception):
    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(f"the runtime lacks {', '.join(names)}")


@dataclass
class Trial:
    """What came of lowering and running one sample."""

    outputs: list[Any] | None  # None if nothing here can run it
    partitions: int
    host_ops: list[str]
    repairs: list[str] = field(default_factory=list)
    figures: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Flow(ABC):
    name: str
    # The least signal-to-noise ratio against eager PyTorch, for every float output.
    tolerance_db: float = compare.FP32_DB
    # Integer outputs and infinities may then differ from the float model's.
    quantized: bool = False
    expected_failures: Sequence[ExpectedFailure] = ()
    # Random programs cannot be listed. With this, a clear refusal of one is expected.
    refuses_random_programs: bool = False
    timeout: float = 120.0

    def load(self) -> str:
        """Import what the flow needs, or raise. Returns the name of what executes its programs."""
        return Target.executor

    def needed_db(self, sample: Sample, outputs: int) -> list[float]:
        """The least signal-to-noise ratio for each of this sample's outputs."""
        return [self.tolerance_db] * outputs

    @abstractmethod
    def run(self, sample: Sample) -> Trial:
        """Lower and execute. Lowerdeck's errors and `MissingKernels` decide the outcome."""


@dataclass(frozen=True, kw_only=True)
class TargetFlow(Flow):
    """One of Lowerdeck's targets. By default it is the one with the flow's name."""

    target: Callable[[], Target] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # more arguments for `lowerdeck.lower`
    # Raises each output's bar to this far below what it can reach in the target's number formats.
    margin_db: float | None = None

    def _target(self) -> Target:
        return self.target() if self.target else registry.make_target(self.name)

    def load(self) -> str:
        return self._target().executor

    def needed_db(self, sample: Sample, outputs: int) -> list[float]:
        if self.margin_db is None:
            return super().needed_db(sample, outputs)
        program = torch.export.export(sample.model, sample.inputs)
        schemes = self._target().schemes
        reached = reachable_db(program, pytree.tree_leaves(sample.inputs), schemes)
        # Any op may be left in float, so no more is asked than float is held to.
        most = min(compare.FP32_DB, *(scheme.needed_db for scheme in schemes))
        return [max(self.tolerance_db, min(db - self.margin_db, most)) for db in reached]

    def lower(self, sample: Sample) -> "lowerdeck.Lowered":
        target = self._target()
        shapes = sample.dynamic_shapes if target.dynamic_shapes else None
        model: Any = sample.model
        if isinstance(sample, SavedSample):
            model = saved_and_loaded(export(model, sample.inputs, None, shapes))
        return lowerdeck.lower(
            model,
            sample.inputs,
            target,
            dynamic_shapes=shapes if model is sample.model else None,
            calibration=[sample.inputs],
            # Untrained weights take any accuracy: the flow's own tolerance judges them.
            **{"repair": True, "min_snr_db": -math.inf, **self.options},
        )

    def execute(self, lowered: "lowerdeck.Lowered", sample: Sample) -> list[Any]:
        return lowered.run(*pytree.tree_map(private_copy, sample.inputs))

    def run(self, sample: Sample) -> Trial:
        lowered = self.lower(sample)
        host_ops = [fallback.op for fallback in lowered.report.fallbacks]
        outputs, repairs = self.execute(lowered, sample), list(map(str, lowered.report.repairs))
        report = lowered.report
        figures = {"bytes": report.bytes, "arena_bytes": sum(report.arena_bytes), **report.cost}
        return Trial(outputs, len(report.partitions), host_ops, repairs, figures)


@dataclass(frozen=True, kw_only=True)
class PartitionerFlow(Flow):
    """A stock ExecuTorch flow. With no partitioner, everything runs on the portable kernels."""

    partitioner: Callable[[], Any] | None = None
    quantizer: Callable[[], Any] | None = None
    delegate: str | None = None  # the id that the runtime must have registered
    runs: bool = True  # or else its programs are only lowered

    def load(self) -> str:
        for factory in filter(None, (self.partitioner, self.quantizer)):
            factory()
        if not self.runs:
            return "nothing"
        if self.delegate and self.delegate not in stock.stock_delegates():
            raise LoweringError(f"this build of the ExecuTorch runtime has no {self.delegate}")
        return super().load()

    def run(self, sample: Sample) -> Trial:
        from executorch.exir import to_edge_transform_and_lower
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        def exported(model: torch.nn.Module) -> torch.export.ExportedProgram:
            return torch.export.export(model, sample.inputs, dynamic_shapes=sample.dynamic_shapes)

        stage = Stopwatch().stage
        with stage("export"):
            program = exported(sample.model)
        if self.quantizer:
            with stage("quantize"):
                observed = prepare_pt2e(program.module(), self.quantizer())
                observed(*pytree.tree_map(private_copy, sample.inputs))
                program = exported(convert_pt2e(observed))
        with stage("lower"):
            partitioners = [self.partitioner()] if self.partitioner else []
            pte = Pte(
                to_edge_transform_and_lower(program, partitioner=partitioners)
                .to_executorch()
                .buffer
            )
        plan = pte.plans["forward"]
        calls = [instruction.instr_args for instruction in plan.chains[0].instructions]
        names = [
            kernel_name(plan.operators[c.op_index])
            for c in calls
            if isinstance(c, schema.KernelCall)
        ]
        host_ops = [n for n in names if not is_built_in(n) and "quantize_per_tensor" not in n]
        figures = {"bytes": len(pte.data), "arena_bytes": sum(plan.non_const_buffer_sizes)}
        # The runtime returns the inputs that a model writes to first.
        first = len(plan.outputs) - len(program.graph_signature.user_outputs)
        returned = _executed(pte, sample)[first:] if self.runs else None
        return Trial(returned, len(plan.delegates), host_ops, figures=figures)


def _executed(pte: Pte, sample: Sample) -> list[Any]:
    if missing := sorted(set(pte.kernels) - stock.stock_kernels()):
        raise MissingKernels(missing)
    inputs = pte.fitted_inputs("forward", pytree.tree_leaves(sample.inputs), "the case")
    return loading.load(pte.data, pte.delegates, {}).run("forward", inputs)


@dataclass(frozen=True, kw_only=True)
class OwnPartitionerFlow(PartitionerFlow):
    """The stock flow, with the `Partitioner` of one of Lowerdeck's float targets."""

    target: str
    expected_failures: Sequence[ExpectedFailure] = _BEYOND_THE_STOCK_FLOW

    def __post_init__(self) -> None:
        object.__setattr__(self, "partitioner", lambda: Partitioner(self.target))

    def load(self) -> str:
        return registry.make_target(self.target).executor
