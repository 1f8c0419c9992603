"""Writes a subgraph in the format that ExecuTorch's `XnnpackBackend` reads."""

import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import xxhash

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding, RowEncoding, WeightEncoding
from lowerdeck.formats.weights import packed_nibbles
from lowerdeck.ir.shapes import example_size
from lowerdeck.pte.flatbuffer import ALIGNMENT, Schema, aligned
from lowerdeck.target import Delegate

schema = Schema("backends/xnnpack/serialization/schema.fbs")
# A tag, its own size, and the offset and size of the flatbuffer and of the constants after it.
_HEADER = struct.Struct("<4x4sHIIIQ")
_NO_ID = 2**32 - 1
_INPUT, _OUTPUT = 1, 2
_MAX_EXTERNALS = 4096
# Constants are read as named data, which the runtime marks with this offset.
_NAMED = 2**64 - 1
# Kernels may read this far past the end of a tensor.
_OVERREAD = bytes(16)
_ARENA_OVERREAD = 64  # as much as ExecuTorch's own plans leave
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
    packings: dict[Tensor, _Packing] = {}
    for call in _live(calls, outputs):
        given = {
            name: ids.setdefault(v, len(ids))
            if isinstance(v, Tensor)
            else _NO_ID
            if v is None
            else v
            for name, v in call.fields.items()
        }
        packings |= _packings(call)
        bounds = call.clamp and schema.OutputMinMax(*call.clamp)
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
    start, body = aligned(_HEADER.size, ALIGNMENT), schema.write(graph)
    header = _HEADER.pack(b"XH00", _HEADER.size, start, len(body), start + len(body), 0)
    blob = header.ljust(start, b"\0") + body
    return Delegate("XnnpackBackend", blob, named_data=constants.named, overread=_ARENA_OVERREAD)


def ops_in(site: Any) -> Counter[str]:
    _, _, start, size, *_ = _HEADER.unpack_from(site.blob)
    nodes = schema.read(site.blob[start : start + size]).xnodes
    return Counter(type(each.xnode_union).__name__.removeprefix("XNN") for each in nodes)


def _live(calls: Sequence[Call], outputs: list[Tensor]) -> list[Call]:
    needed, kept = set(outputs), []
    for call in reversed(calls):
        if call.fields["output_id"] in needed:
            needed.update(value for value in call.fields.values() if isinstance(value, Tensor))
            kept.append(call)
    return kept[::-1]


class _Packing(NamedTuple):
    """How XNNPACK packs a constant, which its weight cache must not confuse with another way."""

    digest: bytes  # of all that goes into the packed weights, apart from the filter
    is_filter: bool = False
    is_named_with_bias: bool = False


def _packings(call: Call) -> dict[Tensor, _Packing]:
    if call.kind == "BatchMatrixMultiply":
        matrix = call.fields["input2_id"]
        layout = f"{matrix.dtype}{matrix.shape}".encode()
        return {matrix: _Packing(xxhash.xxh3_128_digest(layout))}
    if "filter_id" not in call.fields:
        return {}
    source, weight, bias, result = (
        call.fields[f"{name}_id"] for name in ("input1", "filter", "bias", "output")
    )
    options = [value for value in call.fields.values() if isinstance(value, int)]
    types = (source.dtype, source.encoding, result.dtype, result.encoding, weight.shape)
    digest = xxhash.xxh3_128(repr((call.kind, options, types)).encode())
    for part in (weight.encoding and weight.encoding.scale, bias and bias.data):
        digest.update(b"" if part is None else _bytes_of(part))
    # With dynamic quantization the cache never sees the bias, and in fp16 it may see a copy.
    sees_bias = source.dtype != torch.float16 and not isinstance(source.encoding, RowEncoding)
    packings = {weight: _Packing(digest.digest(), True, bool(bias) and sees_bias)}
    return packings | ({bias: _Packing(digest.digest())} if bias else {})


def _bytes_of(data: torch.Tensor) -> memoryview:
    return data.contiguous().view(-1).view(torch.uint8).numpy().data


class _Constants:
    """Names constants so that the runtime's weight cache tells all packings apart.

    The cache is shared by all programs, and keeps packed weights under the filter's name and the
    bias's. It finds those names by address, and equal bytes in a program's buffer have one address.
    """

    def __init__(self) -> None:
        # Index 0 means that a tensor has no data.
        self.entries = [schema.ConstantDataOffset(0, 0, "")]
        self.named: dict[str, bytes | memoryview] = {}
        self._first_use: dict[str, bytes] = {}

    def add(self, data: torch.Tensor, packing: _Packing | None = None) -> int:
        raw: bytes | memoryview = _bytes_of(data)
        if packing and packing.is_filter:
            # No kernel reads a filter until it is packed, so it needs no padding and no copy,
            # unless nothing but its address can tell it from an earlier use.
            content = xxhash.xxh3_128_hexdigest(raw)
            use = _OVERREAD if packing.is_named_with_bias else packing.digest
            if self._first_use.setdefault(content, use) != use:
                content, raw = f"{content}+", b"".join([raw, use])
            key = content + packing.digest[:8].hex()
        else:
            raw = b"".join([raw, packing.digest if packing else _OVERREAD])
            key = xxhash.xxh3_128_hexdigest(raw)
        self.named[key] = raw
        self.entries.append(schema.ConstantDataOffset(_NAMED, len(raw), key))
        return len(self.entries) - 1


def _value(
    tensor: Tensor, index: int, flags: int, constants: _Constants, packing: _Packing | None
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
        quantization = schema.PerChannelGroupQuant([], 0, block, stored, scales.numel())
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
