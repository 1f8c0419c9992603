"""A TOSA 1.0 graph as plain data, and its flatbuffer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import tosa_serializer as ts

from lowerdeck.formats.encodings import Encoding

# PyTorch has no 48-bit type. TOSA has no 64-bit one, so this cannot be mistaken.
INT48 = torch.int64
TYPES = {
    torch.bool: ts.DType.BOOL,
    torch.int8: ts.DType.INT8,
    torch.int16: ts.DType.INT16,
    torch.int32: ts.DType.INT32,
    INT48: ts.DType.INT48,
    torch.float32: ts.DType.FP32,
}
PROPAGATE_NAN = ts.NanPropagationMode.PROPAGATE


@dataclass(frozen=True, eq=False)
class Tensor:
    """The encoding is our own bookkeeping: TOSA has only the integers."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    encoding: Encoding | None = None
    data: torch.Tensor | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def scale(self) -> float:
        return self.encoding.scale if self.encoding else 1.0

    @property
    def zero_point(self) -> int:
        return self.encoding.zero_point if self.encoding else 0


@dataclass(frozen=True)
class Call:
    """One operator. An operand that is a tuple of numbers is a TOSA shape."""

    kind: str
    operands: Sequence[Tensor | tuple[int, ...]]
    result: Tensor
    attributes: Sequence[Any] = ()


def constant(data: torch.Tensor, encoding: Encoding | None = None) -> Tensor:
    return Tensor(tuple(data.shape), data.dtype, encoding, data)


def scalar(value: float, dtype: torch.dtype, rank: int = 1) -> Tensor:
    return constant(torch.full([1] * rank, value, dtype=dtype))


def serialize(
    calls: Sequence[Call],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    names: dict[Any, str] | None = None,
) -> bytes:
    """`names` is filled with the name that each operand gets."""
    writer = ts.TosaSerializer("", targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False)
    block = writer.currRegion.currBasicBlock
    names = {} if names is None else names

    def name_of(operand: Tensor | tuple[int, ...]) -> str:
        if operand not in names:
            name = names[operand] = f"t{len(names)}"
            if isinstance(operand, tuple):
                writer.addConst([len(operand)], ts.DType.SHAPE, list(operand), name)
            elif operand.data is None:
                block.addTensor(name, list(operand.shape), TYPES[operand.dtype])
            else:
                data = operand.data.contiguous().reshape(-1).numpy()
                writer.addConst(list(operand.shape), TYPES[operand.dtype], data, name)
        return names[operand]

    for tensor in inputs:
        block.addInput(name_of(tensor))
    for call in live(calls, outputs):
        kind, attributes = getattr(ts.Op, call.kind), ts.TosaSerializerAttribute()
        attributes.setAttribute(kind, *call.attributes)
        operands = [name_of(operand) for operand in call.operands]
        writer.addOperator(kind, operands, [name_of(call.result)], attributes)
    for tensor in outputs:
        block.addOutput(name_of(tensor))
    return writer.serialize()


def live(calls: Sequence[Call], outputs: Sequence[Tensor]) -> list[Call]:
    needed: set[Any] = set(outputs)
    live = []
    for call in reversed(calls):
        if call.result in needed:
            needed.update(call.operands)
            live.append(call)
    return live[::-1]
