"""How time grows with the graph, and memory with the weights: `python -m benchmarks.scale`."""

import functools
import gc
import statistics
import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

import lowerdeck
from benchmarks.forking import in_fork
from benchmarks.measure import timed, warm_up

_TARGET, _REPEATS, _GIB = "xnnpack-fp32", 3, 2**30


class Chain(nn.Module):
    """Five ops to a link. If `broken`, XNNPACK lacks the last of them."""

    def __init__(self, ops: int, broken: bool) -> None:
        super().__init__()
        self.layers, self.broken = nn.ModuleList(nn.Linear(8, 8) for _ in range(ops // 5)), broken

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = (layer(x).relu() + x).tanh()
            x = x.atan() if self.broken else x.t()
        return x


class Fan(nn.Module):
    """Branches that one `cat` joins. If `broken`, XNNPACK lacks the last op of each."""

    def __init__(self, width: int, broken: bool) -> None:
        super().__init__()
        self.layers, self.broken = nn.ModuleList(nn.Linear(8, 8) for _ in range(width)), broken

    def forward(self, x: Tensor) -> Tensor:
        ends = (layer(x) for layer in self.layers)
        return torch.cat([end.atan() if self.broken else end for end in ends], 1)


class Join(nn.Module):
    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, 1)


def _noise(count: int) -> tuple[Tensor, ...]:
    return tuple(torch.randn(8, 8) for _ in range(count))


# Each graph's smaller size, and what makes its model and inputs at a size.
_GRAPHS: dict[str, tuple[int, Callable[[int], tuple[nn.Module, tuple[Tensor, ...]]]]] = {
    "ops in a chain": (500, lambda n: (Chain(n, False), _noise(1))),
    "ops, with a partition for every five": (500, lambda n: (Chain(n, True), _noise(1))),
    "inputs of one cat": (100, lambda n: (Join(), _noise(n))),
    "branches into one cat": (100, lambda n: (Fan(n, False), _noise(1))),
    "branches that end on the host": (100, lambda n: (Fan(n, True), _noise(1))),
}


def _seconds(program: torch.export.ExportedProgram) -> float:
    """Of processor time, which other work on the machine disturbs least."""
    gc.collect()
    start = time.process_time()
    lowerdeck.lower(program, target=_TARGET, verify=False)
    return time.process_time() - start


def _median_seconds(graph: str, size: int) -> float:
    program = torch.export.export(*_GRAPHS[graph][1](size))
    return statistics.median(_seconds(program) for _ in range(_REPEATS))


def _peak_gib(external_weights: bool) -> float:
    model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(16)))
    program = torch.export.export(model, (torch.randn(1, 4096),))
    options = {"target": _TARGET, "external_weights": external_weights}
    return timed(functools.partial(lowerdeck.lower, program, **options))[2] / _GIB


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    warm_up(_TARGET, "unchecked")
    for graph, (size, _) in _GRAPHS.items():
        small, large = (in_fork(_median_seconds, graph, n) for n in (size, 10 * size))
        times = f"{small:.2f} s for {size}, {large:.2f} s for {10 * size}"
        print(f"{graph}: {times}, {large / small:.1f} times as long", flush=True)
    for name, external in (("in the .pte", False), ("in a .ptd", True)):
        peak = in_fork(_peak_gib, external)
        print(f"1 GiB of weights {name}: {peak:.2f} GiB on top of the model")


if __name__ == "__main__":
    main()
