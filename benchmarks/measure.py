"""Lowers one model one way. Each measurement gets a process of its own, so no cache is warm."""

import gc
import importlib
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import nn

import lowerdeck
from benchmarks.models import Workload
from lowerdeck import registry
from lowerdeck.pte import Pte, is_built_in, kernel_name, schema
from lowerdeck.util.compare import snr_db

# ExecuTorch's own, and ours without and with its check.
Flow = Literal["stock", "unchecked", "checked"]
FLOWS: tuple[Flow, ...] = get_args(Flow)


@dataclass
class Result:
    seconds: float
    peak_bytes: int
    pte: bytes
    partitions: int
    host_calls: int
    snr_db: float | None
    cost: dict[str, float] = field(default_factory=dict)


def peer_of(target: str) -> Any:
    """The module that knows the stock flow for a target, and how to cost a program on it."""
    return importlib.import_module(f"benchmarks.stock_{registry.backend_of(target).name}")


def _lower(target: str, flow: Flow, program: Any, calibration: list[Any]) -> Any:
    if flow == "stock":
        return peer_of(target).lower(target, program, calibration)
    # The weights are untrained, so any accuracy is taken.
    options = {"calibration": calibration, "min_snr_db": -math.inf, "verify": flow == "checked"}
    return lowerdeck.lower(program, target=target, **options)


def warm_up(target: str, flow: Flow) -> None:
    """Both flows import some modules on first use. An unrelated tiny model gets that done."""
    tiny = (torch.randn(1, 2, 4, 4),)
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Flatten(), nn.Linear(32, 2)).eval()
    _lower(target, flow, torch.export.export(model, tiny), [tiny])


def timed(work: Callable[[], Any]) -> tuple[Any, float, int]:
    """The result, the seconds, and how far memory rose in this process and in its workers."""
    gc.collect()
    processes = [Path("/proc/self")]
    for children in Path("/proc/self/task").glob("*/children"):
        processes += [Path("/proc", child) for child in children.read_text().split()]
    for process in processes:
        (process / "clear_refs").write_text("5")  # starts the peak again
    before, start = _memory(processes, "VmRSS"), time.perf_counter()
    result = work()
    return result, time.perf_counter() - start, _memory(processes, "VmHWM") - before


def _memory(processes: list[Path], figure: str) -> int:
    status = "".join((process / "status").read_text() for process in processes)
    return 1024 * sum(map(int, re.findall(rf"{figure}:\s+(\d+)", status)))


def measure(target: str, work: Workload, flow: Flow) -> Result:
    if flow != "stock":
        warm_up(target, flow)  # A forked process has to start its own workers.
    with torch.no_grad():
        expected = torch.cat([work.model(*inputs) for inputs in work.held_out])
    program = torch.export.export(work.model, work.example)
    lowered, seconds, peak = timed(lambda: _lower(target, flow, program, work.calibration))
    try:
        ratio = snr_db(torch.cat([lowered.run(*inputs)[0] for inputs in work.held_out]), expected)
    except lowerdeck.LowerdeckError:
        if flow != "stock":
            raise
        ratio = None  # The stock program calls something that nothing here can run.
    (plan,) = Pte(lowered.buffer).plans.values()
    calls = [instruction.instr_args for instruction in plan.chains[0].instructions]
    kernels = [
        kernel_name(plan.operators[call.op_index])
        for call in calls
        if isinstance(call, schema.KernelCall)
    ]
    return Result(
        seconds,
        peak,
        lowered.buffer,
        sum(isinstance(call, schema.DelegateCall) for call in calls),
        sum(not is_built_in(name) for name in kernels),
        ratio,
        peer_of(target).cost(target, lowered),
    )
