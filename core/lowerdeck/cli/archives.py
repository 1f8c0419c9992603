"""Reads a .pt2, and says what a file is when it is one of the things that get taken for one."""

import re
import zipfile
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2

from lowerdeck.errors import InputError, first_line
from lowerdeck.util import files, limits

_SAVE = "torch.export.save(torch.export.export(model, inputs), 'model.pt2')"
_WEIGHTS = (
    "and no graph: load it into its module, in a function that you name as file.py:function "
    f"or before {_SAVE}"
)
_PICKLED = f"is from torch.save, so it holds a state dict or a pickled module, {_WEIGHTS}"
_OLD_PICKLE = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"  # torch.save's magic number, before zip files


def load_archive(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise InputError(f"cannot read {path}: No such file")
    if path.suffix == ".py":
        raise InputError(
            f"name the function that returns the model and its inputs, as {path}:function"
        )
    files.keep(path)
    limits.require_size(path, path.stat().st_size)
    from lowerdeck.pte.registered import load_edge_ops

    try:
        names = _members(path)
        problem = _other_kind(path, names)
        if not problem and _has_other_ops(path):
            load_edge_ops()
        program = None if problem else _read(path, names)
    except Exception as error:  # Reading one runs its author's code, which can raise anything.
        cause = first_line(error.__cause__ or error)
        raise InputError(
            f"{path} is not a readable .pt2 file from torch.export.save ({cause})"
        ) from error
    if program is None:
        problem = problem or f"holds no exported program: write one with {_SAVE}"
        raise InputError(f"{path} {problem}")
    return program


def _members(path: Path) -> set[str]:
    """What a zip file holds, without the one folder that torch puts around it."""
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        return {name.split("/", 1)[-1] for name in archive.namelist()}


def _has_other_ops(path: Path) -> bool:
    """Whether it calls ops that PyTorch lacks, which have to be defined before it is read."""
    with zipfile.ZipFile(path) as archive:
        graphs = (archive.read(name) for name in archive.namelist() if name.endswith(".json"))
        return any(re.search(rb"torch\.ops\.(?!aten\.|higher_order\.)", each) for each in graphs)


def _other_kind(path: Path, names: set[str]) -> str | None:
    with path.open("rb") as file:
        start = file.read(10)
    if "constants.pkl" in names:
        return (
            f"is a TorchScript file, which cannot be lowered: save the original module with {_SAVE}"
        )
    if "data.pkl" in names or start.startswith(_OLD_PICKLE):
        return _PICKLED
    if start[4:6] == b"ET":
        return "is an ExecuTorch program, which is already lowered: `lowerdeck run` runs it"
    if start[8:] == b'{"':
        return f"is a safetensors file, so it holds a state dict {_WEIGHTS}"
    return None if names else "is truncated, or is not a .pt2 file from torch.export.save"


def _read(path: Path, names: set[str]) -> ExportedProgram | None:
    with path.open("rb") as file:
        if "serialized_exported_program.json" in names:  # as PyTorch 2.7 wrote them
            return torch.export.load(file)
        # `torch.export.load` would only log why this fails.
        return load_pt2(file).exported_programs.get("model")
