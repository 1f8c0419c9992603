"""What a runner's build holds, and what it lacks for a given program."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowerdeck.errors import InputError
from lowerdeck.pte import Pte, is_built_in
from lowerdeck.util import files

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
        files.write_whole(folder / MANIFEST_NAME, json.dumps(self.to_dict(), indent=2).encode())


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
