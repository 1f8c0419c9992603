"""Collects the operators of one TOSA graph, and knows how to move data in it."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from lowerdeck.errors import Refusal, require
from lowerdeck.formats import placement
from lowerdeck.formats.encodings import Encoding
from lowerdeck.ir.axes import (
    joined_for_permute,
)
from lowerdeck.ir.nodes import arg, aten
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.rules import Op, Value
from lowerdeck.target import Delegate, Partition
from lowerdeck_arm.fences import fenced
from lowerdeck_arm.ops import LABEL_OF_LARGEST
from lowerdeck_arm.tosa import Call, Tensor, constant, live, scalar, serialize

MAX_RANK = 6
MAX_AXIS = 2**16  # of an Ethos-U feature map
_U85_ROW = 128
_MARGIN = 1.05
POSITIONS = (aten.argmax.default, aten.argmin.default, LABEL_OF_LARGEST)
_STORED_TYPES = (torch.float32, torch.int8, torch.int16, torch.int32, torch.bool)
# One way to emit an operation on a tensor.
Form = Callable[["Builder", Tensor], Tensor]


@dataclass(frozen=True)
class Profile:
    """The part of TOSA that a target has."""

    floats: bool = False
    npu: bool = False
    u55: bool = False  # or a U65, which has the same operations
    # The smallest U55s keep their lookup tables in the RAM that holds their sums.
    shares_table_ram: bool = False


class Builder:
    """`package` turns the flatbuffer into a delegate. A builder without one only answers checks.

    `estimate` gives the cycles of a flatbuffer, by which a rule may choose among forms.
    """

    def __init__(
        self,
        profile: Profile,
        package: Callable[[bytes, Partition], Delegate] | None = None,
        estimate: Callable[[bytes], int] | None = None,
    ) -> None:
        self.profile, self._package, self._estimate = profile, package, estimate
        self._calls: list[Call] = []
        self._tensors: dict[Any, Tensor] = {}
        self._reshaped_from: dict[Tensor, Tensor] = {}
        self._views: dict[Any, Tensor] = {}
        # For costs by layer: the op that each result is for, the final calls, and their names.
        self.owners: dict[Tensor, Node] = {}
        self.finished: list[Call] = []
        self.names: dict[Any, str] = {}

    @property
    def has_real_scales(self) -> bool:
        return self._package is not None

    def read(self, value: Value) -> Tensor:
        if value.node in self._tensors and value.data is None:
            return self._tensors[value.node]
        dtype, encoding = self.dtype_of(value), value.encoding
        assert encoding is None or isinstance(encoding, Encoding)
        if value.data is not None:
            return constant(value.data.to(dtype), encoding)
        self._tensors[value.node] = Tensor(static(value.shape), dtype, encoding)
        return self._tensors[value.node]

    def read_indices(self, value: Value) -> Tensor:
        """Indices fit in int32, to which the host narrows an int64 input of the delegate."""
        return self.read(dataclasses.replace(value, dtype=torch.int32))

    def write(self, op: Op, tensor: Tensor) -> None:
        """Make `tensor` the op's output, in the output's shape and with its encoding."""
        assert tensor.dtype == self.dtype_of(op.output)
        tensor = self.reshape(tensor, static(op.output.shape))
        self._tensors[op.output.node] = self.relabel(tensor, encoding_of(op.output))
        self.owners |= {call.result: op.node for call in self._calls[len(self.owners) :]}

    def dtype_of(self, value: Value) -> torch.dtype:
        dtype = torch.int32 if _is_position(value.node) else value.stored_dtype
        require(dtype in _STORED_TYPES, f"the target has no {dtype}")
        require(dtype != torch.float32 or self.profile.floats, "the target has no float")
        require(value.rank <= MAX_RANK, f"TOSA stops at rank {MAX_RANK}")
        require(all(value.shape), "TOSA takes no empty tensor")
        if self.profile.floats:
            require(dtype not in (torch.int8, torch.int16), f"the float profile has no {dtype}")
        # The U55 has no booleans. The runtime hands them over as bytes, which are 0 or 1.
        return torch.int8 if dtype == torch.bool and self.profile.u55 else dtype

    def add(self, kind: str, operands: Sequence[Any], result: Tensor, *attributes: Any) -> Tensor:
        """`kind`, the operands and the attributes are as in the TOSA specification."""
        self._calls.append(Call(kind, operands, result, attributes))
        return result

    def elementwise(
        self, kind: str, *operands: Tensor, dtype: Any = None, extra: Any = (), attributes: Any = ()
    ) -> Tensor:
        """Broadcasts the operands. The result is like the last, unless it has its own `dtype`."""
        rank = max(x.rank for x in operands)
        ranked = [self.reshape(x, (1,) * (rank - x.rank) + x.shape) for x in operands]
        shape = tuple(map(max, zip(*(x.shape for x in ranked), strict=True)))
        result = Tensor(shape, dtype) if dtype else like(operands[-1], shape)
        return self.add(kind, [*ranked, *extra], result, *attributes)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        shape = tuple(x.size // -math.prod(shape) if n == -1 else n for n in shape)
        return x if shape == x.shape else self._view(x, shape, x.encoding)

    def relabel(self, x: Tensor, encoding: Encoding | None) -> Tensor:
        """The same integers, taken to mean other numbers."""
        return x if encoding == x.encoding else self._view(x, x.shape, encoding)

    def _view(self, x: Tensor, shape: tuple[int, ...], encoding: Encoding | None) -> Tensor:
        if x.data is not None:
            return constant(x.data.reshape(shape), encoding)
        source = self._reshaped_from.get(x, x)
        if (source.shape, source.encoding) == (shape, encoding):
            return source
        key = (source, shape, encoding)
        if key not in self._views:
            self._views[key] = self.add(
                "RESHAPE", [source, shape], Tensor(shape, x.dtype, encoding)
            )
            self._reshaped_from[self._views[key]] = source
        return self._views[key]

    def as_produced(self, *operands: Tensor) -> list[Tensor]:
        """Operands of one shape, in that of the image that one of them was reshaped from.

        Vela fuses nothing across a reshape, and copies a tensor that is read in two shapes.
        """
        images = [s for x in operands if (s := self._reshaped_from.get(x)) and s.rank == 4]
        if not images or len({x.shape for x in operands}) > 1:
            return list(operands)
        return [self.reshape(x, images[-1].shape) for x in operands]

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        shape = [x.shape[axis] for axis in order]
        if x.data is not None:
            return constant(x.data.permute(*order), x.encoding)
        sizes, order = joined_for_permute(x.shape, order, MAX_AXIS if self.profile.npu else None)
        if order == sorted(order):
            return self.reshape(x, shape)
        if self.profile.u55:
            largest = math.prod(sorted(sizes)[2:]) if len(sizes) > 3 else max(sizes)
            require(largest <= MAX_AXIS, "the U55 cannot transpose so large a tensor")
            require(x.dtype != torch.int32 or len(sizes) < 3, "the U55 cannot so transpose int32")
        elif self.profile.npu and len(sizes) < 4 and order[-1] != len(sizes) - 1:
            sizes, order = _with_short_rows(sizes, order)
        result = like(x, [sizes[axis] for axis in order])
        return self.reshape(self.add("TRANSPOSE", [self.reshape(x, sizes)], result, order), shape)

    def slice(self, x: Tensor, axis: int, start: int, length: int, step: int = 1) -> Tensor:
        shape = resized(x.shape, axis, length)
        if shape == x.shape:
            return x
        if step > 1 and length > 1:
            # In rows of `step` elements, it is the first of each row.
            x = self.window(x, axis, start, length * step)
            rows = (math.prod(x.shape[:axis]) * length, step, -1)
            return self.reshape(self.slice(self.reshape(x, rows), 1, 0, 1), shape)
        starts = resized((0,) * x.rank, axis, start)
        return self.add("SLICE", [x, starts, shape], like(x, shape))

    def window(self, x: Tensor, axis: int, start: int, length: int) -> Tensor:
        """A slice that may reach past either end, where it holds zeros."""
        first, end = max(start, 0), min(start + length, x.shape[axis])
        amounts = [(0, 0)] * x.rank
        amounts[axis] = (first - start, start + length - end)
        return self.pad(self.slice(x, axis, first, end - first), amounts, x.zero_point)

    def pad(self, x: Tensor, amounts: Sequence[tuple[int, int]], stored_value: float) -> Tensor:
        flat = tuple(amount for pair in amounts for amount in pair)
        if not any(flat):
            return x
        shape = [size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True)]
        return self.add("PAD", [x, flat, scalar(stored_value, x.dtype)], like(x, shape))

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.add("CONCAT", parts, like(parts[0], shape), axis)

    def expand(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.data is not None:
            return constant(x.data.expand(*shape), x.encoding)
        return self.tile(x, shape)

    def tile(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        times = tuple(new // old for new, old in zip(shape, x.shape, strict=True))
        return x if math.prod(times) == 1 else self.add("TILE", [x, times], like(x, shape))

    def cheapest(self, x: Tensor, forms: Sequence[Form]) -> Tensor:
        """Emit whichever form takes the fewest cycles by itself. They all give the same integers.

        Another than the first has to win by a margin, since its neighbours may not suit it.
        """
        cycles: dict[Form, float] = {}
        for form in forms if len(forms) > 1 else ():
            trial = Builder(self.profile, self._package, self._estimate)
            with contextlib.suppress(Refusal):
                result = form(trial, like(x, x.shape))
                cycles[form] = trial.cycles_for(result) if self._estimate else 0
                cycles[form] *= 1 if form is forms[0] else _MARGIN
        return min(cycles, key=cycles.__getitem__, default=forms[0])(self, x)

    def cycles_for(self, result: Tensor) -> int:
        """Of the operators that lead to `result`, from whatever they read."""
        assert self._estimate is not None
        calls = live(self._fenced(), [result])
        made = {call.result for call in calls}
        read = (x for call in calls for x in call.operands if isinstance(x, Tensor))
        inputs = list(dict.fromkeys(x for x in read if x.data is None and x not in made))
        does_work = any(call.kind != "RESHAPE" for call in calls)
        return self._estimate(serialize(calls, inputs, [result])) if does_work else 0

    def _fenced(self) -> list[Call]:
        if not self.profile.npu:
            return self._calls
        return fenced(self._calls, self.profile.shares_table_ram, self.profile.u55)

    def finish(self, partition: Partition) -> Delegate:
        assert self._package is not None
        inputs = [self.read(value) for value in partition.inputs]
        taken, outputs = set(inputs), []
        for value in partition.outputs:
            # Each output needs memory of its own, which a mere reshape does not have.
            tensor = self._tensors[value.node]
            if value.dtype == torch.int64:
                # The runtime copies an output's bytes, so each position gets a high word of zero.
                tensor = self.pad(self.reshape(tensor, (-1, 1)), [(0, 0), (0, 1)], 0)
            source = self._reshaped_from.get(tensor, tensor)
            if source in taken or tensor.data is not None:
                tensor = self.add("IDENTITY", [tensor], like(tensor, tensor.shape))
            taken.add(source)
            outputs.append(tensor)
        calls = self._fenced()
        stored = [
            dataclasses.replace(value, dtype=torch.int32) if value.dtype == torch.int64 else value
            for value in partition.inputs
        ]
        graph, self.finished = serialize(calls, inputs, outputs, self.names), calls
        delegate = self._package(graph, dataclasses.replace(partition, inputs=stored))
        return dataclasses.replace(delegate, narrows_int64=True)


def _is_position(node: Node) -> bool:
    """Whether the node is int64, and holds indices that the target has found, which fit int32."""
    moved = node
    while moved.target in MOVEMENT:
        moved = arg(moved)
    return moved.target in POSITIONS and not placement.on_host(moved)


def like(x: Tensor, shape: Sequence[int]) -> Tensor:
    return Tensor(tuple(shape), x.dtype, x.encoding)


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def static(shape: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(int, shape))


def encoding_of(value: Value) -> Encoding | None:
    assert value.encoding is None or isinstance(value.encoding, Encoding)
    return value.encoding


def _with_short_rows(sizes: list[int], order: list[int]) -> tuple[list[int], list[int]]:
    """The same transpose with its last axis split. The U85's cost grows with that axis squared."""
    *outer, length = sizes
    row = max(n for n in range(1, _U85_ROW + 1) if length % n == 0)
    if length <= 2 * _U85_ROW or row < _U85_ROW // 8:
        return sizes, order
    at = order.index(len(outer)) + 1
    return [*outer, length // row, row], [*order[:at], len(sizes), *order[at:]]
