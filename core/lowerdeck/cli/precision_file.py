"""The file in which `--save-precision` keeps a choice of formats, for `--precision-file`."""

import json
from collections.abc import Mapping
from pathlib import Path

from lowerdeck.errors import InputError
from lowerdeck.util import files

VERSION = 1


def encoded(precision: Mapping[str, str]) -> bytes:
    return (json.dumps({"version": VERSION, "precision": precision}, indent=1) + "\n").encode()


def read(path: Path) -> dict[str, str]:
    try:
        content = json.loads(files.read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    match content:
        case {"version": int(version)} if version > VERSION:
            raise InputError(f"{path} is of version {version}, which needs a later Lowerdeck")
        case {"version": 1, "precision": dict(chosen)} if all(
            isinstance(name, str) for name in chosen.values()
        ):
            return chosen
    raise InputError(f"{path} is not a file that --save-precision wrote")
