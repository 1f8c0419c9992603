"""The stock Cadence flow, and what each program costs on Lowerdeck's kernels and Xtensa runner."""

import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import typing_extensions
from torch.export import ExportedProgram
from torchao.quantization.pt2e import allow_exported_model_train_eval

from benchmarks.models import Workload
from lowerdeck.execute import loading
from lowerdeck.pte import Pte
from lowerdeck_cadence.runner.xtensa import XtensaRunner

# The stock compiler is written for Python 3.12.
vars(typing).setdefault("override", typing_extensions.override)

from executorch.backends.cadence.aot import compiler  # noqa: E402

TARGETS = ("cadence-int8",)
# Larger models take QEMU minutes.
_MOST_EMULATED_BYTES = 2**18


@dataclass
class StockProgram:
    buffer: bytes

    def run(self, *inputs: torch.Tensor) -> list[Any]:
        return loading.load(self.buffer, ["cadence"], {}).run("forward", inputs)


def lower(target: str, program: ExportedProgram, calibration: Sequence[Any]) -> StockProgram:
    # It takes only a module, which it exports again.
    module = allow_exported_model_train_eval(program.module(check_guards=False))
    example = program.example_inputs[0]
    quantized = compiler.quantize_pt2(module, example, calibration_data=list(calibration))
    return StockProgram(compiler._lower_ep_to_cadence_gen_etrecord(quantized).buffer)


def cost(target: str, lowered: Any) -> dict[str, int]:
    (plan,) = Pte(lowered.buffer).plans.values()
    return {"arena_bytes": sum(plan.non_const_buffer_sizes)}


def race(target: str, stock: bytes, ours: bytes, work: Workload) -> list[dict[str, Any]]:
    def instructions(pte: bytes) -> float | None:
        if len(ours) > _MOST_EMULATED_BYTES:
            return None
        return XtensaRunner().run(Pte(pte), {}, "forward", work.example).figures["instructions"]

    return [{"instructions": instructions(stock)}, {"instructions": instructions(ours)}, {}]
