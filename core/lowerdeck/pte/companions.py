"""Names and saves the files that go beside a program: its weights and its artifacts."""

from collections.abc import Mapping
from pathlib import Path

from lowerdeck.errors import InputError
from lowerdeck.pte import weights_file
from lowerdeck.util import files
from lowerdeck.util.own_files import OwnFiles


def save(
    path: Path,
    program: bytes,
    weights: bytes | None,
    artifacts: Mapping[str, bytes],
    others: Mapping[Path, bytes],
) -> None:
    """Write all or nothing. `others` are more files that the user named."""
    ptd, folder = files.beside(path, ".ptd"), files.beside(path, ".artifacts")
    contents = {folder / name: data for name, data in artifacts.items()}
    if weights is not None:
        if path.suffix == ".ptd":
            raise InputError(f"{path} is the name that the weights need: choose a .pte")
        contents[ptd] = weights
    if contents:
        files.require_writable(path, *others, None if weights is None else ptd)

    def is_weights_of_replaced_program(found: Path) -> bool:
        return found == ptd and path.is_file() and weights_file.is_unedited(found, path)

    own = OwnFiles(path.parent, path.name, is_weights_of_replaced_program)
    own.write(contents, named={**others, path: program})
