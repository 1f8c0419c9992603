"""Runs a .pte on the stock runtime and Qualcomm's x86 HTP emulator, in a worker."""

import functools
import hashlib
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

# A program's digest, and a number that tells two loads of it apart.
_Key = tuple[bytes, int]
_numbers = itertools.count()
_alive: "weakref.WeakValueDictionary[_Key, Emulator]" = weakref.WeakValueDictionary()
# In the worker.
_loaded: dict[_Key, stock.StockExecutor] = {}


class Emulator:
    def __init__(self, pte: Pte, artifacts: Mapping[str, bytes]) -> None:
        self._pte, self._folder = pte.data, sdk.library_folder()
        self._worker = _worker(self._folder, options.soc_of(pte))
        self._key = hashlib.sha256(pte.data).digest(), next(_numbers)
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


@functools.cache
def _worker(folder: Path, soc: str) -> Worker:
    """A process can set the libraries up for one SoC only."""
    return Worker()


def _is_loaded(key: _Key) -> bool:
    return key in _loaded


def _load(folder: Path, key: _Key, pte: bytes, alive: list[_Key]) -> None:
    # Loads of one program share their QNN context, and freeing any of them frees it for all.
    wanted = {digest for digest, _ in alive}
    for unused in [other for other in _loaded if other[0] not in wanted]:
        del _loaded[unused]
    if sdk.BACKEND_ID not in stock.stock_delegates():
        raise ExecutionError(
            f"this build of the ExecuTorch runtime has no {sdk.BACKEND_ID}", "load"
        )
    sdk.load_libraries(folder)
    _loaded[key] = stock.StockExecutor(pte)


def _run(key: _Key, method: str, inputs: list[Any]) -> list[Any]:
    return _loaded[key].run(method, inputs)
