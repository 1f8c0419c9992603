"""Runs a .pte on the unmodified ExecuTorch runtime."""

import contextlib
import os
import re
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Protocol

import torch

from lowerdeck.errors import ExecutionError, InputError
from lowerdeck.pte import Pte, weights_file
from lowerdeck.pte.guards import guard_at
from lowerdeck.pte.registered import python_runtime, stock_delegates, stock_kernels

__all__ = ["Executor", "StockExecutor", "native_errors", "stock_delegates", "stock_kernels"]

_LOG_PREFIX = re.compile(r"^(\[[\w.]+:\d+\]|[EIWF] [\d:.]+ executorch:[\w.]+:\d+\]) ?")
# Error::NotFound or Error::InvalidExternalData, for a key of the named data.
_NO_SUCH_DATA = re.compile(r"error: 0x2[04]\b.*\bkey\b|\bkey\b.*error: 0x2[04]\b", re.S)
_FAILED_AT = re.compile(r"failed at instruction 0:(\d+) in operator executorch_prim::")
_HARMLESS = ("cpuinfo_utils", "threadpool", "InternalConsistency")
# A process has one stderr, so only one thread at a time can take it over.
_stderr = threading.RLock()


class Executor(Protocol):
    """A loaded program. Its mutable buffers keep their values from call to call."""

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]: ...


class StockExecutor:
    loaded: ClassVar["weakref.WeakSet[StockExecutor]"] = weakref.WeakSet()

    def __init__(self, pte: bytes, weights: bytes | None = None, stateless: bool = False) -> None:
        # The runtime reads a .ptd only from a file, which it keeps open.
        with tempfile.NamedTemporaryFile(suffix=".ptd") as file, native_errors("load"):
            file.write(weights_file.empty() if weights is None else weights)
            file.flush()
            # The methods point into the program, so it has to outlive them.
            self._program = python_runtime().load_program(pte, data_path=file.name)
        self._pte = pte
        self.loaded.add(self)
        # Loading a method of an older program sets the buffers that others share, too.
        names = () if stateless else self._program.method_names
        for name in names if len(names) > 1 else ():
            with contextlib.suppress(ExecutionError), native_errors("load"):  # `run` reports it.
                self._program.load_method(name)

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        try:
            with native_errors("load"):
                loaded = self._program.load_method(method)
        except ExecutionError as error:
            if _NO_SUCH_DATA.search(str(error)):
                raise ExecutionError(weights_file.MISSING, "load") from error
            raise
        try:
            with native_errors("run"):
                values = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
                return list(loaded.execute(values))
        except ExecutionError as error:
            found = _FAILED_AT.search(str(error))
            if guard := found and guard_at(Pte(self._pte).plans[method], int(found[1])):
                raise InputError(f"the model was exported only for inputs where {guard}") from None
            raise


@contextlib.contextmanager
def native_errors(phase: str, quiet: bool = False) -> Iterator[None]:
    """Catch what native code writes to stderr: it is the only account of why a call failed."""
    with _stderr, tempfile.TemporaryFile() as log:
        sys.stderr.flush()
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        except RuntimeError as error:
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()
            told = [
                _LOG_PREFIX.sub("", line) for line in lines if not any(w in line for w in _HARMLESS)
            ]
            raise ExecutionError("; ".join([*told[:2], str(error)]), phase) from error
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            log.seek(0)
            # What the runtime did not write is another thread's, and must not be lost.
            for line in log:
                ours = _LOG_PREFIX.match(line.decode(errors="replace"))
                if not (ours or quiet) or os.environ.get("LOWERDECK_VERBOSE"):
                    os.write(2, line)
