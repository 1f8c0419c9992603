"""Stores bytes once when both a kernel and a delegate read them, as with a tied table.

A kernel's constants lie in one segment of the file, and each piece of a delegate's named data in a
segment of its own. A segment is only an offset and a size, so one can lie within another.
"""

import dataclasses
from typing import Any
from unittest import mock

from executorch.exir import schema
from executorch.exir._serialize import _program

_WORTH_SHARING = 4096


def shared_buffers(file: Any) -> dict[int, int]:
    """For the index of each named buffer that equals a constant, the index of that constant."""
    constants: dict[int, list[int]] = {}
    stored = file.program.constant_buffer
    for index, each in enumerate(stored):
        if len(each.storage) >= _WORTH_SHARING:
            constants.setdefault(len(each.storage), []).append(index)
    return {
        index: constant
        for index, data in enumerate(file.named_data.buffers if file.named_data else ())
        for constant in constants.get(len(data), ())
        if stored[constant].storage == (data if isinstance(data, bytes) else bytes(data.to_bytes()))
    }


def serialize(file: Any) -> bytes:
    """The bytes of a `PTEFile`."""
    shared, to_flatbuffer = shared_buffers(file), _program._program_to_flatbuffer
    if not shared:
        return bytes(_program.serialize_pte_binary(file))
    entries, sizes = file.named_data.pte_data, [len(data) for data in file.named_data.buffers]
    own = {key: entry for key, entry in entries.items() if entry.buffer_index not in shared}
    order = sorted(shared, key=shared.__getitem__)

    def with_inner_segments(program: Any, **options: Any) -> Any:
        # Segments are listed by offset, and the constants' comes first.
        offsets = program.constant_segment.offsets
        program.segments[1:1] = [schema.DataSegment(offsets[shared[i]], sizes[i]) for i in order]
        for each in (*program.named_data, *(program.mutable_data_segments or ())):
            each.segment_index += len(order)
        for blob in (d.processed for plan in program.execution_plan for d in plan.delegates):
            blob.index += len(order) * (blob.location == schema.DataLocation.SEGMENT)
        program.named_data += [
            schema.NamedData(key, 1 + order.index(entry.buffer_index))
            for key, entry in entries.items()
            if key not in own
        ]
        return to_flatbuffer(program, **options)

    rest = dataclasses.replace(file, named_data=dataclasses.replace(file.named_data, pte_data=own))
    with mock.patch.object(_program, "_program_to_flatbuffer", with_inner_segments):
        return bytes(_program.serialize_pte_binary(rest, extract_delegate_segments=True))
