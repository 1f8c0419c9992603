"""Moves a program's weights out to a .ptd file, and back in."""

import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from lowerdeck.errors import InputError
from lowerdeck.pte import Pte, notes
from lowerdeck.pte.container import Data, PteFile, read_ptd, read_pte, schema, write_ptd, write_pte

_EXTERNAL = schema.TensorDataLocation.EXTERNAL
MISSING = (
    "the program's weights are in a .ptd file: keep its own beside the .pte, or pass --weights"
)


def split(file: PteFile) -> tuple[bytes, bytes]:
    """The .pte and the .ptd. Keys are digests, so another model's file cannot pass for this."""
    outside, constants, tensors = dict(file.named_data), file.program.constant_buffer, {}
    inside = {key: outside.pop(key) for key in [notes.INPUT_NAMES] if key in outside}
    # With no named data at all, a runtime that is given no .ptd crashes where it should fail.
    inside[notes.EXTERNAL_KEYS] = notes.encoded(sorted(outside))
    for tensor in _tensors(file):
        if tensor.data_buffer_idx and not tensor.allocation_info:
            data: Data = constants[tensor.data_buffer_idx].storage
            key = _key(tensor, data)
            outside[key], tensors[key] = data, tensor
            tensor.data_buffer_idx = 0
            tensor.extra_tensor_info = schema.ExtraTensorInfo(0, key, _EXTERNAL)
    del constants[1:]
    return write_pte(PteFile(file.program, file.mutable_data, inside)), write_ptd(outside, tensors)


def may_need(pte: Pte) -> bool:
    """Only a delegate knows which named data it reads, so one that has none may need a file."""
    return bool(_keys_needed(pte.file) or (pte.delegates and not pte.file.named_data))


@functools.cache
def empty() -> bytes:
    """A .ptd without weights. Given one, a delegate that misses its own fails cleanly."""
    # The C++ `Module` refuses one with no entry.
    return write_ptd({"lowerdeck.nothing": b"\0"}, {})


def require_complete(pte: Pte) -> None:
    if _keys_needed(pte.file):
        raise InputError(MISSING)


def joined(pte: Pte, weights: bytes, name: str = "the .ptd file") -> Pte:
    """The same program with its weights inside."""
    try:
        held = read_ptd(weights)
    except (ValueError, LookupError) as error:
        raise InputError(f"{name} is truncated, or is not a .ptd file") from error
    if _keys_needed(pte.file) - held.keys():
        raise InputError(f"{name} lacks weights of this program: it belongs to another")
    file, own = read_pte(pte.data), set()
    constants = file.program.constant_buffer
    constants[:1] = [schema.Buffer(b"")]  # Index 0 means that a tensor has no data.
    for tensor in _external(file):
        key = tensor.extra_tensor_info.fully_qualified_name
        constants.append(schema.Buffer(held[key]))
        tensor.data_buffer_idx, tensor.extra_tensor_info = len(constants) - 1, None
        own.add(key)
    file.named_data.pop(notes.EXTERNAL_KEYS, None)
    file.named_data |= {key: held[key] for key in sorted(held.keys() - own)}
    return Pte(write_pte(file))


def is_unedited(weights: Path, program: Path) -> bool:
    """Whether a .ptd holds just what `split` took out of that program, as its keys show."""
    try:
        pte, held = Pte(program.read_bytes()), read_ptd(weights.read_bytes())
    except (OSError, ValueError, LookupError, InputError):
        return False
    tensors = {t.extra_tensor_info.fully_qualified_name: t for t in _external(pte.file)}

    def is_intact(key: str, data: Data) -> bool:
        if key in tensors:
            return key == _key(tensors[key], data)
        # A delegate's key starts with a digest of its data, or else says nothing of it.
        digests = (xxhash.xxh3_128_hexdigest(data), hashlib.sha256(data).hexdigest())
        return key.startswith(digests) or not re.match("[0-9a-f]{32}", key)

    is_its = _keys_needed(pte.file) <= held.keys() and all(key.encode() in pte.data for key in held)
    return is_its and all(is_intact(key, data) for key, data in held.items())


def _key(tensor: Any, data: Data) -> str:
    """A digest of the layout and the data. Stored files have these keys, so its text is fixed."""
    kind = next((each for each in schema.ScalarType if each == tensor.scalar_type), None)
    layout = f"scalar_type={kind!r}, sizes={tensor.sizes}, dim_order={list(tensor.dim_order)}"
    digest = hashlib.sha256(f"TensorLayout({layout})".encode())
    digest.update(data)
    return digest.hexdigest()


def _keys_needed(file: PteFile) -> set[str]:
    """Those that the file names. A stock program does not say which its delegates read."""
    tensors = {tensor.extra_tensor_info.fully_qualified_name for tensor in _external(file)}
    return tensors.union(notes.read(file, notes.EXTERNAL_KEYS, []))


def _tensors(file: PteFile) -> Iterator[Any]:
    values = (entry.val for plan in file.program.execution_plan for entry in plan.values)
    return (value for value in values if isinstance(value, schema.Tensor))


def _external(file: PteFile) -> list[Any]:
    return [t for t in _tensors(file) if getattr(t.extra_tensor_info, "location", 0) == _EXTERNAL]
