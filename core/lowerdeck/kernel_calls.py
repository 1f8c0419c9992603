"""The builder for a target with no delegate, whose partitions become calls of int8 kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding
from lowerdeck.ir.nodes import arg, aten
from lowerdeck.ir.shapes import TensorType
from lowerdeck.ir.tracer import Traced, Tracer, emit, emit_typed, unfolded
from lowerdeck.pte import calls
from lowerdeck.rules import Op, Rules, Value
from lowerdeck.target import Delegate, Partition

LOWEST, HIGHEST = -128, 127
EVERY_STEP = torch.arange(LOWEST, HIGHEST + 1, dtype=torch.int8)


class KernelCalls:
    """Collects one partition as functions that record kernel calls when the program is emitted."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._tracer: Tracer | None = None  # while the calls are recorded
        self._steps: list[tuple[Op, Callable[..., Tensor], Sequence[Value]]] = []

    def define(
        self,
        op: Op,
        function: Callable[..., Tensor],
        *operands: Value,
        indices: Value | None = None,
    ) -> None:
        """`function` gets the operands as they are stored, and gives the output in any shape."""
        for value in (*operands, op.output):
            require(all(value.shape), "the target's kernels take no empty tensor")
            require(value.dtype == torch.float32, f"it has no quantized form for {value.dtype}")
        operands = (*operands, indices) if indices else operands
        # On tensors without data it records nothing, and can still refuse.
        function(*(torch.empty(v.shape, dtype=v.stored_dtype, device="meta") for v in operands))
        self._steps.append((op, function, operands))

    def scratch(self, size: int) -> Tensor:
        """Planned memory that one call may use as it likes."""
        if self._tracer is None:
            return torch.empty(size, dtype=torch.uint8, device="meta")
        return self._tracer.record(calls.scratch, (size,), {}, TensorType((size,), torch.uint8))

    def finished(self, op: Op, result: Tensor) -> Tensor:
        """For what a backend does to every op's output."""
        return result

    def finish(self, partition: Partition) -> Delegate:
        def kernel_calls(tracer: Tracer, inputs: Sequence[Tensor]) -> list[Tensor]:
            self._tracer = tracer
            known = {value.node: x for value, x in zip(partition.inputs, inputs, strict=True)}
            for op, function, operands in self._steps:
                with tracer.recording(op.node):
                    given = [
                        known[v.node] if v.data is None else unfolded(v.data) for v in operands
                    ]
                    result = reshaped(function(*given), op.output.shape)
                    known[op.output.node] = self.finished(op, result)
            return [known[value.node] for value in partition.outputs]

        return Delegate(self._namespace, b"", kernel_calls=kernel_calls)


def call(kernel: Any, shape: Sequence[int], *arguments: Any) -> Tensor:
    """Record a call that gives int8. Every argument is spelled out."""
    if any(isinstance(each, Tensor) and each.is_meta for each in arguments):
        return torch.empty(tuple(shape), dtype=torch.int8, device="meta")
    dense = (each.contiguous() if isinstance(each, Tensor) else each for each in arguments)
    return emit_typed(TensorType(tuple(shape), torch.int8), kernel, *dense)


def steps_of_sum(first: float, second: float, result: float) -> list[float]:
    """Scales for two int8 addends that give the same sum, and that fixed-point factors can span.

    They are the given ones, unless one is so coarse that a single step of it saturates the result.
    """
    reach = 2**9 * max(min(abs(first), abs(second)), result)
    return [min(max(scale, -reach), reach) for scale in (first, second)]


def grid_of(value: Value) -> Encoding:
    require(isinstance(value.encoding, Encoding), f"it has no quantized form for {value.dtype}")
    assert isinstance(value.encoding, Encoding)
    return value.encoding


def bounds_of(op: Op) -> list[int]:
    """The least and the greatest integer that its fused clamp lets through."""
    return grid_of(op.output).quantize(torch.tensor(op.clamp)).tolist()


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
    multiplier, shift = fixed_points(scale)
    return int(multiplier), int(shift)


def fixed_points(scales: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    fractions, exponents = np.frexp(scales)
    return np.minimum(np.rint(fractions * 2**31), 2**31 - 1), exponents


def converted(op: Op, out: KernelCalls, kernels: Any) -> None:
    """A conversion to or from float, by the namespace's `quantize_per_tensor` or its inverse."""
    quantizes = op.output.encoding is not None
    grid = grid_of(op.output if quantizes else op.input)
    kernel = (kernels.quantize_per_tensor if quantizes else kernels.dequantize_per_tensor).default
    info = torch.iinfo(grid.dtype)
    numbers = (grid.scale, grid.zero_point, info.min, info.max, grid.dtype)
    out.define(op, lambda x: emit(kernel, x, *numbers), op.input)


# These call ATen's own kernels, which move int8 like any other type.
MOVEMENT_RULES = rules = Rules()


@rules.add(aten.reshape.default)
def reshape(op: Op, out: KernelCalls) -> None:
    op.ignore("shape")
    out.define(op, lambda x: x, op.input)


@rules.add(aten.permute.default)
def permute(op: Op, out: KernelCalls) -> None:
    order = op.dims
    out.define(op, lambda x: permuted(x, order), op.input)


@rules.add(aten.slice.Tensor)
def slice_(op: Op, out: KernelCalls) -> None:
    bounds = (op.dim, op.start, op.end, op.step)
    out.define(op, lambda x: aten.slice.Tensor(x, *bounds), op.input)


@rules.add(aten.cat.default, shares_scale=True)
def concatenate(op: Op, out: KernelCalls) -> None:
    dim = op.dim
    out.define(op, lambda *parts: torch.cat(parts, dim), *op.tensors)


@rules.add(aten.index_select.default, aten.embedding.default, shares_scale=True)
def gather(op: Op, out: KernelCalls) -> None:
    is_lookup = op.target is aten.embedding.default
    dim, index = (0, op.indices) if is_lookup else (op.dim, op.index)
    require(index.dtype == torch.int64, "the embedding kernel takes int64 indices")

    def rows(x: Tensor, positions: Tensor) -> Tensor:
        before, after = math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
        table = reshaped(
            permuted(reshaped(x, (before, -1, after)), (1, 0, 2)), (-1, before * after)
        )
        picked = emit(aten.embedding.default, table, positions)
        return permuted(reshaped(picked, (positions.numel(), before, after)), (1, 0, 2))

    out.define(op, rows, op.input, indices=index)
