"""Prints a Markdown table for each target. Each cell is "stock / Lowerdeck"."""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.measure import Result, measure, peer_of
from benchmarks.models import MODELS, workload


def _alone(function: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _median_run(target: str, name: str, stock: bool, repeat: int) -> Result:
    runs = sorted(
        (_alone(measure, target, name, stock) for _ in range(repeat)), key=lambda r: r.seconds
    )
    return runs[len(runs) // 2]


def _compare(target: str, names: list[str], repeat: int) -> None:
    peer, ratios = peer_of(target), dict[str, list[float]]()
    print(f"\n{target} (stock / Lowerdeck)\n")
    for name in names:
        stock, ours = (_median_run(target, name, flag, repeat) for flag in (True, False))
        if hasattr(peer, "race"):
            raced = _alone(peer.race, [stock.pte, ours.pte], workload(name).example)
            stock.cost, ours.cost = stock.cost | raced[0], ours.cost | raced[1]
        row = {
            "model": name,
            "lowering, s": f"{stock.seconds:.2f} / {ours.seconds:.3f}",
            "speed-up": f"{stock.seconds / ours.seconds:.1f}",
            "partitions": f"{stock.partitions} / {ours.partitions}",
            "host calls": f"{stock.host_calls} / {ours.host_calls}",
            "file, KiB": f"{len(stock.pte) // 1024} / {len(ours.pte) // 1024}",
            "dB to float": f"{stock.snr_db:.1f} / {ours.snr_db:.1f}",
        }
        for key, mine in ours.cost.items():
            theirs = stock.cost[key]
            row[key] = " / ".join(
                f"{v:,}" if isinstance(v, int) else f"{v:.3f}" for v in (theirs, mine)
            )
            if theirs and mine:
                row[key] += f" ({mine / theirs:.2f})"
                ratios.setdefault(f"{key}, ours over stock's", []).append(mine / theirs)
        ratios.setdefault("lowering speed-up", []).append(stock.seconds / ours.seconds)
        if name == names[0]:
            print(f"| {' | '.join(row)} |\n|{'---|' * len(row)}")
        print(f"| {' | '.join(row.values())} |", flush=True)
    print()
    for key, values in ratios.items():
        print(f"geometric mean of {key}: {statistics.geometric_mean(values):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("--target", action="append", help="default: xnnpack-fp32 and xnnpack-int8")
    parser.add_argument("--model", action="append", choices=list(MODELS), help="default: all five")
    parser.add_argument("--repeat", type=int, default=1, help="lowerings to take the median of")
    options = parser.parse_args()
    for target in options.target or ["xnnpack-fp32", "xnnpack-int8"]:
        if target not in peer_of(target).TARGETS:
            parser.error(f"there is no stock flow to compare {target} with")
        _compare(target, options.model or list(MODELS), options.repeat)


if __name__ == "__main__":
    main()
