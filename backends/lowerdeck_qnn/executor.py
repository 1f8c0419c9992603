"""Runs a .pte on the stock runtime and Qualcomm's x86 HTP emulator, in a worker."""

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from lowerdeck.errors import ExecutionError
from lowerdeck.execute import stock
from lowerdeck.pte import Pte
from lowerdeck.worker import Worker, WorkerDied
from lowerdeck_qnn import options, sdk
from lowerdeck_qnn.compiler import echo, how_it_died
from lowerdeck_qnn.sharing import unshared

# A delegate starts with this number, and then a signature of eight bytes.
_MAGIC = (0x5678ABCD).to_bytes(4, "little")
_HEADER_BYTES = 12
_numbers = itertools.count(1)
_alive: "weakref.WeakValueDictionary[int, Emulator]" = weakref.WeakValueDictionary()
# In the worker.
_loaded: dict[int, stock.StockExecutor] = {}


class Emulator:
    def __init__(self, pte: Pte, artifacts: Mapping[str, bytes]) -> None:
        if sdk.BACKEND_ID not in stock.stock_delegates():
            raise ExecutionError(
                f"this build of the ExecuTorch runtime has no {sdk.BACKEND_ID}", "load"
            )
        self._pte, self._folder = (
            _with_own_signatures(unshared(pte, artifacts)),
            sdk.library_folder(),
        )
        self._worker = _worker(self._folder, options.soc_of(pte))
        self._key = next(_numbers)
        _alive[self._key] = self

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        values = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
        try:
            if not self._worker.call(_is_loaded, self._key):
                self._worker.call(_load, self._folder, self._key, self._pte, list(_alive))
            outputs = self._worker.call(_run, self._key, method, values)
        except WorkerDied as death:
            raise ExecutionError(f"the HTP emulator failed: {how_it_died(death)}") from None
        echo(self._worker)
        return outputs


def _with_own_signatures(pte: Pte) -> bytes:
    """Delegates of one signature share a QNN context, even across programs and if they differ."""
    blobs = (bytes(blob.data[:_HEADER_BYTES]) for blob in pte.file.program.backend_delegate_data)
    data = pte.data
    for header in {header for header in blobs if header.startswith(_MAGIC)}:
        data = data.replace(header, _MAGIC + next(_numbers).to_bytes(8, "little"))
    return data


@functools.cache
def _worker(folder: Path, soc: str) -> Worker:
    """A process can set the libraries up for one SoC only."""
    return Worker()


def _is_loaded(key: int) -> bool:
    return key in _loaded


def _load(folder: Path, key: int, pte: bytes, alive: list[int]) -> None:
    for unused in _loaded.keys() - alive:
        del _loaded[unused]
    sdk.load_libraries(folder)
    _loaded[key] = stock.StockExecutor(pte)


def _run(key: int, method: str, inputs: list[Any]) -> list[Any]:
    return _loaded[key].run(method, inputs)
