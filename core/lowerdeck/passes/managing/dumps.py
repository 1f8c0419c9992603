"""Writes the graph after each pass of a lowering that changed it."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from torch.export import ExportedProgram

from lowerdeck.formats.graph_text import graph_text
from lowerdeck.util.own_files import OwnFiles

# Is called with a pass's name, and the program after it.
AfterPass = Callable[[str, ExportedProgram], None]


@contextlib.contextmanager
def dumping(folder: str | Path | None) -> Iterator[AfterPass | None]:
    """The files are written at the end, after an error too, in place of an earlier lowering's."""
    texts: dict[Path, bytes] = {}

    def after(name: str, program: ExportedProgram) -> None:
        text, stem = graph_text(program).encode(), re.sub(r"\W+", "_", name)
        if text != next(reversed(texts.values()), None):
            texts[Path(folder or "", f"{len(texts):03d}_{stem}.txt")] = text

    try:
        yield None if folder is None else after
    finally:
        if folder is not None and texts:
            Path(folder).mkdir(parents=True, exist_ok=True)
            OwnFiles(Path(folder), "graphs").write(texts, prune=True)
