"""Collects the tensors and nodes of one XNNPACK subgraph."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding, RowEncoding
from lowerdeck.formats.half import require_fits_half
from lowerdeck.ir import ops
from lowerdeck.ir.shapes import Shape, same_shape
from lowerdeck.rules import Op, Value
from lowerdeck.target import Delegate, Partition
from lowerdeck_xnnpack.serialize import Call, Tensor, serialize

MAX_RANK = 6


class Builder:
    """A value is converted wherever an op wants it in another float type than it has."""

    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._tensors: dict[Any, Tensor] = {}
        self._converted: dict[tuple[Tensor, Any], Tensor] = {}
        self._reshaped_from: dict[Tensor, Tensor] = {}

    def read(self, op: Op, value: Value) -> Tensor:
        """An operand, in the type that the op computes in."""
        if value.data is not None:
            return self.constant(op, value.data, value.encoding)
        stored = self._stored(value)
        if isinstance(value.encoding, RowEncoding):
            return self.convert(self.convert(stored, torch.float32), torch.int8, value.encoding)
        return stored if value.encoding else self.convert(stored, float_type(op))

    def write(self, op: Op, shape: Shape | None = None) -> Tensor:
        """The op's output. With `shape`, a tensor of its type that is not yet the output."""
        value = op.output
        _require_supported(value)
        dtype = torch.int8 if value.encoding else float_type(op)
        tensor = Tensor(tuple(value.shape if shape is None else shape), dtype, value.encoding)
        if shape is None:
            self._tensors[value.node] = tensor
        return tensor

    def constant(self, op: Op, data: torch.Tensor, encoding: Any = None) -> Tensor:
        require(data.ndim <= MAX_RANK and data.numel(), "XNNPACK cannot hold one of its constants")
        if encoding is not None:
            return Tensor(tuple(data.shape), data.dtype, encoding, data)
        require(data.dtype in (torch.float32, torch.float16), f"XNNPACK has no {data.dtype}")
        if op.scheme.half and data.dtype != torch.float16:
            require_fits_half(data)
        return Tensor(tuple(data.shape), float_type(op), None, data)

    def add(self, kind: str, clamp: tuple[float, float] | None = None, **fields: Any) -> None:
        """`kind` and `fields` are those of the node in XNNPACK's schema, with tensors for ids."""
        self._calls.append(Call(kind, {"flags": 0, **fields}, clamp))

    def unary(self, kind: str, source: Tensor, result: Tensor, **fields: Any) -> Tensor:
        self.add(kind, input_id=source, output_id=result, **fields)
        return result

    def reshape(self, source: Tensor, shape: Shape) -> Tensor:
        if same_shape(source.shape, shape):
            return source
        # XNNPACK's own merging of reshapes gets dynamic dimensions wrong.
        source = self._reshaped_from.get(source, source)
        sizes = [size if isinstance(size, int) else 0 for size in shape]
        require(sizes.count(0) <= 1, "XNNPACK cannot reshape to two dynamic dimensions")
        result = like(source, shape)
        self._reshaped_from[result] = source
        return self.unary("StaticReshape", source, result, num_dims=len(sizes), new_shape=sizes)

    def transpose(self, source: Tensor, order: Sequence[int]) -> Tensor:
        result = like(source, [source.shape[axis] for axis in order])
        return self.unary("StaticTranspose", source, result, num_dims=len(order), perm=list(order))

    def concatenate(self, parts: Sequence[Tensor], axis: int, result: Tensor) -> Tensor:
        padded = itertools.zip_longest(range(1, 6), parts)
        operands = {f"input{number}_id": part for number, part in padded}
        self.add(f"Concatenate{len(parts)}", None, axis=axis, output_id=result, **operands)
        return result

    def alias(self, op: Op, tensor: Tensor) -> None:
        """Make a tensor that a helper returned the op's output."""
        _require_supported(op.output)
        self._tensors[op.output.node] = tensor

    def as_stored(self, op: Op) -> None:
        """The runtime hands over a channels-last input with its sizes in memory order."""
        value = dataclasses.replace(op.input, shape=op.output.shape)
        self.alias(op, self.read(op, value))

    def finish(self, partition: Partition) -> Delegate:
        inputs = [self._stored(value) for value in partition.inputs]
        outputs: list[Tensor] = []
        for value in partition.outputs:
            tensor = self.convert(self._tensors[value.node], value.stored_dtype)
            if tensor in inputs or tensor in outputs:
                tensor = self.unary("Copy", tensor, like(tensor, tensor.shape))
            outputs.append(tensor)
        return serialize(self._calls, inputs, outputs)

    def _stored(self, value: Value) -> Tensor:
        if value.node not in self._tensors:
            _require_supported(value)
            encoding = value.encoding if isinstance(value.encoding, Encoding) else None
            dtype = encoding.dtype if encoding else value.dtype
            self._tensors[value.node] = Tensor(value.shape, dtype, encoding)
        return self._tensors[value.node]

    def convert(self, source: Tensor, dtype: torch.dtype, encoding: Any = None) -> Tensor:
        if source.dtype == dtype:
            return source
        if (source, dtype) not in self._converted:
            result = self.unary("Convert", source, Tensor(source.shape, dtype, encoding))
            self._converted[source, dtype] = result
        return self._converted[source, dtype]


def float_type(op: Op) -> torch.dtype:
    return torch.float16 if op.scheme.half else torch.float32


def like(tensor: Tensor, shape: Shape) -> Tensor:
    require(len(shape) <= MAX_RANK, f"XNNPACK stops at rank {MAX_RANK}")
    return Tensor(tuple(shape), tensor.dtype, tensor.encoding)


def _require_supported(value: Value) -> None:
    require(value.dtype in (torch.float32, torch.float16), f"XNNPACK has no {value.dtype}")
    require(value.rank <= MAX_RANK, f"XNNPACK stops at rank {MAX_RANK}")
    require(all(not isinstance(n, int) or n for n in value.shape), "XNNPACK takes no empty tensor")
    # A camera's uint8 frame is only ever read by the conversion to int8.
    if isinstance(value.encoding, Encoding) and value.node.target is not ops.PIXELS:
        require(value.encoding.dtype == torch.int8, "XNNPACK's activations are int8")
