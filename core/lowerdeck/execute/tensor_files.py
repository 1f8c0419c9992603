"""Reads inputs from files of tensors, and writes outputs."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from lowerdeck.errors import InputError, first_line
from lowerdeck.execute import input_binding
from lowerdeck.pte import Pte
from lowerdeck.util import files

_ARRAYS = (".npy", ".npz", ".pt", ".pth")
SUFFIXES = (*_ARRAYS, ".safetensors")


def read(path: Path) -> Any:
    """A tensor, a dict of tensors, or whatever nest of them a .pt file holds."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"cannot read {path}: expected a .npy, .npz or .pt file, or .safetensors")
    data = io.BytesIO(files.read_bytes(path))
    try:
        if suffix in (".pt", ".pth"):
            return torch.load(data, map_location="cpu", weights_only=True)
        if suffix == ".safetensors":
            # Its order is not kept, so names are sorted as files' are.
            named = safetensors.torch.load(data.getvalue())
            return {name: named[name] for name in sorted(named, key=natural_order)}
        arrays = np.load(data)
        return (
            _tensor(arrays)
            if isinstance(arrays, np.ndarray)
            else {k: _tensor(arrays[k]) for k in arrays}
        )
    except Exception as error:
        raise InputError(
            f"{path} is truncated, or is not a {suffix} file of tensors ({first_line(error)})"
        ) from None


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=False))


def read_inputs(pte: Pte, method: str, paths: Sequence[Path]) -> list[Any]:
    """A method's checked inputs. A path may be NAME=FILE."""
    given = [
        each
        for label, path in map(files.with_label, paths)
        for each in input_binding.values_in(read(path), path, label)
    ]
    ordered = input_binding.in_order(given, pte.inputs(method), pte.input_names(method), method)
    return pte.fitted_inputs(method, ordered, ", ".join(map(str, paths)))


def write(path: Path, outputs: Sequence[Any]) -> None:
    files.write_whole(path, encoded(path, outputs))


def encoded(path: Path, outputs: Sequence[Any]) -> bytes:
    """The contents of a file of that name that holds the outputs."""
    buffer, suffix = io.BytesIO(), path.suffix.lower()
    if suffix in (".pt", ".pth"):
        torch.save(list(outputs), buffer)
    elif suffix == ".npz":
        arrays: dict[str, Any] = {f"output_{i}": as_array(x) for i, x in enumerate(outputs)}
        np.savez(buffer, **arrays)
    elif suffix == ".npy" and len(outputs) == 1:
        np.save(buffer, as_array(outputs[0]))
    else:
        raise InputError(
            f"cannot write {len(outputs)} outputs to {path}: use .npz or .pt, or .npy for one"
        )
    return buffer.getvalue()


def as_array(value: Any) -> np.ndarray:
    """NumPy has no bfloat16, and float32 holds it exactly."""
    if not isinstance(value, Tensor):
        return np.asarray(np.nan if value is None else value)
    return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()


def natural_order(name: str) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
