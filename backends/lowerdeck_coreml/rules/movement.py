"""Core ML's rules for data movement and indexing."""

from typing import Any

import torch

from lowerdeck.errors import require
from lowerdeck.forms.movement import pad_pairs
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import Shape, is_static, same_shape, same_size
from lowerdeck.rules import Op, Rules, Value
from lowerdeck_coreml.builder import Builder, computed_type, require_arithmetic, require_float
from lowerdeck_coreml.limits import INT32_MAX
from lowerdeck_coreml.program import Tensor

MOVEMENT_RULES = rules = Rules()

_EDGE_PADS = {
    getattr(aten, f"{name}_pad{rank}d").default: mode
    for name, mode in (("reflection", "reflect"), ("replication", "replicate"))
    for rank in (1, 2, 3)
}


def reshaped(out: Builder, x: Tensor, shape: Shape) -> Tensor:
    """A single dynamic size is left for Core ML to infer, which saves computing it."""
    if sum(not isinstance(size, int) for size in shape) == 1:
        shape = [size if isinstance(size, int) else -1 for size in shape]
    return out.add("reshape", x=x, shape=list(shape) or [1])


@rules.add(aten.reshape.default)
def reshape(op: Op, out: Builder) -> None:
    op.ignore("shape")
    out.write(op, reshaped(out, out.read(op, op.input), op.output.shape))


@rules.add(aten.permute.default)
def permute(op: Op, out: Builder) -> None:
    out.write(op, out.add("transpose", x=out.read(op, op.input), perm=list(op.dims)))


def _sliced(op: Op, out: Builder, start: Any, end: Any, step: Any = 1) -> Tensor:
    """`end` is None to take the rest."""
    require(isinstance(step, int), "its step is dynamic")
    require(not isinstance(start, int) or abs(start) <= INT32_MAX, "its start does not fit int32")

    def on_axis(value: Any, elsewhere: Any) -> list[Any]:
        return [value if axis == op.dim else elsewhere for axis in range(op.input.rank)]

    return out.add(
        "slice_by_index",
        x=out.read(op, op.input),
        begin=on_axis(start, 0),
        end=on_axis(0 if end is None else end, 0),
        end_mask=on_axis(end is None, True),
        stride=on_axis(step, 1) if step > 1 else None,
    )


@rules.add(aten.slice.Tensor)
def slice_(op: Op, out: Builder) -> None:
    to_the_end = isinstance(op.end, int) and op.end >= INT32_MAX
    out.write(op, _sliced(op, out, op.start, None if to_the_end else op.end, op.step))


@rules.add(aten.select.int)
def select(op: Op, out: Builder) -> None:
    """Only along a dynamic dimension: any other is a slice already."""
    end = None if same_size(op.index, -1) else op.index + 1
    out.write(op, reshaped(out, _sliced(op, out, op.index, end), op.output.shape))


@rules.add(aten.cat.default, shares_scale=True)
def concatenate(op: Op, out: Builder) -> None:
    parts = [out.read(op, part) for part in op.tensors]
    out.write(op, out.add("concat", parts[0].dtype, values=parts, axis=op.dim))


@rules.add(aten.expand.default)
def expand(op: Op, out: Builder) -> None:
    op.ignore("size")
    sizes = zip(op.output.shape, op.input.shape, strict=True)
    copies = [1 if same_size(new, old) else new for new, old in sizes]
    out.write(op, out.add("tile", x=out.read(op, op.input), reps=copies))


@rules.add(aten.repeat.default)
def repeat(op: Op, out: Builder) -> None:
    x, added = out.read(op, op.input), op.output.rank - op.input.rank
    x = reshaped(out, x, [1] * added + list(op.input.shape)) if added else x
    out.write(op, out.add("tile", x=x, reps=list(op.repeats) or [1]))


@rules.add(aten.flip.default)
def flip(op: Op, out: Builder) -> None:
    out.write(op, out.add("reverse", x=out.read(op, op.input), axes=list(op.dims)))


@rules.add(aten.pixel_shuffle.default)
def pixel_shuffle(op: Op, out: Builder) -> None:
    require_float(op.input)
    require(op.input.rank == 4, "Core ML shuffles pixels at rank 4 only")
    x = out.read(op, op.input)
    out.write(op, out.add("pixel_shuffle", x=x, upscale_factor=op.upscale_factor))


def _amounts(pairs: list[tuple[int, int]]) -> list[int]:
    """MIL's padding list, from the first dimension that is padded."""
    first = next((axis for axis, pair in enumerate(pairs) if any(pair)), len(pairs) - 1)
    return [amount for pair in pairs[first:] for amount in pair]


def padded(out: Builder, x: Tensor, pairs: list[tuple[int, int]], value: float = 0.0) -> Tensor:
    filler = out.constant(value, x.dtype)
    return out.add("pad", x=x, pad=_amounts(pairs), mode="constant", constant_val=filler)


@rules.add(aten.constant_pad_nd.default, shares_scale=True)
def constant_pad(op: Op, out: Builder) -> None:
    require_float(op.input)
    require(is_static(op.pad), "it pads by a dynamic amount")
    require(isinstance(op.value, int | float), "it pads with a dynamic size")
    pairs = pad_pairs(op.input.rank, op.pad)
    out.write(op, padded(out, out.read(op, op.input), pairs, float(op.value)))


@rules.add(*_EDGE_PADS, shares_scale=True)
def edge_pad(op: Op, out: Builder) -> None:
    require_float(op.input)
    mode, pairs = _EDGE_PADS[op.target], pad_pairs(op.input.rank, op.padding)
    # coremltools converts more than this, and the model then fails to compile on the device.
    require(len(op.padding) <= 4, "Core ML reflects and replicates along two dimensions at most")
    require(is_static(op.padding) and min(op.padding) >= 0, "its padding is dynamic or negative")
    for pair, size in zip(pairs, op.input.shape, strict=True):
        room = (
            size if isinstance(size, int) else size.node.shape_env.bound_sympy(size.node.expr).lower
        )
        require(mode == "reflect" or max(pair) <= room, "Core ML pads by at most the tensor's size")
    x = out.read(op, op.input)
    unused = out.constant(0.0, x.dtype)
    out.write(op, out.add("pad", x=x, pad=_amounts(pairs), mode=mode, constant_val=unused))


def _gathered(op: Op, out: Builder, kind: str, source: Value, index: Value, axis: int) -> Tensor:
    """PyTorch's indices are never negative here, which Core ML's gathers rely on."""
    x = out.read(op, source, "int32" if source.dtype == torch.bool else None)
    taken = out.add(kind, x=x, indices=out.read(op, index), axis=axis)
    return out.cast(taken, computed_type(op, source))


@rules.add(aten.index_select.default)
def index_select(op: Op, out: Builder) -> None:
    out.write(op, _gathered(op, out, "gather", op.input, op.index, op.dim))


@rules.add(aten.embedding.default)
def embedding(op: Op, out: Builder) -> None:
    rows = _gathered(op, out, "gather", op.weight, op.indices, 0)
    out.write(op, rows if op.indices.rank else reshaped(out, rows, op.output.shape))


@rules.add(aten.gather.default)
def gather(op: Op, out: Builder) -> None:
    require(op.input.rank and op.input.rank == op.index.rank, "it gathers from or by a scalar")
    axis = op.dim % op.input.rank
    others = [[*v.shape[:axis], *v.shape[axis + 1 :]] for v in (op.input, op.index)]
    require(same_shape(*others), "Core ML's indices span the other dimensions wholly")
    op.ignore("sparse_grad")
    out.write(op, _gathered(op, out, "gather_along_axis", op.input, op.index, axis))


@rules.add(aten.index_put.default)
def put_rows(op: Op, out: Builder) -> None:
    require_arithmetic(op.output)
    *skipped, index = op.indices
    axis, shape = len(skipped), op.input.shape
    is_vector = index and index.rank == 1 and index.dtype in (torch.int32, torch.int64)
    by_rows = is_vector and not any(skipped)
    require(
        by_rows and same_shape(op.values.shape, [*shape[:axis], *index.shape, *shape[axis + 1 :]]),
        "Core ML scatters whole slices, by one vector of indices",
    )
    require(isinstance(shape[axis], int), "it scatters along a dynamic dimension")
    rows = out.read(op, index)
    negative = out.apply("less", rows, 0, "bool")
    rows = out.add("select", a=out.apply("add", rows, shape[axis]), b=rows, cond=negative)
    data, updates = out.read(op, op.input), out.read(op, op.values)
    mode = "add" if op.accumulate else "update"
    out.write(
        op, out.add("scatter", data=data, indices=rows, updates=updates, axis=axis, mode=mode)
    )
