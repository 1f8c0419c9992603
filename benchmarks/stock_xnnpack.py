"""The stock XNNPACK flow, as ExecuTorch's documentation gives it, and inference latency."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from lowerdeck.runtime import StockExecutor

TARGETS = ("xnnpack-fp32", "xnnpack-int8")
_ROUNDS, _WARM_UP_ROUNDS = 300, 20


@dataclass
class StockProgram:
    buffer: bytes

    def run(self, *inputs: torch.Tensor) -> list[Any]:
        return StockExecutor(self.buffer).run("forward", inputs)


def lower(target: str, program: ExportedProgram, calibration: Sequence[Any]) -> StockProgram:
    if target == "xnnpack-int8":
        config = get_symmetric_quantization_config(is_per_channel=True)
        observed = prepare_pt2e(program.module(), XNNPACKQuantizer().set_global(config))
        with torch.no_grad():
            for inputs in calibration:
                observed(*inputs)
        program = torch.export.export(convert_pt2e(observed), program.example_inputs[0])
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    return StockProgram(edge.to_executorch().buffer)


def cost(target: str, lowered: Any) -> dict[str, float]:
    """Latency is XNNPACK's cost, and `race` measures it for both programs together."""
    return {}


def race(programs: Sequence[bytes], inputs: Sequence[torch.Tensor]) -> list[dict[str, float]]:
    """Median latencies of interleaved runs, so that all programs see the same machine."""
    loaded = [Runtime.get().load_program(pte) for pte in programs]
    methods = [program.load_method("forward") for program in loaded]
    times: list[list[float]] = [[] for _ in programs]
    for _ in range(_WARM_UP_ROUNDS + _ROUNDS):
        for method, samples in zip(methods, times, strict=True):
            start = time.perf_counter()
            method.execute(inputs)
            samples.append(time.perf_counter() - start)
    return [{"latency_ms": 1000 * statistics.median(t[_WARM_UP_ROUNDS:])} for t in times]
