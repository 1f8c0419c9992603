"""Chooses what runs a .pte on this machine, from the delegates that it calls."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path

from lowerdeck import registry
from lowerdeck.errors import ExecutionError
from lowerdeck.execute import stock
from lowerdeck.pte import Pte, weights_file
from lowerdeck.util import files

# Files that a backend needs beside the .pte to run it here, by their paths within one folder.
Artifacts = Mapping[str, bytes]


def load(
    pte: bytes, needs: list[str], artifacts: Artifacts, weights: bytes | None = None
) -> stock.Executor:
    """A backend's loader takes a `Pte` and the artifacts. Without one, the stock runtime does.

    `needs` is `Pte.needs`, which a caller that has just emitted the program knows without reading.
    """
    for backend in registry.backends():
        for delegate in set(needs) & set(backend.loaders):
            if missing := backend.missing:
                raise ExecutionError(
                    f"{delegate} needs {missing[0].name}: {missing[0].install}", "load"
                )
            whole = Pte(pte) if weights is None else weights_file.joined(Pte(pte), weights)
            return pkgutil.resolve_name(backend.loaders[delegate])(whole, artifacts)
    if unknown := sorted(set(needs) - set(stock.stock_delegates())):
        raise ExecutionError(f"nothing installed can run {unknown[0]}", "load")
    return stock.StockExecutor(pte, weights)


def artifacts_folder(pte_path: Path) -> Path:
    return pte_path.with_suffix(".artifacts")


def read_artifacts(folder: Path) -> dict[str, bytes]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): files.read_bytes(path) for path in paths}
