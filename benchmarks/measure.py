"""Lowers one model one way. Each measurement gets a process of its own, so no cache is warm."""

import gc
import importlib
import os
import tempfile
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

import lowerdeck
from benchmarks.models import workload
from lowerdeck import exir, registry
from lowerdeck.compare import snr_db
from lowerdeck.pte import Pte


@dataclass
class Result:
    seconds: float
    pte: bytes
    partitions: int
    host_calls: int
    snr_db: float
    cost: dict[str, float] = field(default_factory=dict)


def peer_of(target: str) -> Any:
    """The module that knows the stock flow for a target, and how to cost a program on it."""
    return importlib.import_module(f"benchmarks.stock_{registry.backend_of(target).name}")


def measure(target: str, name: str, stock: bool) -> Result:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryFile() as chatter:
        os.dup2(chatter.fileno(), 1)
        os.dup2(chatter.fileno(), 2)
    peer = peer_of(target)

    def lower(program: torch.export.ExportedProgram, calibration: list[Any]) -> Any:
        if stock:
            return peer.lower(target, program, calibration)
        return lowerdeck.lower(program, target=target, calibration=calibration)

    # Both flows import some modules on first use. An unrelated tiny model gets that done.
    tiny = (torch.randn(1, 2, 4, 4),)
    warm_up = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Flatten(), nn.Linear(32, 2)).eval()
    lower(torch.export.export(warm_up, tiny), [tiny])

    work = workload(name)
    with torch.no_grad():
        expected = torch.cat([work.model(*inputs) for inputs in work.held_out])
    program = torch.export.export(work.model, work.example)
    gc.collect()
    start = time.perf_counter()
    lowered = lower(program, work.calibration)
    pte = lowered.buffer
    seconds = time.perf_counter() - start

    actual = torch.cat([lowered.run(*inputs)[0] for inputs in work.held_out])
    (plan,) = Pte(pte).plans.values()
    calls = [type(instruction.instr_args) for instruction in plan.chains[0].instructions]
    return Result(
        seconds,
        pte,
        calls.count(exir.schema.DelegateCall),
        calls.count(exir.schema.KernelCall),
        snr_db(actual, expected),
        peer.cost(target, lowered),
    )
