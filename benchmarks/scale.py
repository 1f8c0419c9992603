"""How time grows with the graph, and memory with the weights: `python -m benchmarks.scale`."""

import functools
import warnings

import torch
from torch import Tensor, nn

import lowerdeck
from benchmarks.forking import in_fork
from benchmarks.measure import timed, warm_up

_TARGET, _SIZES, _GIB = "xnnpack-fp32", (500, 5000), 2**30


class Chain(nn.Module):
    """Five ops to a link. If `broken`, XNNPACK lacks the last of them."""

    def __init__(self, ops: int, broken: bool) -> None:
        super().__init__()
        self.layers, self.broken = nn.ModuleList(nn.Linear(8, 8) for _ in range(ops // 5)), broken

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = (layer(x).relu() + x).tanh()
            x = x.cumsum(1) if self.broken else x.t()
        return x


def _seconds(ops: int, broken: bool) -> float:
    program = torch.export.export(Chain(ops, broken), (torch.randn(8, 8),))
    return timed(lambda: lowerdeck.lower(program, target=_TARGET))[1]


def _peak_gib(external_weights: bool) -> float:
    model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(16)))
    program = torch.export.export(model, (torch.randn(1, 4096),))
    options = {"target": _TARGET, "external_weights": external_weights}
    return timed(functools.partial(lowerdeck.lower, program, **options))[2] / _GIB


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    warm_up(_TARGET, stock=False)
    for name, broken in (("a chain", False), ("many partitions", True)):
        small, large = (in_fork(_seconds, ops, broken) for ops in _SIZES)
        times = f"{small:.2f} s for {_SIZES[0]} ops, {large:.2f} s for {_SIZES[1]}"
        print(f"{name}: {times}, {large / small:.1f} times as long")
    for name, external in (("in the .pte", False), ("in a .ptd", True)):
        peak = in_fork(_peak_gib, external)
        print(f"1 GiB of weights {name}: {peak:.2f} GiB on top of the model")


if __name__ == "__main__":
    main()
