"""Chooses what runs a .pte on this machine, from the delegates that it calls."""

import pkgutil
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lowerdeck import registry
from lowerdeck.errors import MissingExecutor
from lowerdeck.execute import stock
from lowerdeck.execute.hybrid import HybridExecutor
from lowerdeck.pte import Pte, weights_file
from lowerdeck.pte.registered import load_llm_kernels
from lowerdeck.util import files

# Files that a backend needs beside the .pte to run it here, by their paths within one folder.
Artifacts = Mapping[str, bytes]


def load(
    pte: bytes, needs: list[str], artifacts: Artifacts, weights: bytes | None = None
) -> stock.Executor:
    """A backend's loader takes a `Pte` and the artifacts. Without one, the stock runtime does.

    `needs` is `Pte.needs`, which a caller that has just emitted the program knows without reading.
    It may also name the user's own kernels, which PyTorch is to run.
    """
    if "llama" in needs:
        load_llm_kernels()
        needs = [name for name in needs if name != "llama"]
    own = [name for name in needs if "::" in name]
    needs = [name for name in needs if name not in own]
    for backend in registry.backends():
        for delegate in set(needs) & set(backend.loaders):
            if missing := backend.missing:
                raise MissingExecutor(f"{delegate} needs {missing[0].name}: {missing[0].install}")
            whole = Pte(pte) if weights is None else weights_file.joined(Pte(pte), weights)
            weights_file.require_complete(whole)
            return _OneAtATime(pkgutil.resolve_name(backend.loaders[delegate])(whole, artifacts))
    if unknown := sorted(set(needs) - set(stock.stock_delegates())):
        raise MissingExecutor(f"nothing installed can run {unknown[0]}")
    if own:
        whole = Pte(pte) if weights is None else weights_file.joined(Pte(pte), weights)
        return _OneAtATime(HybridExecutor(whole, {}))
    return stock.StockExecutor(pte, weights)


class _OneAtATime:
    """A loaded program has one set of buffers, so calls from several threads take turns."""

    def __init__(self, executor: stock.Executor) -> None:
        self._executor, self._turn = executor, threading.Lock()

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        with self._turn:
            return self._executor.run(method, inputs)


def artifacts_folder(pte_path: Path) -> Path:
    return files.found_beside(pte_path, ".artifacts")


def read_artifacts(folder: Path) -> dict[str, bytes]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): files.read_bytes(path) for path in paths}
