"""The folder beside a language model's program, with its tokenizer and its settings."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import transformers

from lowerdeck.errors import InputError, first_line
from lowerdeck.util.own_files import OwnFiles

_SECONDS_TO_SAVE = 60


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    """`name` may also be a tokenizer.json."""
    try:
        if Path(name).is_file():
            return transformers.PreTrainedTokenizerFast(tokenizer_file=name)
        return transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
    except Exception as error:  # For a malformed file, the library raises a bare `Exception`.
        raise InputError(f"cannot load a tokenizer from {name}: {first_line(error)}") from error


def files_of(*parts: Any) -> dict[Path, bytes]:
    """What a tokenizer and its like save, by the paths within their folder."""
    with tempfile.TemporaryDirectory() as folder:
        for each in parts:
            each.save_pretrained(folder)
        found = (path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder): path.read_bytes() for path in found}


def saver(contents: Mapping[Path, bytes], folder: Path) -> Callable[[], None]:
    """A function that saves those files. It is refused now if that would lose a user's file."""
    placed = {folder / path: data for path, data in contents.items()}
    own = OwnFiles(folder, "tokenizer", _saved_with_program(folder).__contains__)
    own.require_replaceable(placed)
    # What another tokenizer left, such as its chat template, would be loaded with this one.
    return lambda: own.write(placed, prune=True)


def _saved_with_program(folder: Path) -> set[Path]:
    """Earlier releases kept no record, and wrote these files at once, just before the program."""
    first, program = folder / "tokenizer_config.json", folder.with_suffix(".pte")
    if not (first.is_file() and program.is_file()):
        return set()
    times = {path: path.stat().st_mtime for path in folder.rglob("*") if path.is_file()}
    end = program.stat().st_mtime
    return {
        path
        for path, time in times.items()
        if abs(time - times[first]) < 1 and end - _SECONDS_TO_SAVE < time <= end
    }
