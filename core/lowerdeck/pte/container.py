"""The layout of .pte and .ptd files: a flatbuffer, and after it the segments that hold data."""

import functools
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import xxhash

from lowerdeck.pte.flatbuffer import ALIGNMENT, Schema, aligned

Data = bytes | memoryview
schema = Schema("schema/scalar_type.fbs", "schema/program.fbs")

# By their numbers in `ScalarType`, which are PyTorch's own.
DTYPES = {
    **dict(enumerate((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))),
    **dict(enumerate((torch.float16, torch.float32, torch.float64), 5)),
    **dict(enumerate((torch.complex32, torch.complex64, torch.complex128, torch.bool), 8)),
    **dict(enumerate((torch.qint8, torch.quint8, torch.qint32, torch.bfloat16), 12)),
    **{16: torch.quint4x2, 23: torch.float8_e5m2, 24: torch.float8_e4m3fn},
    **dict(enumerate((torch.uint16, torch.uint32, torch.uint64), 27)),
}
SCALAR_TYPES = {dtype: number for number, dtype in DTYPES.items()}

_SEGMENT_ALIGNMENT = 128
# Each follows the flatbuffer's identifier: a tag, its own size, where the flatbuffer is, and the
# offset and size of the segments.
_PTE_HEADER, _PTD_HEADER = struct.Struct("<4sIQQQ"), struct.Struct("<4sIQQQQ")
_HEADER_OFFSET = 8


class Truncated(ValueError):
    def __init__(self, size: int, expected: int) -> None:
        super().__init__(f"it has {size} of {expected} bytes")


@dataclass
class PteFile:
    """A program with its segments read in.

    Constants are in `program.constant_buffer`, and blobs in `program.backend_delegate_data`.
    """

    program: Any
    mutable_data: list[Any] = field(default_factory=list)  # the first values of buffers
    named_data: dict[str, Data] = field(default_factory=dict)


class _Segments:
    """The data after a flatbuffer. Equal bytes are stored once."""

    def __init__(self) -> None:
        self.table: list[Any] = []
        self.size, self._parts = 0, list[Data]()
        self._indices: dict[bytes, int] = {}

    def add(self, data: Data) -> int:
        """The index of a segment that holds `data`."""
        if (key := digest(data)) not in self._indices:
            self._indices[key] = len(self.table)
            self.table.append(schema.DataSegment(self._append(data, _SEGMENT_ALIGNMENT), len(data)))
        return self._indices[key]

    def add_buffers(self, buffers: Sequence[Any], shared: Sequence[Data] = ()) -> Any:
        """One segment for all of them. One that is also in `shared` is a segment within that."""
        start = self._append(b"", _SEGMENT_ALIGNMENT)
        offsets = [self._append(each.storage, ALIGNMENT) - start for each in buffers]
        index, sizes = len(self.table), set(map(len, shared))
        self.table.append(schema.DataSegment(start, self.size - start))
        wanted = {digest(data) for data in shared} if len(buffers) > 1 else ()
        for data, offset in zip((each.storage for each in buffers), offsets, strict=True):
            if len(data) in sizes and (key := digest(data)) in wanted:
                self._indices[key] = len(self.table)
                self.table.append(schema.DataSegment(start + offset, len(data)))
        return schema.SubsegmentOffsets(index, offsets)

    def _append(self, data: Data, alignment: int) -> int:
        offset = aligned(self.size, alignment)
        self._parts += [bytes(offset - self.size), data]
        self.size = offset + len(data)
        return offset

    def after(self, flatbuffer: bytearray, header: struct.Struct, tag: bytes, *place: int) -> bytes:
        """The whole file."""
        base = aligned(len(flatbuffer), _SEGMENT_ALIGNMENT)
        header.pack_into(flatbuffer, _HEADER_OFFSET, tag, header.size, *place, base, self.size)
        return b"".join([flatbuffer.ljust(base, b"\0"), *self._parts])


def digest(data: Data) -> bytes:
    return xxhash.xxh3_128_digest(data)


def write_pte(file: PteFile) -> bytes:
    program, segments = file.program, _Segments()

    def in_segment(delegate: Any) -> Any:
        index = segments.add(program.backend_delegate_data[delegate.processed.index].data)
        place = schema.BackendDelegateDataReference(schema.DataLocation.SEGMENT, index)
        return replace(delegate, processed=place)

    # Index 0 means that a tensor has no data, and the runtime insists on an entry for it.
    buffers = program.constant_buffer or [schema.Buffer(b"")]
    constants = segments.add_buffers(buffers, list(file.named_data.values()))
    mutable = [segments.add_buffers(file.mutable_data)] if len(file.mutable_data) > 1 else None
    plans = [
        replace(plan, delegates=list(map(in_segment, plan.delegates)))
        for plan in program.execution_plan
    ]
    named = [schema.NamedData(key, segments.add(data)) for key, data in file.named_data.items()]
    root = schema.Program(program.version, plans, [], [], segments.table, constants, mutable, named)
    flatbuffer = schema.write(root, _PTE_HEADER.size)
    return segments.after(flatbuffer, _PTE_HEADER, b"eh00", len(flatbuffer))


def read_pte(data: bytes) -> PteFile:
    """Raises `ValueError` or `LookupError` if it is corrupt."""
    header = data[_HEADER_OFFSET : _HEADER_OFFSET + _PTE_HEADER.size].ljust(_PTE_HEADER.size, b"\0")
    tag, length, size, base, rest = _PTE_HEADER.unpack(header)
    # A program with no segments may have no header, and an older header no size for them.
    expected = max(size, base + rest * (length >= _PTE_HEADER.size)) if tag == b"eh00" else 0
    if len(data) < expected:
        raise Truncated(len(data), expected)
    program = schema.read(data)
    segments = _read_segments(data, base if expected else 0, program.segments or [])

    def buffers(within: Any) -> list[Any]:
        whole = segments[within.segment_index]
        ends = zip(within.offsets, [*within.offsets[1:], len(whole)], strict=True)
        return [schema.Buffer(bytes(whole[start:end])) for start, end in ends]

    blobs, indices = program.backend_delegate_data or [], dict[int, int]()
    for place in (d.processed for plan in program.execution_plan for d in plan.delegates):
        if place.location == schema.DataLocation.SEGMENT:
            if place.index not in indices:
                indices[place.index] = len(blobs)
                blobs.append(schema.BackendDelegateInlineData(bytes(segments[place.index])))
            place.location, place.index = schema.DataLocation.INLINE, indices[place.index]
    is_inline = not (program.constant_segment and program.constant_segment.offsets)
    constants = program.constant_buffer or [] if is_inline else buffers(program.constant_segment)
    return PteFile(
        schema.Program(program.version, program.execution_plan, constants, blobs),
        buffers(program.mutable_data_segments[0]) if program.mutable_data_segments else [],
        {each.key: bytes(segments[each.segment_index]) for each in program.named_data or ()},
    )


def _read_segments(data: bytes, base: int, table: Sequence[Any]) -> list[memoryview]:
    if len(data) < (end := base + max((each.offset + each.size for each in table), default=0)):
        raise Truncated(len(data), end)
    return [memoryview(data)[base + each.offset :][: each.size] for each in table]


@functools.cache
def _ptd_schema() -> Schema:
    return Schema("schema/scalar_type.fbs", "extension/flat_tensor/serialize/flat_tensor.fbs")


def write_ptd(named_data: Mapping[str, Data], tensors: Mapping[str, Any]) -> bytes:
    """`tensors` has the program's `Tensor` for each key that a kernel reads."""
    ptd, segments, named = _ptd_schema(), _Segments(), []
    for key, data in named_data.items():
        x = tensors.get(key)
        layout = x and ptd.TensorLayout(x.scalar_type, x.sizes, x.dim_order)
        named.append(ptd.NamedData(key, segments.add(data), layout))
    table = [ptd.DataSegment(each.offset, each.size) for each in segments.table]
    room = aligned(_PTD_HEADER.size, ALIGNMENT)
    flatbuffer = ptd.write(ptd.FlatTensor(0, table, named), room)
    return segments.after(flatbuffer, _PTD_HEADER, b"FH01", room, len(flatbuffer) - room)


def read_ptd(data: bytes) -> dict[str, Data]:
    """Raises `ValueError` or `LookupError` if it is corrupt."""
    if data[4:12] != b"FT01FH01" or len(data) < _HEADER_OFFSET + _PTD_HEADER.size:
        raise ValueError("not a .ptd file")
    *_, base, _ = _PTD_HEADER.unpack_from(data, _HEADER_OFFSET)
    root = _ptd_schema().read(data)
    segments = _read_segments(data, base, root.segments or [])
    return {each.key: segments[each.segment_index] for each in root.named_data or ()}
