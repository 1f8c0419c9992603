"""Runs a .pte on the unmodified ExecuTorch runtime."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch

from lowerdeck.errors import ExecutionError
from lowerdeck.pte.registered import python_runtime, stock_delegates, stock_kernels

__all__ = ["Executor", "StockExecutor", "native_errors", "stock_delegates", "stock_kernels"]

_LOG_PREFIX = re.compile(r"^(\[[\w.]+:\d+\]|[EIWF] [\d:.]+ executorch:[\w.]+:\d+\]) ?")
_HARMLESS = ("cpuinfo_utils", "threadpool", "InternalConsistency")


class Executor(Protocol):
    """A loaded program. Its mutable buffers keep their values from call to call."""

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]: ...


class StockExecutor:
    def __init__(self, pte: bytes, weights: bytes | None = None) -> None:
        with contextlib.ExitStack() as stack:
            path = None
            if weights is not None:
                # The runtime reads a .ptd only from a file, which it keeps open.
                file = stack.enter_context(tempfile.NamedTemporaryFile(suffix=".ptd"))
                file.write(weights)
                file.flush()
                path = file.name
            with native_errors("load"):
                # The methods point into the program, so it has to outlive them.
                self._program = python_runtime().load_program(pte, data_path=path)

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        with native_errors("load"):
            loaded = self._program.load_method(method)
        with native_errors("run"):
            values = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
            return list(loaded.execute(values))


@contextlib.contextmanager
def native_errors(phase: str) -> Iterator[None]:
    """Catch what native code writes to stderr: it is the only account of why a call failed."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as log:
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
            if os.environ.get("LOWERDECK_VERBOSE"):
                log.seek(0)
                os.write(2, log.read())
