"""What a runner's build holds, and what it lacks for a given program."""

import dataclasses
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowerdeck.errors import InputError
from lowerdeck.pte import Pte, is_built_in
from lowerdeck.util import files
from lowerdeck.util.own_files import OwnFiles

MANIFEST_VERSION = 1
MANIFEST_NAME = "manifest.json"


@dataclass
class Manifest:
    """What one build holds. `sizes` are in bytes, such as "flash" and "ram"."""

    runner: str
    executable: str  # relative to the build's folder
    kernels: list[str]
    delegates: list[str]
    libraries: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    requires: dict[str, str] = field(default_factory=dict)  # the least versions of vendors' SDKs

    def to_dict(self) -> dict[str, Any]:
        return {"version": MANIFEST_VERSION, **dataclasses.asdict(self)}

    def save(self, folder: Path) -> None:
        text = json.dumps(self.to_dict(), indent=2)
        own_files(folder, self.executable).write({folder / MANIFEST_NAME: text.encode()})


def own_files(
    folder: Path, executable: str, could_be_ours: Callable[[Path], bool] = lambda path: True
) -> OwnFiles:
    """The files of a runner's build.

    Earlier releases kept no record of them. They wrote the manifest last, so a file that is newer
    was edited since.
    """

    def is_from_earlier_build(path: Path) -> bool:
        try:
            text = (manifest := folder / MANIFEST_NAME).read_text("utf-8")
            data = json.loads(text)
            built = Manifest(**{key: value for key, value in data.items() if key != "version"})
        except (OSError, ValueError, TypeError, AttributeError):
            return False
        if path == manifest:
            return text == json.dumps(data, indent=2)
        is_older = path.stat().st_mtime_ns <= manifest.stat().st_mtime_ns
        return built.executable == executable and is_older and could_be_ours(path)

    return OwnFiles(folder, "runner", is_from_earlier_build)


@dataclass(frozen=True)
class Contents:
    """From a manifest, or from a list of names for a stock runtime that was built elsewhere."""

    kernels: frozenset[str]
    delegates: frozenset[str] | None  # None if the list names none, and so says nothing of them
    has_built_ins: bool

    @classmethod
    def load(cls, path: Path) -> "Contents":
        path = path / MANIFEST_NAME if path.is_dir() else path
        try:
            text = files.read_text(path)
            if not text.lstrip().startswith("{"):
                return cls._from_list(text, path)
            data = json.loads(text)
            if data["version"] > MANIFEST_VERSION:
                raise InputError(
                    f"{path} has format version {data['version']}: upgrade Lowerdeck to read it"
                )
            return cls(frozenset(data["kernels"]), frozenset(data["delegates"]), False)
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a runner's manifest ({error!r})") from None

    @classmethod
    def _from_list(cls, text: str, path: Path) -> "Contents":
        """Names stand between spaces, commas or semicolons, as `lowerdeck kernels` prints them."""
        uncommented = " ".join(line.partition("#")[0] for line in text.splitlines())
        words = set(re.findall(r"""[^\s,;"'\[\]]+""", uncommented)) - {"kernel", "delegate"}
        if odd := sorted(word for word in words if not re.fullmatch(r"\w+(::[\w.]+)?", word)):
            raise InputError(f"{path}: {odd[0]!r} is not a kernel's name, such as aten::add.out")
        kernels = frozenset(word for word in words if "::" in word)
        return cls(kernels, frozenset(words - kernels) or None, True)

    def missing_for(self, pte: Pte) -> tuple[list[str], list[str]]:
        """The kernels, and the delegates."""
        needed = [name for name in pte.kernels if not (self.has_built_ins and is_built_in(name))]
        delegates = pte.delegates if self.delegates is None else self.delegates
        return (
            [name for name in needed if name not in self.kernels],
            [name for name in pte.delegates if name not in delegates],
        )
