"""Collects one partition as functions that record kernel calls when the program is emitted."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import executorch.backends.cadence.aot.ops_registrations  # noqa: F401  (the op schemas)
import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding
from lowerdeck.ir.nodes import arg, aten
from lowerdeck.ir.shapes import TensorType
from lowerdeck.ir.tracer import Traced, Tracer, emit, emit_typed, unfolded
from lowerdeck.pte import exir
from lowerdeck.rules import Op, Value
from lowerdeck.target import Delegate, Partition
from lowerdeck_cadence import NAMESPACE
from lowerdeck_cadence.limits import broken_limit, require_within_limits

cadence = torch.ops.cadence
LOWEST, HIGHEST = -128, 127


class Builder:
    def __init__(self, kernels: Collection[str]) -> None:
        self._kernels = kernels
        self._steps: list[tuple[Op, Callable[..., Tensor], Sequence[Value]]] = []

    def has(self, kernel: Any) -> bool:
        return exir.kernel_name(kernel) in self._kernels

    def define(
        self,
        op: Op,
        function: Callable[..., Tensor],
        *operands: Value,
        indices: Value | None = None,
    ) -> None:
        """`function` gets the operands as they are stored, and gives the output in any shape."""
        for value in (*operands, op.output):
            require(all(value.shape), "Cadence's kernels take no empty tensor")
            require(value.dtype == torch.float32, f"it has no quantized form for {value.dtype}")
        operands = (*operands, indices) if indices else operands
        # On tensors without data, each `call` only checks itself against HiFi's limits.
        function(*(torch.empty(v.shape, dtype=v.stored_dtype, device="meta") for v in operands))
        self._steps.append((op, function, operands))

    def finish(self, partition: Partition) -> Delegate:
        def kernel_calls(tracer: Tracer, inputs: Sequence[Tensor]) -> list[Tensor]:
            known = {value.node: x for value, x in zip(partition.inputs, inputs, strict=True)}
            for op, function, operands in self._steps:
                with tracer.recording(op.node):
                    given = [
                        known[v.node] if v.data is None else unfolded(v.data) for v in operands
                    ]
                    result = reshaped(function(*given), op.output.shape)
                    known[op.output.node] = _clamped(result, op.output.encoding, *op.clamp)
            return [known[value.node] for value in partition.outputs]

        return Delegate(NAMESPACE, b"", kernel_calls=kernel_calls)


def call(kernel: Any, shape: Sequence[int], *arguments: Any) -> Tensor:
    """Record a call that gives int8, or refuse the op if HiFi would get the call wrong."""
    result = TensorType(tuple(shape), torch.int8)
    require_within_limits(exir.kernel_name(kernel), result, *arguments)
    if any(isinstance(each, Tensor) and each.is_meta for each in arguments):
        return torch.empty(result.shape, dtype=result.dtype, device="meta")
    dense = (each.contiguous() if isinstance(each, Tensor) else each for each in arguments)
    return emit_typed(result, kernel, *dense)


def is_within_limits(kernel: Any, shape: Sequence[int], *arguments: Any) -> bool:
    result = TensorType(tuple(shape), torch.int8)
    return broken_limit(exir.kernel_name(kernel), result, *arguments) is None


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if tuple(x.shape) == tuple(shape) else x.reshape(shape)


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    """At most one copy, however many permutes came just before."""
    if isinstance(x, Traced) and x.node.target is aten.permute_copy.default:
        x, order = Traced(arg(x.node)), [arg(x.node, 1)[axis] for axis in order]
    moving = [axis for axis in order if x.shape[axis] > 1]
    if moving == sorted(moving):
        return reshaped(x, [x.shape[axis] for axis in order])
    return x.permute(*order)


def fixed_point(scale: float) -> tuple[int, int]:
    """A multiplier and a shift, for scale = multiplier / 2**31 * 2**shift."""
    fraction, exponent = math.frexp(scale)
    return min(round(fraction * 2**31), 2**31 - 1), exponent


def _clamped(x: Tensor, grid: Encoding | None, low: float, high: float) -> Tensor:
    """A range is calibrated after its clamp, so saturating to int8 has nearly always done it."""
    bounds = grid.quantize(torch.tensor([low, high])).tolist() if grid else [LOWEST, HIGHEST]
    return x if bounds == [LOWEST, HIGHEST] else emit(aten.hardtanh.default, x, *bounds)
