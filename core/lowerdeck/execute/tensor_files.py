"""Reads inputs and calibration data from .npy, .npz and .pt files, and writes outputs."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.errors import InputError, first_line
from lowerdeck.ir.nodes import is_tensor
from lowerdeck.ir.program import user_inputs
from lowerdeck.ir.shapes import example_size
from lowerdeck.ir.signature import size_range, zero_inputs
from lowerdeck.util import files

SUFFIXES = (".npy", ".npz", ".pt", ".pth")


def read(path: Path) -> Any:
    """A tensor, a dict of tensors, or whatever nest of them a .pt file holds."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"cannot read {path}: expected a .npy, .npz or .pt file")
    data = io.BytesIO(files.read_bytes(path))
    try:
        if suffix in (".pt", ".pth"):
            return torch.load(data, map_location="cpu", weights_only=True)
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


def read_flat(paths: Sequence[Path], names: Sequence[str] = ()) -> list[Any]:
    """The files' tensors in order. Named ones follow `names`, if those are exactly theirs."""
    return [leaf for path in paths for leaf in _in_order(read(path), names)]


def _in_order(content: Any, names: Sequence[str]) -> list[Any]:
    if isinstance(content, Mapping) and set(content) == set(names):
        content = [content[name] for name in names]
    return pytree.tree_leaves(content)


def write(path: Path, outputs: Sequence[Any]) -> None:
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
    files.write_whole(path, buffer.getvalue())


def as_array(value: Any) -> np.ndarray:
    """NumPy has no bfloat16, and float32 holds it exactly."""
    if not isinstance(value, Tensor):
        return np.asarray(np.nan if value is None else value)
    return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()


class Batch(tuple):
    """One call's flat inputs, and where they came from."""

    label: str


class CalibrationFiles:
    """The batches in some files or folders, read one file at a time."""

    def __init__(self, paths: Sequence[Path], program: ExportedProgram) -> None:
        self._program, self._files = program, list[Path]()
        self._inputs = [node for node in user_inputs(program) if is_tensor(node)]
        for path in paths:
            if not path.exists():
                raise InputError(f"cannot read {path}: No such file or directory")
            found = [p for p in path.iterdir() if _is_data(p)] if path.is_dir() else [path]
            if not found:
                raise InputError(f"the calibration folder {path} holds no .npy, .npz or .pt files")
            self._files += sorted(found, key=_natural)

    def __iter__(self) -> Iterator[Batch]:
        names = [node.name for node in self._inputs]
        for path in self._files:
            leaves = [x for x in _groups(read(path), names) if isinstance(x, Tensor)]
            if not leaves or not all(leaf.numel() for leaf in leaves):
                raise InputError(f"calibration file {path} is empty")
            if len(leaves) % len(names):
                raise InputError(
                    f"calibration file {path} holds {len(leaves)} arrays, "
                    f"but the model takes {len(names)} ({', '.join(names)})"
                )
            for start in range(0, len(leaves), len(names)):
                for tensors in self._cut(leaves[start : start + len(names)], path):
                    given = iter(tensors)
                    batch = Batch(
                        next(given) if isinstance(x, Tensor) else x
                        for x in zero_inputs(self._program)
                    )
                    batch.label = f"file {path}"
                    yield batch

    def _cut(self, arrays: list[Tensor], path: Path) -> Iterator[Sequence[Tensor]]:
        """An array may be one batch, a stack of batches, many samples, or one bare sample."""
        columns = []
        for array, node in zip(arrays, self._inputs, strict=True):
            shape = node.meta["val"].shape
            if array.ndim == len(shape) + 1:
                columns.append(array.unbind())
            elif array.ndim == len(shape) - 1 and example_size(shape[0]) == 1:
                columns.append((array[None],))
            elif array.ndim == len(shape) > 0 and len(array) > _most(shape[0]):
                # A last, short batch is filled up with the samples before it.
                size = example_size(shape[0])
                starts = [min(at, len(array) - size) for at in range(0, len(array), size)]
                columns.append(tuple(array[at : at + size] for at in starts))
            else:
                columns.append((array,))
        if len({len(column) for column in columns}) > 1:
            raise InputError(
                f"calibration file {path}: its arrays hold different numbers of samples"
            )
        return zip(*columns, strict=True)


def _groups(content: Any, names: Sequence[str]) -> list[Any]:
    batches = content if isinstance(content, list | tuple) else [content]
    return [leaf for batch in batches for leaf in _in_order(batch, names)]


def _most(size: Any) -> int:
    return size if isinstance(size, int) else int(size_range(size)[1])


def _is_data(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def _natural(path: Path) -> list[Any]:
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]
