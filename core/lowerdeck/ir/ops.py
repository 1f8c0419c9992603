"""Lowerdeck's own ops. They run in PyTorch, so every stage does, and none reaches a .pte."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from lowerdeck.ir.nodes import find_op

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)

_library = torch.library.Library("lowerdeck", "DEF")
_plain_ops: dict[Any, OpOverload] = {}
# What each op runs. Autograd sees through these, and not through the ops.
FUNCTIONS: dict[Any, Any] = {}


def _define(schema: str, function: Any) -> OpOverload:
    name = _library.define(schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    op = find_op("lowerdeck", name, "default")
    assert op is not None
    FUNCTIONS[op] = function
    return op


def _fake_quantize(x: Tensor, scale: float, zero_point: int, dtype: torch.dtype) -> Tensor:
    info = torch.iinfo(dtype)
    steps = (x.float() * (1 / scale)).round_().clamp_(info.min - zero_point, info.max - zero_point)
    # No integer stands for NaN, which dividing two rounded zeros gives.
    return steps.nan_to_num_(0).mul_(scale).to(x.dtype)


def _fake_quantize_rows(x: Tensor) -> Tensor:
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scale = ((high - low).float() / 255).clamp(min=torch.finfo(torch.float32).tiny)
    zero_point = (-low / scale).round()
    return (((x / scale).round() + zero_point).clamp(0, 255).sub(zero_point) * scale).to(x.dtype)


def in_blocks(data: Tensor, counts: Any) -> tuple[Tensor, list[int]]:
    """`data` with each dimension split in (block, position), and a per-block shape to match."""
    split = [
        n for size, count in zip(data.shape, counts, strict=True) for n in (count, size // count)
    ]
    return data.reshape(split), [n for count in counts for n in (count, 1)]


def _dequantize_constant(data: Tensor, scale: Tensor, zero_point: int, bits: int) -> Tensor:
    blocks, per_block = in_blocks(data, scale.shape)
    steps = blocks.to(torch.float32, copy=True)
    return (
        (steps.sub_(zero_point) if zero_point else steps)
        .mul_(scale.reshape(per_block))
        .reshape(data.shape)
    )


# A value on an integer grid. It is still float in PyTorch, and an integer tensor in the .pte.
FAKE_QUANTIZE = _define(
    "fake_quantize(Tensor self, float scale, int zero_point, ScalarType dtype) -> Tensor",
    _fake_quantize,
)
# Where a value leaves its grid and is float again.
DEQUANTIZE = _define("dequantize(Tensor self) -> Tensor", torch.clone)
# Dynamic quantization: int8 with a range for each row, found at run time.
FAKE_QUANTIZE_ROWS = _define("fake_quantize_rows(Tensor self) -> Tensor", _fake_quantize_rows)
# Integer weights. `scale` has their rank, and one entry for each block of them.
DEQUANTIZE_CONSTANT = _define(
    "dequantize_constant(Tensor data, Tensor scale, int zero_point, int bits) -> Tensor",
    _dequantize_constant,
)
# Bytes as the numbers that they are, less `zero_point`. In the .pte it is the bytes themselves.
PIXELS = _define(
    "pixels(Tensor self, int zero_point) -> Tensor", lambda x, zero_point: x.float() - zero_point
)
# A channels-last input as the NHWC array that its memory holds.
AS_STORED = _define(
    "as_stored(Tensor self) -> Tensor", lambda x: x.permute(TO_CHANNELS_LAST).contiguous()
)


def _write_cache(cache: Tensor, rows: Tensor, positions: Tensor, axis: int) -> Tensor:
    if not positions.ndim:
        positions = positions + torch.arange(rows.shape[axis])
    return cache.index_copy(axis, positions, rows)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, start: Any, bias: Any, scale: float, axis: int
) -> Tensor:
    key, value = (
        x.transpose(1, 2) if axis == 1 else x.flatten(0, 1)[:, None] for x in (key, value)
    )
    if start is not None:
        if type(start) is Tensor:  # With real data, the empty part of the cache can be left out.
            key, value = (x[:, :, : int(start) + query.shape[1]] for x in (key, value))
        bias = torch.arange(key.shape[2]) <= start + torch.arange(query.shape[1])[:, None]
    attended = torch.nn.functional.scaled_dot_product_attention(
        query.transpose(1, 2), key, value, bias, scale=scale, enable_gqa=True
    )
    return attended.transpose(1, 2).contiguous()


# A write in place, along the cache's `axis` of time. One position with no dimensions is the first.
WRITE_CACHE = _define(
    "write_cache(Tensor cache, Tensor rows, Tensor positions, int axis) -> Tensor", _write_cache
)
# Attention to caches as they lie. The query is [batch, time, heads, width], and where the caches
# have their heads before their `axis` of time, those count as its batch. With `start`, the query's
# first row is at that position, and no row sees a later one.
ATTEND = _define(
    "attend(Tensor query, Tensor key, Tensor value, Tensor? start, Tensor? bias, float scale, "
    "int axis) -> Tensor",
    _attend,
)


@functools.cache
def channels_last_variant(op: OpOverload) -> OpOverload:
    """An op like `op` whose first operand and result are NHWC."""

    def run(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return op(x.permute(TO_CHANNELS_FIRST), *args, **kwargs).permute(TO_CHANNELS_LAST)

    schema = str(op._schema)
    name = f"{op.overloadpacket.__name__.strip('_')}_nhwc"
    variant = _define(name + schema[schema.index("(") :], run)
    _plain_ops[variant] = op
    return variant


def plain_op(op: Any) -> Any:
    """The op that `op` is the channels-last variant of, or else `op`."""
    return _plain_ops.get(op, op)
