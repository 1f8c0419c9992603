"""Collects the MIL ops of one Core ML model.

coremltools' builder is slow, and rules mostly run only to be asked about an op. So their calls are
noted here, and replayed into it when a partition is finished.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding, WeightEncoding
from lowerdeck.formats.half import HALF_MAX, require_fits_half
from lowerdeck.ir.buckets import BUCKETS
from lowerdeck.ir.program import results
from lowerdeck.rules import Op, Value
from lowerdeck.target import Delegate, Partition
from lowerdeck_coreml import serialize
from lowerdeck_coreml.limits import HALF_SMALLEST, MAX_RANK, Settings
from lowerdeck_coreml.linking import Model
from lowerdeck_coreml.program import Tensor, build_function
from lowerdeck_coreml.state import buffers_within

_FLOATS = {torch.float32: "fp32", torch.float16: "fp16"}
# The runtime converts all of these to and from int32 at a model's edges.
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_QUANTIZED = {torch.int8: "int8", torch.uint8: "uint8"}
# Below this, fp16 holds a scale to fewer than eight bits.
_SMALLEST_HALF_SCALE = 2.0**-17


class Builder:
    """A value is cast wherever an op wants it in another type than it has.

    Core ML takes no scalar inputs or outputs, so a computed scalar is a vector of one throughout.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._tensors: list[Tensor] = []
        self._stored: dict[Any, Tensor] = {}
        self._views: dict[tuple[Any, str], Tensor] = {}

    def add(self, kind: str, result: str | None = None, /, **fields: Any) -> Tensor:
        """`kind` and `fields` are MIL's. The result has the first operand's type unless given."""
        result = result or next(v.dtype for v in fields.values() if isinstance(v, Tensor))
        self._tensors.append(Tensor(kind, result, fields))
        return self._tensors[-1]

    def read(self, op: Op, value: Value, dtype: str | None = None) -> Tensor:
        """An operand, in the type that the op computes in."""
        _require_supported(value)
        dtype = dtype or computed_type(op, value)
        if (value.node, dtype) not in self._views:
            self._views[value.node, dtype] = self._view(value, dtype)
        return self._views[value.node, dtype]

    def write(self, op: Op, tensor: Tensor) -> None:
        """Make `tensor` the op's output, after whatever is fused into the op."""
        value = op.output
        _require_supported(value)
        tensor = self.clamp(tensor, *op.clamp)
        if isinstance(value.encoding, Encoding):
            grid = self._grid(value.encoding, tensor.dtype)
            stored = grid["zero_point"].dtype
            tensor = self.add("quantize", stored, input=tensor, output_dtype=stored, **grid)
        tensor.shape = value.shape or (1,)
        self._stored[value.node] = tensor
        for each in reversed(self._tensors):
            if each.op is not None:
                break
            each.op = op

    def constant(self, data: Any, dtype: str) -> Tensor:
        if not isinstance(data, torch.Tensor):
            data = torch.tensor(data, dtype=torch.float64 if isinstance(data, float) else None)
        if dtype == "fp16":
            require_fits_half(data, HALF_SMALLEST)
        elif dtype == "int32":
            require(torch.equal(data.int().to(data.dtype), data), "a constant does not fit int32")
        return self.add("const", dtype, val=data)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype == dtype else self.add("cast", dtype, x=x, dtype=dtype)

    def apply(self, kind: str, x: Tensor, y: Any, result: str | None = None) -> Tensor:
        """A binary op, whose second operand may be a number."""
        y = y if isinstance(y, Tensor) else self.constant(y, x.dtype)
        return self.add(kind, result, x=x, y=y)

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        if x.dtype != "int32" and (low, high) in ((0, math.inf), (0, 6)):
            return self.add("relu6" if high == 6 else "relu", x=x)
        if x.dtype != "int32" and math.isfinite(low) and math.isfinite(high):
            alpha, beta = (self.constant(bound, x.dtype) for bound in (low, high))
            return self.add("clip", x=x, alpha=alpha, beta=beta)
        x = x if low == -math.inf else self.apply("maximum", x, low)
        return x if high == math.inf else self.apply("minimum", x, high)

    def finish(self, partition: Partition) -> Delegate:
        function = self._function(partition, {})
        (plain,) = serialize.to_delegates({partition.method: function}, self.settings)
        held = buffers_within(partition, lambda node: self._stored[node].dtype == "fp16")
        build = functools.partial(self._function, partition, held)
        plain.holds = held
        return Model(**vars(plain), method=partition.method, build=build)

    def _function(self, partition: Partition, held: Mapping[Node, int]) -> Any:
        stored, called = self._stored, partition.without_state(held)
        inputs = [stored[value.node] for value in called.inputs]
        outputs = [(stored[value.node], _stored_type(value)) for value in called.outputs]
        states = {stored[node]: stored[results(node.graph)[at]] for node, at in held.items()}
        buckets = partition.ops[0].node.graph.owning_module.meta.get(BUCKETS, ())  # type: ignore[union-attr]
        return build_function(self._tensors, inputs, outputs, states, self.settings, buckets)

    def _view(self, value: Value, dtype: str) -> Tensor:
        encoding = value.encoding
        if value.data is not None:
            if isinstance(encoding, WeightEncoding):
                return self._weights(value.data, encoding, dtype)
            data = encoding.dequantize(value.data) if isinstance(encoding, Encoding) else value.data
            return self.constant(data, dtype)
        if value.node not in self._stored:
            self._stored[value.node] = self.add("input", _stored_type(value))
            self._stored[value.node].shape = value.shape or (1,)
        stored = self._stored[value.node]
        if isinstance(encoding, Encoding):
            return self.add("dequantize", dtype, input=stored, **self._grid(encoding, dtype))
        return self.cast(stored, dtype)

    def _grid(self, encoding: Encoding, dtype: str) -> dict[str, Tensor]:
        require(self.settings.ios >= 17, "Core ML quantizes activations from iOS17 on")
        require(encoding.dtype in _QUANTIZED, "Core ML's quantized activations have 8 bits")
        _require_scale(encoding.scale, dtype)
        return {
            "scale": self.add("const", dtype, val=torch.tensor(encoding.scale)),
            "zero_point": self.constant(encoding.zero_point, _QUANTIZED[encoding.dtype]),
        }

    def _weights(self, data: torch.Tensor, encoding: WeightEncoding, dtype: str) -> Tensor:
        scale = encoding.scale
        if data.dtype == torch.int32:
            return self.constant(data * scale, dtype)
        axes = [axis for axis, count in enumerate(scale.shape) if count > 1] or [0]
        require(len(axes) == 1, "Core ML's int8 weights have scales along one axis")
        _require_scale(scale.max().item(), dtype)
        scale = scale.flatten().repeat_interleave(data.shape[axes[0]] // scale.numel())
        return self.add(
            "constexpr_affine_dequantize",
            dtype,
            quantized_data=self.constant(data, "int8"),
            zero_point=self.constant(0, "int8"),
            scale=self.add("const", dtype, val=scale),
            axis=axes[0],
        )


def computed_type(op: Op, value: Value) -> str:
    if value.dtype.is_floating_point:
        return "fp16" if op.scheme.half else "fp32"
    return "bool" if value.dtype == torch.bool else "int32"


def require_float(value: Value) -> None:
    require(value.dtype.is_floating_point, "Core ML has it for floats only")


def require_arithmetic(value: Value) -> None:
    """Narrow integers are held as int32, where they would not wrap as they do in PyTorch."""
    narrow = not value.dtype.is_floating_point and value.dtype.itemsize < 4
    require(not narrow, f"Core ML has no arithmetic in {value.dtype}")


def _stored_type(value: Value) -> str:
    if isinstance(value.encoding, Encoding):
        return _QUANTIZED.get(value.encoding.dtype, "int32")
    return _FLOATS.get(value.dtype, "bool" if value.dtype == torch.bool else "int32")


def _require_scale(scale: float, dtype: str) -> None:
    fits = _SMALLEST_HALF_SCALE <= scale <= HALF_MAX / 255
    require(dtype != "fp16" or fits, "its scale is out of fp16's range")


def _require_supported(value: Value) -> None:
    require(value.dtype in (*_FLOATS, *_INTEGERS, torch.bool), f"Core ML has no {value.dtype}")
    require(value.rank <= MAX_RANK, f"Core ML stops at rank {MAX_RANK}")
    require(all(not isinstance(n, int) or n for n in value.shape), "Core ML takes no empty tensor")
