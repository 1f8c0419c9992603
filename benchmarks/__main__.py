"""Prints a Markdown table for each target. Each cell is "stock / Lowerdeck"."""

import argparse
import importlib
import statistics
import warnings

import torch

from benchmarks.forking import in_fork
from benchmarks.measure import FLOWS, Flow, Result, measure, peer_of, warm_up
from benchmarks.models import MODELS, Workload, workload
from lowerdeck.cli.session import Output, session
from lowerdeck.errors import InputError
from lowerdeck.util import progress

_TARGETS = (
    *("xnnpack-fp32", "xnnpack-int8", "ethos-u55", "ethos-u85"),
    *("qnn-8a8w", "coreml-fp16", "cadence-int8", "cortex-m-int8", "openvino-fp32"),
)


def _median_run(target: str, work: Workload, flow: Flow, repeat: int) -> Result:
    runs = [in_fork(measure, target, work, flow) for _ in range(repeat)]
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def _figure(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "not run"
    return f"{value:,}" if isinstance(value, int) else f"{value:.{digits}f}"


def _compare(out: Output, target: str, names: list[str], repeat: int) -> None:
    if target == "cortex-m-int8":
        # It has models of its own, which fit a microcontroller.
        importlib.import_module("benchmarks.tiny").compare(out, repeat)
        return
    peer, ratios = peer_of(target), dict[str, list[float]]()
    if target not in peer.TARGETS:
        raise InputError(f"there is no stock flow to compare {target} with")
    warm_up(target, "stock")
    out.text(f"\n{target} (stock / Lowerdeck)\n")
    for name in names:
        work, others = workload(name), {}
        stock, ours, checked = (_median_run(target, work, flow, repeat) for flow in FLOWS)
        if hasattr(peer, "race"):
            theirs, mine, others = in_fork(peer.race, target, stock.pte, ours.pte, work)
            stock.cost, ours.cost = stock.cost | theirs, ours.cost | mine
        row = {
            "model": name,
            "lowering, s": f"{stock.seconds:.2f} / {ours.seconds:.3f}",
            "speed-up": f"{stock.seconds / ours.seconds:.1f}",
            "checked, s": f"{checked.seconds:.3f}",
            "checked speed-up": f"{stock.seconds / checked.seconds:.1f}",
            "peak MiB": f"{stock.peak_bytes >> 20} / {ours.peak_bytes >> 20}",
            "partitions": f"{stock.partitions} / {ours.partitions}",
            "kernel calls": f"{stock.host_calls} / {ours.host_calls}",
            "file, KiB": f"{len(stock.pte) >> 10} / {len(ours.pte) >> 10}",
            "dB to float": f"{_figure(stock.snr_db, 1)} / {_figure(ours.snr_db, 1)}",
        }
        for key, mine in ours.cost.items():
            theirs = stock.cost[key]
            row[key] = f"{_figure(theirs)} / {_figure(mine)}"
            if theirs and mine:
                row[key] += f" ({mine / theirs:.2f})"
                ratios.setdefault(f"{key}, ours over stock's", []).append(mine / theirs)
        row |= {key: _figure(value) for key, value in others.items()}
        ratios.setdefault("lowering speed-up", []).append(stock.seconds / ours.seconds)
        ratios.setdefault("the same with our check", []).append(stock.seconds / checked.seconds)
        if name == names[0]:
            out.text(f"| {' | '.join(row)} |\n|{'---|' * len(row)}")
        out.text(f"| {' | '.join(row.values())} |")
    out.text("")
    for key, values in ratios.items():
        out.text(f"geometric mean of {key}: {statistics.geometric_mean(values):.2f}")


def _compare_llm(out: Output) -> None:
    from benchmarks import llm  # Its imports are slow, and change the stock backends' state too.

    llm.compare(out)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("--target", action="append", help=f"default: {', '.join(_TARGETS)}")
    parser.add_argument("--model", action="append", choices=[*MODELS, "llm"], help="default: all")
    parser.add_argument("--repeat", type=int, default=1, help="lowerings to take the median of")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with session() as out, progress.hidden():
        names = [name for name in options.model or MODELS if name != "llm"]
        for target in options.target or _TARGETS if names else ():
            # The stock backends change one another's global state, so each gets its own process.
            in_fork(_compare, out, target, names, options.repeat)
        if "llm" in (options.model or ()) or not (options.model or options.target):
            in_fork(_compare_llm, out)


if __name__ == "__main__":
    main()
