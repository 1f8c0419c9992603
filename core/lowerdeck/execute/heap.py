"""Measures the memory that the stock runtime takes for a program, its delegates' included."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lowerdeck.execute.stock import Executor, StockExecutor

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS.split())


_mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)  # glibc's


def _in_use() -> int:
    assert _mallinfo
    _mallinfo.restype = _Mallinfo2
    found = _mallinfo()
    return found.hblkhd + found.uordblks


class HeapMeter:
    """Adds up what the heap grows by while a program loads and runs.

    XNNPACK's workspace never shrinks, and all loaded programs share it. So while another is
    loaded there is no figure.
    """

    def __init__(self, load: Callable[[], Executor]) -> None:
        self._load = load
        self.bytes: int | None = None

    def load(self) -> Executor:
        if StockExecutor.loaded or not _mallinfo:
            return self._load()
        before, executor = _in_use(), self._load()
        self.bytes = max(_in_use() - before, 0)
        return _Metered(self, executor)


class _Metered:
    def __init__(self, meter: HeapMeter, executor: Executor) -> None:
        self._meter, self._executor = meter, executor

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        before, outputs = _in_use(), self._executor.run(method, inputs)
        copies = sum(x.nbytes for x in outputs if isinstance(x, torch.Tensor))
        self._meter.bytes = (self._meter.bytes or 0) + max(_in_use() - before - copies, 0)
        return outputs
