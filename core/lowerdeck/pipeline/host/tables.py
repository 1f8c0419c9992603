"""Looks rows up in a quantized table on the host, without making floats of the whole table."""

import math

import torch
from torch import Tensor

from lowerdeck.formats.weights import packed_nibbles
from lowerdeck.forms.elementwise import cast
from lowerdeck.ir.tracer import emit, unfolded
from lowerdeck.pte.registered import load_edge_ops


def look_up(data: Tensor, scale: Tensor, zero_point: int, bits: int, indices: Tensor) -> Tensor:
    """The first four are the arguments of the table's `dequantize_constant`."""
    shape, count = (*indices.shape, data.shape[1]), math.prod(indices.shape)
    flat = unfolded(indices).reshape(count)
    if bits == 4:
        return _look_up_nibbles(data, scale, flat).reshape(shape)
    rows = cast(torch.embedding(data, flat), torch.float32)
    if not data.is_floating_point():
        blocks = rows.reshape(count, scale.shape[1], data.shape[1] // scale.shape[1])
        rows = blocks * torch.embedding(scale, flat).reshape(count, scale.shape[1], 1)
    return rows.reshape(shape)


def _look_up_nibbles(data: Tensor, scale: Tensor, indices: Tensor) -> Tensor:
    """The bytes are packed as XNNPACK's are, so that a tied output layer shares them in the file.

    The kernel reads the high half of a byte first, so each pair that it gives is turned round.
    """
    narrow = scale.bfloat16()
    scale = narrow if narrow.float().equal(scale) else scale
    load_edge_ops()
    kernel = torch.ops.quantized_decomposed.embedding_4bit.dtype
    operands = (packed_nibbles(data), scale, None, -8, 7, cast(indices, torch.int64))
    rows = emit(kernel, *operands, dtype=torch.float32)
    return rows.reshape(indices.shape[0], data.shape[1] // 2, 2).flip(-1)
