"""Moves a program's weights out to a .ptd file, and back in."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from lowerdeck.errors import InputError
from lowerdeck.pte import Pte, exir, notes
from lowerdeck.pte.exir import schema

_EXTERNAL = schema.TensorDataLocation.EXTERNAL
MISSING = (
    "the program's weights are in a .ptd file: keep its own beside the .pte, or pass --weights"
)


def split(file: Any) -> tuple[bytes, bytes]:
    """The .pte and the .ptd. Keys are digests, so another model's file cannot pass for this."""
    store, constants = exir.named_data_store(file.named_data), file.program.constant_buffer
    # With no named data at all, a runtime that is given no .ptd crashes where it should fail.
    inside = exir.named_data_store(None)
    for note in (notes.INPUT_NAMES, notes.GUARDS):
        if store.pte_data.pop(note, None):
            notes.add(inside, note, notes.read(file, note, {}))
    notes.add(inside, notes.EXTERNAL_KEYS, sorted(store.pte_data))
    for tensor in _tensors(file):
        if tensor.data_buffer_idx and not tensor.allocation_info:
            data = bytes(constants[tensor.data_buffer_idx].storage)
            key = _key(tensor, data)
            store.add_named_data(key, data, exir.DATA_ALIGNMENT, tensor_layout=_layout(tensor))
            tensor.data_buffer_idx = 0
            tensor.extra_tensor_info = schema.ExtraTensorInfo(0, key, _EXTERNAL)
    del constants[1:]
    file = dataclasses.replace(file, named_data=inside.get_named_data_store_output())
    return exir.reserialize(file), exir.write_ptd(store)


def may_need(pte: Pte) -> bool:
    """Only a delegate knows which named data it reads, so one that has none may need a file."""
    return bool(_keys_needed(pte.file) or (pte.delegates and not pte.file.named_data))


@functools.cache
def empty() -> bytes:
    """A .ptd without weights. Given one, a delegate that misses its own fails cleanly."""
    store = exir.named_data_store(None)
    store.add_named_data("lowerdeck.nothing", b"\0")  # The C++ `Module` refuses one with no entry.
    return exir.write_ptd(store)


def require_complete(pte: Pte) -> None:
    if _keys_needed(pte.file):
        raise InputError(MISSING)


def joined(pte: Pte, weights: bytes, name: str = "the .ptd file") -> Pte:
    """The same program with its weights inside."""
    try:
        held = exir.read_ptd(weights)
    except Exception as error:
        raise InputError(f"{name} is truncated, or is not a .ptd file") from error
    if _keys_needed(pte.file) - held.keys():
        raise InputError(f"{name} lacks weights of this program: it belongs to another")
    file, own = exir.deserialize(pte.data), set()
    constants = file.program.constant_buffer
    constants[:1] = [schema.Buffer(b"")]  # Index 0 means that a tensor has no data.
    for tensor in _external(file):
        key = tensor.extra_tensor_info.fully_qualified_name
        constants.append(schema.Buffer(held[key]))
        tensor.data_buffer_idx, tensor.extra_tensor_info = len(constants) - 1, None
        own.add(key)
    store = exir.named_data_store(file.named_data)
    store.pte_data.pop(notes.EXTERNAL_KEYS, None)
    for key in sorted(held.keys() - own):
        store.add_named_data(key, held[key], exir.DATA_ALIGNMENT)
    file.named_data = store.get_named_data_store_output()
    return Pte(exir.reserialize(file))


def is_unedited(weights: Path, program: Path) -> bool:
    """Whether a .ptd holds just what `split` took out of that program, as its keys show."""
    try:
        pte, held = Pte(program.read_bytes()), exir.read_ptd(weights.read_bytes())
    except Exception:  # The readers raise anything for a file of another kind.
        return False
    tensors = {t.extra_tensor_info.fully_qualified_name: t for t in _external(pte.file)}

    def is_intact(key: str, data: bytes) -> bool:
        if key in tensors:
            return key == _key(tensors[key], data)
        # A delegate's key starts with a digest of its data, or else says nothing of it.
        digests = (xxhash.xxh3_128_hexdigest(data), hashlib.sha256(data).hexdigest())
        return key.startswith(digests) or not re.match("[0-9a-f]{32}", key)

    is_its = _keys_needed(pte.file) <= held.keys() and all(key.encode() in pte.data for key in held)
    return is_its and all(is_intact(key, bytes(data)) for key, data in held.items())


def _layout(tensor: Any) -> Any:
    return exir.TensorLayout(tensor.scalar_type, tensor.sizes, tensor.dim_order)


def _key(tensor: Any, data: bytes) -> str:
    return hashlib.sha256(repr(_layout(tensor)).encode() + data).hexdigest()


def _keys_needed(file: Any) -> set[str]:
    """Those that the file names. A stock program does not say which its delegates read."""
    tensors = {tensor.extra_tensor_info.fully_qualified_name for tensor in _external(file)}
    return tensors.union(notes.read(file, notes.EXTERNAL_KEYS, []))


def _tensors(file: Any) -> Iterator[Any]:
    values = (entry.val for plan in file.program.execution_plan for entry in plan.values)
    return (value for value in values if isinstance(value, schema.Tensor))


def _external(file: Any) -> list[Any]:
    return [t for t in _tensors(file) if getattr(t.extra_tensor_info, "location", 0) == _EXTERNAL]
