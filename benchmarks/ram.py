"""RAM against instructions or cycles for MobileNetV2 under `max_sram`, as firmware in QEMU.

python -m benchmarks.ram [--plot FILE]
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import torchvision

import lowerdeck
from lowerdeck import registry
from lowerdeck.pte import Pte

KIB = 1024
# The width, the picture's side, the target, and the budgets.
_ROWS = (
    (1.0, 224, "cortex-m-int8", (320 * KIB,)),
    (0.35, 160, "cortex-m-int8", tuple(n * KIB for n in (256, 192, 160, 128, 112))),
    (0.35, 160, "cadence-int8", (128 * KIB,)),
    (1.0, 224, "ethos-u55", (384 * KIB,)),
)
_PLOTTED = 1


def _measured(program: Any, x: torch.Tensor, name: str, budget: int | None) -> tuple[Any, ...]:
    """The firmware's RAM and flash, the instructions or the NPU's cycles, and the outputs."""
    target = registry.make_target(name, integer_io=True, max_sram=budget)
    lowered = lowerdeck.lower(program, target=target, calibration="example", verify=False)
    runner, pte, grid = target.firmware_runner(), Pte(lowered.buffer), lowered.report.integer_io[0]
    stored = (x / grid.scale + grid.zero_point).round().clamp(-128, 127).to(torch.int8)
    with tempfile.TemporaryDirectory() as folder:
        sizes = runner.build(pte, lowered.artifacts, Path(folder)).sizes
        with runner.boot(pte, lowered.artifacts, Path(folder)) as board:
            (output,) = board.run("forward", [stored])
    if sizes["arena"] != lowered.report.cost["sram_bytes"]:
        raise SystemExit(f"the report and the manifest disagree: {lowered.report.cost}, {sizes}")
    work = lowered.report.cost.get("cycles", board.instructions)
    return sizes["arena"], sizes["flash"], work, output


def _seeded(width: float, x: torch.Tensor) -> torch.nn.Module:
    """With its first statistics, an untrained network's outputs are nearly constant."""
    model = torchvision.models.mobilenet_v2(width_mult=width, dropout=0)
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.momentum = None
    model(x)
    return model.eval()


def _plot(points: list[tuple[int, int]], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6, 3), layout="constrained")
    axes.plot([ram / KIB for ram, _ in points], [work / 1e6 for _, work in points], "o-")
    axes.set(xlabel="RAM, KiB", ylabel="million instructions", xlim=(0, None))
    axes.set_ylim(0, math.ceil(max(work for _, work in points) / 1e6 * 1.2))
    axes.set_title("MobileNetV2 0.35 at 160 px, on a Cortex-M55 in QEMU")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--row", type=int, action="append")
    given = parser.parse_args()
    print("| MobileNetV2 | target | `max_sram` | RAM | flash | instructions or cycles |")
    print("|---|---|---|---|---|---|")
    for row in given.row or range(len(_ROWS)):
        width, side, name, budgets = _ROWS[row]
        torch.manual_seed(0)
        x = torch.randn(1, 3, side, side)
        program = torch.export.export(_seeded(width, x), (x,))
        found = {each: _measured(program, x, name, each) for each in (None, *budgets)}
        for budget, (ram, flash, work, output) in found.items():
            if not torch.equal(output, found[None][3]):
                raise SystemExit(f"the outputs differ on {name} with a budget of {budget}")
            cells = f"{width} at {side} px", f"`{name}`", f"{budget // KIB}K" if budget else "none"
            figures = f"{ram:,} | {flash:,} | {work:,} ({work / found[None][2]:.2f})"
            print(f"| {' | '.join(cells)} | {figures} |", flush=True)
        if given.plot and row == _PLOTTED:
            _plot([(ram, work) for ram, _, work, _ in found.values()], given.plot)


if __name__ == "__main__":
    main()
