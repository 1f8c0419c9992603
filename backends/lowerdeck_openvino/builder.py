"""Collects a partition as calls of OpenVINO's opset, on real numbers with `FakeQuantize`s."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding, WeightEncoding
from lowerdeck.ir.marks import is_marked
from lowerdeck.rules import Op, Value
from lowerdeck.target import Delegate, Partition
from lowerdeck_openvino import BACKEND_ID
from lowerdeck_openvino.compiler import Call, Tensor, compile_graph

GUARDED = "openvino_guarded"  # The op's operands may not be finite.
_TYPES = {
    **{torch.float32: np.float32, torch.int32: np.int32, torch.int64: np.int64},
    **{torch.bool: np.bool_, torch.uint8: np.uint8, torch.int8: np.int8},
}


def type_of(dtype: torch.dtype) -> Any:
    require(dtype in _TYPES, f"OpenVINO's processor plugin has no exact arithmetic in {dtype}")
    return _TYPES[dtype]


def is_guarded(op: Op) -> bool:
    return op.scheme.is_float and op.input.dtype.is_floating_point and is_marked(op.node, GUARDED)


def integers(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


class Builder:
    """Any other attribute is the opset's function of that name, such as `out.add(a, b)`."""

    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._real: dict[Any, Tensor] = {}  # by node
        self._parameters: dict[Any, Tensor] = {}

    def __getattr__(self, function: str) -> Callable[..., Tensor]:
        def record(*args: Any, **options: Any) -> Tensor:
            self._calls.append(Call(function, args, options))
            return Tensor(len(self._calls) - 1)

        return record

    def read(self, value: Value, dtype: torch.dtype | None = None) -> Tensor:
        require(all(value.shape), "the delegate takes no empty tensor")
        if value.node not in self._real:
            self._real[value.node] = self._first_read(value)
        real = self._real[value.node]
        return real if dtype in (None, value.dtype) else self.convert(real, type_of(dtype))

    def write(self, op: Op, *results: Tensor) -> None:
        """Applies any fused clamp and rounding."""
        for value, real in zip(op.outputs, results, strict=True):
            if value:
                require(all(value.shape), "the delegate takes no empty tensor")
                type_of(value.dtype)
                if op.clamp != (-np.inf, np.inf):
                    real = self.with_nans(op, self.clamped(real, *op.clamp, value.dtype), real)
                self._real[value.node] = self.rounded(real, value.encoding)

    def is_nan(self, x: Tensor) -> Tensor:
        """The plugin's own test, like `is_inf`, spoils the arithmetic that it is fused with."""
        return self.not_equal(x, x)

    def is_inf(self, x: Tensor) -> Tensor:
        return self.equal(self.absolute(x), np.float32("inf"))

    def with_nans(self, op: Op, result: Tensor, x: Tensor) -> Tensor:
        """The result, with a NaN wherever `x` has one. Some of the plugin's kernels lose them."""
        return self.select(self.is_nan(x), np.float32("nan"), result) if is_guarded(op) else result

    def clamped(self, x: Tensor, low: float, high: float, dtype: torch.dtype) -> Tensor:
        if (low, high) == (-np.inf, np.inf):
            return x
        if (low, high) == (0, np.inf) and dtype.is_floating_point:
            return self.relu(x)
        if np.isfinite([low, high]).all() and low <= high and dtype.is_floating_point:
            return self.clamp(x, float(low), float(high))
        for bound, limit in ((low, self.maximum), (high, self.minimum)):
            x = limit(x, type_of(dtype)(bound)) if np.isfinite(bound) else x
        return x

    def rounded(self, x: Tensor, grid: Any) -> Tensor:
        if not isinstance(grid, Encoding):
            return x
        info = torch.iinfo(grid.dtype)
        ends = [np.float32((end - grid.zero_point) * grid.scale) for end in (info.min, info.max)]
        return self.fake_quantize(x, *ends, *ends, info.max - info.min + 1)

    def _first_read(self, value: Value) -> Tensor:
        grid, stored = value.encoding, type_of(value.stored_dtype)
        if value.data is None:
            x = self._parameters[value.node] = self.parameter(list(value.shape), stored)
        elif grid and value.stored_dtype == torch.int32:  # A bias is added in float.
            return self.constant((value.data.double() * grid.scale).float().numpy())  # type: ignore[union-attr]
        else:
            x = self.constant(value.data.detach().numpy())
        if isinstance(grid, WeightEncoding):
            return self.multiply(self.convert(x, np.float32), grid.scale.numpy())
        if isinstance(grid, Encoding):
            steps = self.subtract(self.convert(x, np.float32), np.float32(grid.zero_point))
            return self.multiply(steps, np.float32(grid.scale))
        return x

    def _stored(self, value: Value) -> Tensor:
        x, grid = self._real[value.node], value.encoding
        if not isinstance(grid, Encoding):
            return x
        steps = self.round(self.divide(x, np.float32(grid.scale)))
        return self.convert(self.add(steps, np.float32(grid.zero_point)), type_of(grid.dtype))

    def finish(self, partition: Partition) -> Delegate:
        for value in partition.inputs:
            self.read(value)
        inputs = [self._parameters[value.node] for value in partition.inputs]
        outputs: Sequence[Tensor] = list(map(self._stored, partition.outputs))
        blob = compile_graph(self._calls, inputs, list(outputs))
        return Delegate(BACKEND_ID, blob, {"device": b"CPU"})
