"""Reads inputs and calibration data from files of tensors, and writes outputs."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.export import ExportedProgram

from lowerdeck.errors import InputError, first_line
from lowerdeck.execute import batches, input_binding, media_files
from lowerdeck.ir.nodes import is_tensor
from lowerdeck.ir.program import user_inputs
from lowerdeck.ir.signature import zero_inputs
from lowerdeck.pte import Pte
from lowerdeck.util import files

_ARRAYS = (".npy", ".npz", ".pt", ".pth")
SUFFIXES = (*_ARRAYS, ".safetensors")
_MEDIA = (*media_files.IMAGES, *media_files.SOUNDS)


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
            return {name: named[name] for name in sorted(named, key=_natural)}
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


class Batch(tuple):
    """One call's flat inputs, and where they came from."""

    label: str


class CalibrationFiles:
    """The batches in some files or folders, read one file at a time."""

    def __init__(
        self,
        paths: Sequence[Path],
        program: ExportedProgram,
        preprocess: Callable[..., Any] | None = None,
    ) -> None:
        self._program, self._preprocess, self._files = program, preprocess, list[Path]()
        self._inputs = [node for node in user_inputs(program) if is_tensor(node)]
        for path in paths:
            if not path.exists():
                raise InputError(f"cannot read {path}: No such file or directory")
            if not (found := files_in(path)):
                raise InputError(
                    f"the calibration folder {path} holds no .npy, .npz or .pt files, "
                    "and no .safetensors, PNG, JPEG or WAV files"
                )
            self._files += found
        files.keep(*self._files)

    def __iter__(self) -> Iterator[Batch]:
        names = [node.name for node in self._inputs]
        for path in self._files:
            content = self._read(path)
            groups = content if isinstance(content, list | tuple) else [content]
            found = (
                x for group in groups for x in batches.inputs_among(group, names, in_file=True)
            )
            leaves = batches.without_labels(list(found), len(names))
            if not leaves or not all(leaf.numel() for leaf in leaves):
                raise InputError(f"calibration file {path} is empty")
            if len(leaves) % len(names):
                raise InputError(
                    f"calibration file {path} holds {len(leaves)} arrays, "
                    f"but the model takes {len(names)} ({', '.join(names)}): "
                    "leave out any labels, or save the arrays under the inputs' names"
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

    def _read(self, path: Path) -> Any:
        is_media = path.suffix.lower() in _MEDIA
        if not (is_media or path.suffix.lower() in SUFFIXES):
            raise InputError(
                f"cannot read {path}: expected a .npy, .npz or .pt file, "
                "or .safetensors, PNG, JPEG or WAV"
            )
        content = media_files.read(path) if is_media else (read(path),)
        if self._preprocess:
            return media_files.preprocessed(self._preprocess, content, path)
        return media_files.as_it_is(content, self._inputs, path) if is_media else content[0]

    def _cut(self, arrays: list[Tensor], path: Path) -> list[Sequence[Tensor]]:
        try:
            return list(batches.cut(arrays, self._inputs))
        except InputError as error:
            raise InputError(f"calibration file {path}: {error}") from None


def files_in(path: Path) -> list[Path]:
    """The data files of a folder, in the order of their numbers, or else the path itself.

    Images beside arrays are taken for previews. A folder with no data of its own is searched
    through, since data sets often have a folder for each class.
    """
    if not path.is_dir():
        return [path]
    others = (".safetensors", *_MEDIA)
    for pattern, suffixes in (("*", _ARRAYS), ("*", others), ("**/*", (*_ARRAYS, *others))):
        named = (each.relative_to(path) for each in path.glob(pattern))
        if found := [each for each in named if _is_data(each, suffixes)]:
            return [path / each for each in sorted(found, key=lambda each: _natural(str(each)))]
    return []


def _is_data(name: Path, suffixes: Sequence[str]) -> bool:
    return name.suffix.lower() in suffixes and not any(p.startswith(".") for p in name.parts)


def _natural(name: str) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
