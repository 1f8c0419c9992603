"""Runs the kernels of a user's own ops, which no runtime here has, as their PyTorch functions."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from lowerdeck import registry
from lowerdeck.errors import ExecutionError, MissingExecutor, first_line
from lowerdeck.execute.stock import stock_kernels
from lowerdeck.ir.nodes import leaves
from lowerdeck.pte import calls

_STOCK_NAMESPACES = ("aten", "dim_order_ops", "executorch_prim", "llama", "quantized_decomposed")


def is_users_kernel(kernel: str) -> bool:
    known = {*_STOCK_NAMESPACES, *(name for each in registry.backends() for name in each.loaders)}
    return kernel.partition("::")[0] not in known


def needs_pytorch(kernel: str) -> bool:
    return is_users_kernel(kernel) and kernel not in stock_kernels()


def in_pytorch(kernel: str) -> tuple[int, Callable[[Sequence[Any]], list[Any]]]:
    """The number of a kernel's arguments before its outputs, and a function of those."""
    namespace, _, name = kernel.partition("::")
    packet = getattr(getattr(torch.ops, namespace), name.partition(".")[0], None)
    ops = [getattr(packet, each) for each in packet.overloads()] if packet else []
    op = next((x for x in ops if not x._schema.is_mutable and calls.kernel_of(x) == kernel), None)
    if op is None:
        raise MissingExecutor(
            f"the runtime here has no kernel {kernel}, and PyTorch has no such op"
        )
    names = [formal.name for formal in op._schema.arguments]

    def run(arguments: Sequence[Any]) -> list[Any]:
        try:
            return leaves(op(**dict(zip(names, arguments, strict=True))))
        except Exception as error:  # It is the user's own code, which may raise anything.
            raise ExecutionError(f"{op} failed: {first_line(error)}") from error

    return len(names), run


def require_no_own_kernels(kernels: Iterable[str], where: str) -> None:
    for kernel in filter(is_users_kernel, kernels):
        raise MissingExecutor(f"{where} has no kernel {kernel}")
