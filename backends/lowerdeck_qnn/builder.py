"""Collects the tensors and ops of one QNN graph."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding
from lowerdeck.formats.half import HALF_MAX, require_fits_half
from lowerdeck.ir.buckets import method_of
from lowerdeck.ir.shapes import is_static
from lowerdeck.rules import Op, Value
from lowerdeck.target import Delegate, Partition
from lowerdeck_qnn.graph import Call, Graph, Grid, Tensor

MAX_RANK = 5
# The type that the HTP computes in, for each that a model may have.
_COMPUTED_AS = {
    "float32": "float16",
    "float16": "float16",
    "int64": "int32",
    "int32": "int32",
    "bool": "bool",
}


class Builder:
    """Inside the graph floats are fp16 and integers are int32. Casts are added at its edges."""

    def __init__(self, compile_graph: Callable[[Graph], Delegate]) -> None:
        self.calls: list[Call] = []
        self._compile = compile_graph
        self._tensors: dict[Any, Tensor] = {}
        self._writers: dict[Tensor, Call] = {}
        self._converted: dict[tuple[Tensor, str], Tensor] = {}

    def read(self, value: Value) -> Tensor:
        """An operand, in the type that the HTP computes in."""
        wanted = computed(value)
        if value.data is not None:
            return constant(value.data, wanted.grid)
        source = self.stored(value)
        return source if wanted.grid else self.convert(source, wanted.dtype)

    def stored(self, value: Value) -> Tensor:
        """An operand as it was produced, inside the graph or outside."""
        if value.node not in self._tensors:
            inner = computed(value)
            self._tensors[value.node] = Tensor(inner.shape, _name(value.stored_dtype), inner.grid)
        return self._tensors[value.node]

    def define(self, op: Op, tensor: Tensor) -> None:
        """Make `tensor` the op's output."""
        self._tensors[op.output.node] = tensor

    def add(self, kind: str, inputs: Sequence[Tensor], result: Tensor, **parameters: Any) -> Tensor:
        """`kind` and `parameters` are QNN's. Lists become tensors of unsigned integers."""
        for name, value in parameters.items():
            if isinstance(value, list | tuple):
                parameters[name] = np.array(value, np.uint32)
        self._writers[result] = Call(kind, list(inputs), [result], parameters)
        self.calls.append(self._writers[result])
        return result

    def emit(self, op: Op, kind: str, inputs: Sequence[Tensor], **parameters: Any) -> None:
        """Add the QNN op that gives the op's output."""
        self.finish_op(op, self.add(kind, inputs, computed(op.output), **parameters))

    def finish_op(self, op: Op, result: Tensor) -> None:
        """Apply the clamp that is fused into the op, and give the result the op's shape."""
        self.define(op, self.reshape(self.clamp(result, *op.clamp), computed(op.output).shape))

    def clamp(self, source: Tensor, low: float, high: float) -> Tensor:
        """Adds nothing where the tensor's type saturates within the bounds anyway."""
        least, most = limits(source)
        slack = source.grid.scale / 2 if isinstance(source.grid, Grid) else 0
        has_floor, has_ceiling = low > least + slack, high < most - slack
        if not has_floor and not has_ceiling:
            return source
        result = source.shaped(source.shape)
        if low == 0 and not has_ceiling and source.dtype != "uint16":
            return self.add("Relu", [source], result)
        if not source.grid:
            low, high = (float(min(max(bound, least), most)) for bound in (low, high))
            return self.add("ReluMinMax", [source], result, min_value=low, max_value=high)
        # The HTP can drop a ReluMinMax that keeps the grid of the layer before it.
        floored = self._bounded("ElementWiseMaximum", source, low) if has_floor else source
        return self._bounded("ElementWiseMinimum", floored, high) if has_ceiling else floored

    def reshape(self, source: Tensor, shape: Sequence[int]) -> Tensor:
        if source.shape == tuple(shape):
            return source
        if source.data is not None:
            return Tensor(tuple(shape), source.dtype, source.grid, source.data.reshape(shape))
        return self.add("Reshape", [source], source.shaped(shape))

    def comes_from(self, tensor: Tensor, kind: str) -> bool:
        """Whether such an op wrote the tensor, with at most reshapes and transposes since."""
        call = self._writers.get(tensor)
        while call and call.kind != kind and call.kind in ("Reshape", "Transpose"):
            call = self._writers.get(call.inputs[0])
        return call is not None and call.kind == kind

    def fenced(self, source: Tensor, kind: str) -> Tensor:
        """The same numbers, kept apart from an op of this kind, which the HTP fuses wrongly."""
        if not self.comes_from(source, kind):
            return source
        return self._bounded("ElementWiseMaximum", source, limits(source)[0])

    def _bounded(self, kind: str, source: Tensor, bound: float) -> Tensor:
        return self.add(kind, [source, nearest(bound, source)], source.shaped(source.shape))

    def transpose(self, source: Tensor, order: Sequence[int]) -> Tensor:
        result = source.shaped(source.shape[axis] for axis in order)
        return self.add("Transpose", [source], result, perm=list(order))

    def convert(self, source: Tensor, dtype: str) -> Tensor:
        """The same numbers in a type that is not quantized."""
        if source.dtype == dtype:
            return source
        if (source, dtype) not in self._converted:
            kind = "Dequantize" if source.grid else "Cast"
            self._converted[source, dtype] = self.add(kind, [source], Tensor(source.shape, dtype))
        return self._converted[source, dtype]

    def quantize(self, source: Tensor, like: Tensor) -> Tensor:
        """The same numbers on the grid of `like`."""
        if (source.dtype, source.grid) == (like.dtype, like.grid):
            return source
        result = like.shaped(source.shape)
        if source.dtype == like.dtype == "uint16":
            # Between 16-bit layers, the HTP gets a conversion wrong if it has to saturate.
            (low, high), (least, most) = map(float, limits(like)), limits(source)
            if low > least or high < most:
                return self.add("ReluMinMax", [source], result, min_value=low, max_value=high)
        return self.add("Convert" if source.grid else "Quantize", [source], result)

    def finish(self, partition: Partition) -> Delegate:
        return self._compile(self.graph(partition))

    def graph(self, partition: Partition) -> Graph:
        inputs, outputs, last = [self.stored(value) for value in partition.inputs], [], -1
        for value in partition.outputs:
            tensor = self._tensors[value.node]
            if value.rank == MAX_RANK and value.dtype == torch.int64:
                # The compiler crashes on int64 at this rank. The runtime binds only the memory.
                tensor = self.convert(tensor, "int32")
                tensor = self.reshape(tensor, [math.prod(tensor.shape[:2]), *tensor.shape[2:]])
            tensor = self.convert(tensor, _name(value.stored_dtype))
            # The runtime binds outputs in the order in which the graph's ops write them.
            writers = (at for at, call in enumerate(self.calls) if tensor in call.outputs)
            written = next(writers, -1)
            if written <= last:
                written = len(self.calls)
                tensor = self.add("Reshape", [tensor], tensor.shaped(tensor.shape))
            outputs.append(tensor)
            last = written
        return Graph(method_of(partition.method), self.calls, inputs, outputs)


def computed(value: Value) -> Tensor:
    """A new tensor of the type that the HTP holds a value in."""
    require(is_static(value.shape), "the HTP needs fixed shapes")
    require(value.rank <= MAX_RANK, f"the HTP stops at rank {MAX_RANK}")
    require(all(value.shape), "the HTP takes no empty tensor")
    require(_name(value.dtype) in _COMPUTED_AS, f"the HTP has no {value.dtype}")
    shape, encoding = tuple(map(int, value.shape)) or (1,), value.encoding
    if isinstance(encoding, Encoding):
        return Tensor(shape, _name(encoding.dtype), Grid(encoding.scale, encoding.zero_point))
    return Tensor(shape, _COMPUTED_AS[_name(value.dtype)])


def widened(tensor: Tensor, finest: float = 0) -> Tensor:
    """A 16-bit type that spans an integer tensor's range, in steps of at least `finest`."""
    if not isinstance(tensor.grid, Grid):
        return tensor.shaped(tensor.shape)
    scale = max(tensor.grid.scale / (256 if tensor.dtype == "uint8" else 1), finest)
    zero_point = math.ceil(tensor.grid.zero_point * (tensor.grid.scale / scale))
    return Tensor(tensor.shape, "uint16", Grid(scale, zero_point))


def constant(data: torch.Tensor, grid: Any = None) -> Tensor:
    """Quantized data stays as it is, and anything else takes the type that the HTP computes in."""
    if grid is None and data.is_floating_point():
        require(data.isfinite().all(), "the HTP's fp16 has no infinity and no NaN")
        require_fits_half(data)
        data = data.half()
    elif grid is None and data.dtype == torch.int64:
        require(torch.equal(data.int(), data), "a constant is too large for int32")
        data = data.int()
    array = np.atleast_1d(data.detach().numpy())
    return Tensor(array.shape, array.dtype.name, grid, array)


def nearest(number: float, like: Tensor) -> Tensor:
    """The constant closest to `number` in the type and on the grid of `like`."""
    least, most = limits(like)
    number = min(max(number, least), most)
    if isinstance(like.grid, Grid):
        number = round(number / like.grid.scale) + like.grid.zero_point
    return Tensor((1,), like.dtype, like.grid, np.full(1, number, like.dtype))


def limits(tensor: Tensor) -> tuple[float, float]:
    """The lowest and the highest number that a tensor can hold."""
    if tensor.dtype == "float16":
        return -HALF_MAX, HALF_MAX
    if tensor.dtype == "bool":
        return 0, 1
    info, grid = np.iinfo(tensor.dtype), tensor.grid if isinstance(tensor.grid, Grid) else Grid(1)
    return (info.min - grid.zero_point) * grid.scale, (info.max - grid.zero_point) * grid.scale


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
