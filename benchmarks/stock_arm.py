"""The stock Ethos-U flow, as ExecuTorch's documentation gives it, and Vela's estimates for it."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from lowerdeck.execute import loading
from lowerdeck.pte import Pte
from lowerdeck_arm import ArmTarget
from lowerdeck_arm.vela import read_summary

_ACCELERATORS = {"ethos-u55": "ethos-u55-128", "ethos-u85": "ethos-u85-256"}
TARGETS = tuple(_ACCELERATORS)


@dataclass
class StockProgram:
    buffer: bytes
    artifacts: dict[str, bytes]  # the intermediates that the stock flow dumps

    def run(self, *inputs: torch.Tensor) -> list[Any]:
        executor = loading.load(self.buffer, Pte(self.buffer).delegates, self.artifacts)
        return executor.run("forward", inputs)


def lower(target: str, program: ExportedProgram, calibration: Sequence[Any]) -> StockProgram:
    with tempfile.TemporaryDirectory() as folder:
        spec = EthosUCompileSpec(_ACCELERATORS[target]).dump_intermediate_artifacts_to(folder)
        quantizer = EthosUQuantizer(spec)
        quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True))
        observed = prepare_pt2e(program.module(check_guards=False), quantizer)
        with torch.no_grad():
            for inputs in calibration:
                observed(*inputs)
        edge = to_edge_transform_and_lower(
            torch.export.export(convert_pt2e(observed), program.example_inputs[0]),
            partitioner=[EthosUPartitioner(spec)],
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
        pte = edge.to_executorch(ExecutorchBackendConfig(extract_delegate_segments=False))
        return StockProgram(pte.buffer, loading.read_artifacts(Path(folder)))


def cost(target: str, lowered: Any) -> dict[str, int]:
    if not isinstance(lowered, StockProgram):
        # The report's RAM is all that the firmware needs, and stock's figure is Vela's alone.
        delegates = list(lowered._methods["forward"].plan.delegates.values())
        return ArmTarget(target).total_cost(delegates)
    # Each partition overwrites the summary, so it is the whole program's only if there is one.
    (summary,) = (data for name, data in lowered.artifacts.items() if "_summary_" in name)
    return read_summary(summary.decode())
