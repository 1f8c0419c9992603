"""Runs a .pte on the stock runtime and Qualcomm's x86 HTP emulator, in a worker."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lowerdeck.errors import ExecutionError, MissingExecutor
from lowerdeck.execute import stock
from lowerdeck.execute.own_kernels import require_no_own_kernels
from lowerdeck.execute.remote import RemoteExecutor
from lowerdeck.pte import Pte
from lowerdeck.worker import Worker, WorkerDied
from lowerdeck_qnn import options, sdk
from lowerdeck_qnn.compiler import echo, how_it_died
from lowerdeck_qnn.sharing import unshared

# A delegate starts with this number, and then a signature of eight bytes.
_MAGIC = (0x5678ABCD).to_bytes(4, "little")
_HEADER_BYTES = 12
_numbers = itertools.count(1)


class Emulator(RemoteExecutor):
    def __init__(self, pte: Pte, artifacts: Mapping[str, bytes]) -> None:
        if sdk.BACKEND_ID not in stock.stock_delegates():
            raise MissingExecutor(f"this build of the ExecuTorch runtime has no {sdk.BACKEND_ID}")
        require_no_own_kernels(pte.kernels, "the runtime around QNN's emulator")
        data, folder = _with_own_signatures(unshared(pte, artifacts)), sdk.library_folder()
        worker = _worker(folder, options.soc_of(pte))
        super().__init__(worker, functools.partial(_load, folder, data))

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        try:
            outputs = super().run(method, inputs)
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


def _load(folder: Path, pte: bytes) -> stock.StockExecutor:
    sdk.load_libraries(folder)
    return stock.StockExecutor(pte)
