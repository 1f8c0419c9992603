"""The table for `cortex-m-int8`: the MLPerf Tiny models, against the stock flow on CMSIS-NN."""

import gc
import math
import statistics
import time
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

import lowerdeck
from benchmarks import stock_cortex_m as stock
from benchmarks.forking import in_fork
from benchmarks.measure import FLOWS, Flow
from benchmarks.models import Workload
from benchmarks.tiny_models import TINY_MODELS, tiny_workload
from lowerdeck.cli.session import Output
from lowerdeck.execute import loading
from lowerdeck.pte import Pte
from lowerdeck.util.compare import snr_db
from lowerdeck_arm.runner.corstone import CorstoneRunner
from lowerdeck_cadence.runner.xtensa import XtensaRunner
from lowerdeck_cortex_m.runner.mps2 import Mps2Runner

TARGET = "cortex-m-int8"
_TIMED_BATCHES = 4  # as for the other targets


def _lower(work: Workload, flow: Flow, batches: int | None = None) -> tuple[bytes, float]:
    is_stock, checks = flow == "stock", flow == "checked"
    example = stock.channels_last(work.example) if is_stock else work.example
    program, calibration = torch.export.export(work.model, example), work.calibration[:batches]
    gc.collect()
    start = time.process_time()
    if is_stock:
        pte = stock.lower(program, calibration)
    else:
        # The weights are untrained, so any accuracy is taken.
        options = {"calibration": calibration, "min_snr_db": -math.inf, "verify": checks}
        pte = lowerdeck.lower(program, None, TARGET, **options).buffer
    return pte, time.process_time() - start


def _warm_up() -> None:
    """Both flows import some modules on first use. An unrelated tiny model gets that done."""
    layers = (
        torch.nn.Conv2d(2, 2, 1),
        torch.nn.AvgPool2d(4),
        torch.nn.Flatten(),
        torch.nn.Linear(2, 2),
    )
    inputs = (torch.randn(1, 2, 4, 4),)
    for flow in FLOWS:
        _lower(Workload(torch.nn.Sequential(*layers).eval(), inputs, [inputs], []), flow)


def _instructions(runner: Any, pte: bytes, work: Workload) -> int:
    """Of every op but the conversions from and to float, which CMSIS-NN does not have."""
    figures = runner(profile=True).run(Pte(pte), {}, "forward", work.example).figures
    edges = sum(count for step, count in figures.items() if "quantize_per_tensor" in step)
    return figures["instructions"] - edges


def _db(pte: bytes, work: Workload) -> float:
    executor = loading.load(pte, Pte(pte).needs, {})
    actual = torch.cat([executor.run("forward", inputs)[0] for inputs in work.held_out])
    return snr_db(actual, torch.cat([work.model(*inputs) for inputs in work.held_out]).detach())


def _row(name: str, repeat: int) -> tuple[dict[str, str], float, float]:
    work = tiny_workload(name)
    with FlopCounterMode(display=False) as counter:
        work.model(*work.example)
    products = counter.get_total_flops() // 2
    slow, fast, checked = (
        statistics.median(in_fork(_lower, work, flow, _TIMED_BATCHES)[1] for _ in range(repeat))
        for flow in FLOWS
    )
    theirs, ours = (_lower(work, flow)[0] for flow in FLOWS[:2])
    cmsis, helium = (
        _instructions(stock.CmsisRunner, theirs, work),
        _instructions(CorstoneRunner, ours, work),
    )
    cadence = lowerdeck.lower(
        work.model, work.example, "cadence-int8", calibration=work.calibration, min_snr_db=-math.inf
    )
    xtensa = _instructions(XtensaRunner, cadence.buffer, work)
    arenas = (sum(Pte(pte).plans["forward"].non_const_buffer_sizes) for pte in (theirs, ours))
    row = {
        "model": name,
        "lowering, s": f"{slow:.2f} / {fast:.3f}",
        "speed-up": f"{slow / fast:.1f}",
        "checked, s": f"{checked:.3f}",
        "file, KiB": f"{len(theirs) >> 10} / {len(ours) >> 10}",
        "arena, bytes": " / ".join(f"{size:,}" for size in arenas),
        "dB to float": f"{_db(theirs, work):.1f} / {_db(ours, work):.1f}",
        "M55 instructions": f"{cmsis:,} / {helium:,} ({helium / cmsis:.2f})",
        "M4, per multiply-add": f"{_instructions(Mps2Runner, ours, work) / products:.2f}",
        "Xtensa, per multiply-add": f"{xtensa / products:.2f}",
    }
    return row, helium / cmsis, slow / fast


def compare(out: Output, repeat: int) -> None:
    _warm_up()
    out.text(f"\n{TARGET} (stock on CMSIS-NN / Lowerdeck)\n")
    ratios, speed_ups = [], []
    for name in TINY_MODELS:
        row, ratio, speed_up = _row(name, repeat)
        if not ratios:
            out.text(f"| {' | '.join(row)} |\n|{'---|' * len(row)}")
        out.text(f"| {' | '.join(row.values())} |")
        ratios.append(ratio)
        speed_ups.append(speed_up)
    for what, values in (
        ("instructions, ours over CMSIS-NN's", ratios),
        ("lowering speed-up", speed_ups),
    ):
        out.text(f"\ngeometric mean of {what}: {statistics.geometric_mean(values):.2f}")
