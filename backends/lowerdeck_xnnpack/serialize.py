"""Writes a subgraph in the format that ExecuTorch's `XnnpackBackend` reads."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Union, get_origin, get_type_hints

import torch
import xxhash
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import (
    serialize_xnnpack_binary,
)

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding, RowEncoding, WeightEncoding
from lowerdeck.formats.weights import packed_nibbles
from lowerdeck.ir.shapes import example_size
from lowerdeck.target import Delegate

_NO_ID = 2**32 - 1
_INPUT, _OUTPUT = 1, 2
_MAX_EXTERNALS = 4096
# Constants are read as named data, which the runtime marks with this offset.
_NAMED = 2**64 - 1
# Kernels may read this far past the end of a tensor.
_OVERREAD = bytes(16)
_Type = schema.XNNDatatype


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: tuple[Any, ...]
    dtype: torch.dtype
    encoding: Any = None
    data: torch.Tensor | None = None


@dataclass(frozen=True)
class Call:
    kind: str
    fields: dict[str, Any]
    clamp: tuple[float, float] | None


def serialize(calls: Sequence[Call], inputs: list[Tensor], outputs: list[Tensor]) -> Delegate:
    """An external tensor's id is its position among the delegate call's arguments."""
    externals = inputs + outputs
    require(len(externals) <= _MAX_EXTERNALS, "too many inputs and outputs for one XNNPACK call")
    ids = {tensor: index for index, tensor in enumerate(externals)}
    nodes: list[Any] = []
    packings: dict[Tensor, str] = {}
    for call in _live(calls, outputs):
        given = {
            name: ids.setdefault(v, len(ids))
            if isinstance(v, Tensor)
            else _NO_ID
            if v is None
            else v
            for name, v in call.fields.items()
        }
        if "filter_id" in call.fields:
            packings[call.fields["filter_id"]] = _packing(call)
        bounds = call.clamp and schema.OutputMinMax(
            *(b if math.isfinite(b) else f"{b:+}" for b in call.clamp)
        )
        nodes.append(schema.XNode(getattr(schema, f"XNN{call.kind}")(**given), len(nodes), bounds))
    constants = _Constants()
    values = []
    for tensor, index in ids.items():
        flags = _INPUT if index < len(inputs) else _OUTPUT if index < len(externals) else 0
        values.append(_value(tensor, index, flags, constants, packings.get(tensor)))
    graph = schema.XNNGraph(
        "0", nodes, values, len(externals), list(range(len(inputs))),
        list(range(len(inputs), len(externals))), constants.entries,
    )  # fmt: skip
    blob = serialize_xnnpack_binary(schema.XNNGraph(**_as_json(graph)), bytearray())
    return Delegate("XnnpackBackend", blob, named_data=constants.named)


def _as_json(value: Any) -> Any:
    """ExecuTorch's own encoder reads a class's type hints anew for each field of each object."""
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if not is_dataclass(value):
        return value
    members: dict[str, Any] = {}
    kind: Any = type(value)
    for name, member in vars(value).items():
        members[name] = _as_json(member)
        if name in _unions(kind):
            members[f"{name}_type"] = type(member).__name__
    return members


@functools.cache
def _unions(kind: Any) -> set[str]:
    """A flatbuffer's JSON names the type of these. The schema gives their own types as strings."""
    hints = get_type_hints(kind)
    quoted = (each.name for each in fields(kind) if isinstance(each.type, str))
    return {name for name in quoted if get_origin(hints[name]) is Union}


def _live(calls: Sequence[Call], outputs: list[Tensor]) -> list[Call]:
    needed, kept = set(outputs), []
    for call in reversed(calls):
        if call.fields["output_id"] in needed:
            needed.update(value for value in call.fields.values() if isinstance(value, Tensor))
            kept.append(call)
    return kept[::-1]


def _packing(call: Call) -> str:
    """All that XNNPACK packs into a layer's weights, apart from the filter and the bias."""
    source, weight, result = (call.fields[f"{n}_id"] for n in ("input1", "filter", "output"))
    options = [value for value in call.fields.values() if isinstance(value, int)]
    scales = weight.encoding and weight.encoding.scale.float().numpy().tobytes()
    types = (source.dtype, source.encoding, result.encoding, weight.shape)
    return xxhash.xxh3_64_hexdigest(repr((call.kind, options, types)).encode() + (scales or b""))


class _Constants:
    def __init__(self) -> None:
        # Index 0 means that a tensor has no data.
        self.entries = [schema.ConstantDataOffset(0, 0)]
        self.named: dict[str, bytes | memoryview] = {}

    def add(self, data: torch.Tensor, packing: str | None = None) -> int:
        view = data.contiguous().view(-1).view(torch.uint8).numpy().data
        # No kernel reads a filter until it is packed, so a filter needs no padding and no copy.
        raw = view if packing else b"".join([view, _OVERREAD])
        # The runtime caches packed weights by name across programs, so the name is the content's.
        key = xxhash.xxh3_128_hexdigest(raw) + (packing or "")
        self.named[key] = raw
        self.entries.append(schema.ConstantDataOffset(_NAMED, len(raw), key))
        return len(self.entries) - 1


def _value(
    tensor: Tensor, index: int, flags: int, constants: _Constants, packing: str | None
) -> Any:
    encoding, data = tensor.encoding, tensor.data
    if encoding is None:
        kind = _Type.xnn_datatype_fp16 if tensor.dtype == torch.float16 else _Type.xnn_datatype_fp32
        quantization, data = None, None if data is None else data.to(tensor.dtype)
    elif isinstance(encoding, Encoding):
        is_signed = encoding.dtype.is_signed
        kind = _Type.xnn_datatype_qint8 if is_signed else _Type.xnn_datatype_quint8
        quantization = schema.PerTensorQuant(encoding.scale, encoding.zero_point)
    elif isinstance(encoding, RowEncoding):
        kind, quantization = _Type.xnn_datatype_qdint8, schema.PerTokenDynamicQuant(1)
    elif encoding.bits == 4 and encoding.scale.shape[1] > 1:
        assert data is not None
        kind, scales = _Type.xnn_datatype_qbint4, encoding.scale
        block, stored = data.shape[1] // scales.shape[1], constants.add(scales.bfloat16())
        quantization = schema.PerChannelGroupQuant([], 0, block, None, stored, scales.numel())
    else:
        kind = getattr(_Type, f"xnn_datatype_qcint{encoding.bits}")
        axis = encoding.scale.shape.index(encoding.scale.numel())
        quantization = schema.PerChannelQuant(
            [], axis, constants.add(encoding.scale), encoding.scale.numel()
        )
    if data is not None and isinstance(encoding, WeightEncoding) and encoding.bits == 4:
        data = packed_nibbles(data)
    dims = [example_size(size) for size in tensor.shape]
    stored = 0 if data is None else constants.add(data, packing)
    value = schema.XNNTensorValue(
        kind, len(dims), dims, stored, index if flags else _NO_ID, flags, index
    )
    return schema.XValue(
        schema.XNNQuantizedTensorValue(value, quantization) if quantization else value
    )
