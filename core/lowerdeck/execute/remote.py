"""Keeps a loaded program in a worker, for a delegate that can crash or needs its own libraries."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lowerdeck.execute.stock import Executor
from lowerdeck.worker import Worker

_numbers = itertools.count(1)
_alive: "weakref.WeakValueDictionary[int, RemoteExecutor]" = weakref.WeakValueDictionary()
_loaded: dict[int, Executor] = {}  # in the worker


class RemoteExecutor:
    """`load` is called in the worker, and again after it has died. `run` may raise `WorkerDied`."""

    def __init__(self, worker: Worker, load: Callable[[], Executor]) -> None:
        self._worker, self._load, self._key = worker, load, next(_numbers)
        _alive[self._key] = self

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        if not self._worker.call(_is_loaded, self._key):
            self._worker.call(_load, self._key, self._load, list(_alive))
        values = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
        return self._worker.call(_run, self._key, method, values)


def _is_loaded(key: int) -> bool:
    return key in _loaded


def _load(key: int, load: Callable[[], Executor], alive: list[int]) -> None:
    for unused in _loaded.keys() - alive:
        del _loaded[unused]
    _loaded[key] = load()


def _run(key: int, method: str, inputs: list[Any]) -> list[Any]:
    return _loaded[key].run(method, inputs)
