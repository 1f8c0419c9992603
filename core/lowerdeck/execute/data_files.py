"""Finds the files of calibration or test data in folders, and reads them as batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from lowerdeck.errors import InputError
from lowerdeck.execute import batches, media_files
from lowerdeck.execute.tensor_files import SUFFIXES, natural_order, read
from lowerdeck.ir.nodes import is_float, is_tensor
from lowerdeck.ir.program import user_inputs
from lowerdeck.ir.signature import zero_inputs
from lowerdeck.util import files

_NAMES_SHOWN, _TEXT = 5, ".txt"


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
        self.left_out: list[str] = []
        takes_media = preprocess is not None or not any(map(is_float, self._inputs))
        for path in paths:
            if not path.exists():
                raise InputError(f"cannot read {path}: No such file or directory")
            found = files_in(path)
            data = _of_one_kind(found, takes_media) if path.is_dir() else found
            if preprocess and not data:
                data = [each for each in found if each.suffix.lower() == _TEXT]
            if not data:
                raise InputError(
                    f"the calibration folder {path} holds no .npy, .npz or .pt files, "
                    "and no .safetensors, images or WAV files"
                )
            self._files += data
            if others := [str(each.relative_to(path)) for each in sorted({*found} - {*data})]:
                more = f" and {len(others) - _NAMES_SHOWN} more" * (len(others) > _NAMES_SHOWN)
                named = ", ".join(others[:_NAMES_SHOWN]) + more
                self.left_out.append(f"{len(data)} files of {path} were read, and not {named}")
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
        if self._preprocess and path.suffix.lower() == _TEXT:
            lines = filter(str.strip, files.read_text(path).splitlines())
            return [media_files.preprocessed(self._preprocess, (each,), path) for each in lines]
        is_media = path.suffix.lower() in (*media_files.image_suffixes(), *media_files.SOUNDS)
        if not (is_media or path.suffix.lower() in SUFFIXES):
            raise InputError(
                f"cannot read {path}: expected a .npy, .npz or .pt file, "
                "or .safetensors, an image or WAV. Lines in a .txt file need --preprocess"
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
    """All files under a folder that are not hidden, in the order of their numbers."""
    return sorted(files.files_under(path), key=lambda each: natural_order(str(each)))


def is_data(path: Path) -> bool:
    return path.suffix.lower() in (
        *SUFFIXES,
        *media_files.image_suffixes(),
        *media_files.SOUNDS,
        _TEXT,
    )


def _of_one_kind(found: Sequence[Path], takes_media: bool) -> list[Path]:
    """A folder's data is its tensors, its images or its sounds. The others are labels or previews.

    It is the kind with the most files, or the tensors if nothing makes inputs of the others.
    """
    kinds = (SUFFIXES, media_files.image_suffixes(), media_files.SOUNDS)
    tensors, *media = ([x for x in found if x.suffix.lower() in each] for each in kinds)
    return max(tensors, *media, key=len) if takes_media or not tensors else tensors


def left_out_of(data: Sequence[Any]) -> list[str]:
    """A warning for each folder among this data, which may be by method, that has other files."""
    sources = (x for each in data for x in (each.values() if isinstance(each, Mapping) else [each]))
    return [x for each in sources if isinstance(each, CalibrationFiles) for x in each.left_out]
