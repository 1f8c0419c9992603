"""One token through 2 of 16 experts, against all 16, on XNNPACK and one thread.

python -m benchmarks.experts
"""

import functools
import timeit
from typing import Any

import torch
import torch.nn.functional as F
from executorch.extension.pybindings import portable_lib
from torch import Tensor, nn

import lowerdeck
from lowerdeck.pte.registered import python_runtime
from lowerdeck.suite.cases.tools import Lambda

EXPERTS, WIDTH = 16, 512


def dense(x: Tensor, router: Any, stack: Tensor) -> Tensor:
    return router(x).softmax(-1) @ F.linear(x, stack.flatten(0, 1)).reshape(EXPERTS, WIDTH)


def by_index(x: Tensor, router: Any, stack: Tensor) -> Tensor:
    gates, picks = router(x).softmax(-1).topk(2)
    return gates @ (stack[picks[0]] @ x.T)[..., 0]


def grouped(x: Tensor, router: Any, stack: Tensor) -> Tensor:
    gates, picks = router(x).softmax(-1).topk(2)
    owners, order = picks[0].sort()
    ends = owners.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0).int()
    return gates @ F.grouped_mm(x[order // 2], stack.mT, offs=ends)[order.argsort()]


def dispatched(x: Tensor, router: Any, stack: Tensor) -> Tensor:
    (gates, picks), total = router(x).softmax(-1).topk(2), torch.zeros_like(x)
    for index, weight in enumerate(stack):
        rows, ranks = torch.where(picks == index)
        total = total.index_add(0, rows, F.linear(x[rows], weight) * gates[rows, ranks, None])
    return total


def conditional(x: Tensor, router: Any, stack: Tensor) -> Tensor:
    gates, total = router(x).softmax(-1)[0], torch.zeros_like(x)
    is_picked = gates >= gates.topk(2)[0][1]
    for index, weight in enumerate(stack):
        operands = (x, total, gates[index].clone(), weight.clone())
        total = torch.cond(is_picked[index], _added, lambda x, total, *_: total.clone(), operands)
    return total


def _added(x: Tensor, total: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return total + gate * F.linear(x, weight)


def main() -> None:
    torch.manual_seed(0)
    portable_lib._unsafe_reset_threadpool(1)
    parts = {"router": nn.Linear(WIDTH, EXPERTS), "stack": torch.randn(EXPERTS, WIDTH, WIDTH) / 20}
    tokens, ways = list(torch.randn(64, 1, WIDTH)), (by_index, grouped, dispatched, conditional)
    print("| target | all 16 |", *(f"{way.__name__} |" for way in ways))
    for target in ("xnnpack-fp32", "xnnpack-dynamic-int8"):
        times = []
        for way in (dense, *ways):
            buffer = lowerdeck.lower(Lambda(way, **parts), (tokens[0],), target).buffer
            program = python_runtime().load_program(buffer)
            run = functools.partial(_run_all, program.load_method("forward"), tokens)
            times.append(min(timeit.repeat(run, number=1, repeat=7)) / len(tokens))
        ratios = (f"{each / times[0]:.2f} |" for each in times[1:])
        print(f"| `{target}` | {times[0] * 1e6:.0f} µs |", *ratios)


def _run_all(method: Any, tokens: list[Tensor]) -> None:
    for token in tokens:
        method.execute([token])


if __name__ == "__main__":
    main()
