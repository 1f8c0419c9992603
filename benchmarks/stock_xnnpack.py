"""The stock XNNPACK flow, as ExecuTorch's documentation gives it, and inference latency."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from benchmarks.models import Workload
from lowerdeck.execute.stock import StockExecutor

TARGETS = ("xnnpack-fp32", "xnnpack-int8")
_ROUNDS, _WARM_UP_ROUNDS = 150, 10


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


def race(target: str, stock: bytes, ours: bytes, work: Workload) -> list[dict[str, float]]:
    """Latencies of the two programs, and of the float model on other runtimes, on one thread."""
    portable_lib._unsafe_reset_threadpool(1)
    loaded = [Runtime.get().load_program(pte) for pte in (stock, ours)]
    runs = [functools.partial(p.load_method("forward").execute, work.example) for p in loaded]
    theirs, mine = ({"latency, ms": ms} for ms in medians(runs))
    if target != "xnnpack-fp32":
        return [theirs, mine, {}]
    with torch.no_grad():
        others = medians([_onnx_runtime(work), functools.partial(work.model, *work.example)])
    return [theirs, mine, dict(zip(("ONNX Runtime, ms", "eager, ms"), others, strict=True))]


def _onnx_runtime(work: Workload) -> Callable[[], Any]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    model = torch.onnx.export(work.model, work.example).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: work.example[0].numpy()}
    return functools.partial(session.run, None, feed)


def medians(
    runs: Sequence[Callable[[], Any]],
    rounds: int = _ROUNDS,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Milliseconds. The runs are interleaved, so that all see the same machine."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(_WARM_UP_ROUNDS + rounds):
        for run, samples in zip(runs, times, strict=True):
            start = clock()
            run()
            samples.append(clock() - start)
    return [1000 * statistics.median(samples[_WARM_UP_ROUNDS:]) for samples in times]
