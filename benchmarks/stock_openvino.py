"""The stock OpenVINO flow, in float, and inference latency."""

import functools
from collections.abc import Sequence
from typing import Any

from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch.export import ExportedProgram

from benchmarks.models import Workload
from benchmarks.stock_xnnpack import StockProgram, medians
from lowerdeck_openvino.flows import stock_partitioner

TARGETS = ("openvino-fp32",)


def lower(target: str, program: ExportedProgram, calibration: Sequence[Any]) -> StockProgram:
    edge = to_edge_transform_and_lower(program, partitioner=[stock_partitioner()])
    return StockProgram(edge.to_executorch().buffer)


def cost(target: str, lowered: Any) -> dict[str, float]:
    """Latency is OpenVINO's cost, and `race` measures it for both programs together."""
    return {}


def race(target: str, stock: bytes, ours: bytes, work: Workload) -> list[dict[str, float]]:
    loaded = [Runtime.get().load_program(pte) for pte in (stock, ours)]
    runs = [functools.partial(p.load_method("forward").execute, work.example) for p in loaded]
    return [*({"latency, ms": ms} for ms in medians(runs)), {}]
