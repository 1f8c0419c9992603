"""Calls a function in a copy of this process, so that a native crash or a hang costs one call."""

import multiprocessing
import os
import pickle
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from lowerdeck.worker import WorkerDied, WorkerTimedOut, serve


class Forked:
    """Unlike a `Worker`, it starts at once and has everything that this process has loaded."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._process: Any = None

    def __enter__(self) -> "Forked":
        return self

    def __exit__(self, *error: object) -> None:
        if self._process:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None

    def call(self, *args: Any, timeout: float | None = None) -> Any:
        if self._process is None:
            self._connection, theirs = multiprocessing.Pipe()
            with theirs:
                context = multiprocessing.get_context("fork")
                self._process = context.Process(target=self._serve, args=(theirs, os.getpid()))
                self._process.start()
        try:
            self._connection.send_bytes(pickle.dumps(args))
            if not self._connection.poll(timeout):
                self.__exit__()
                raise WorkerTimedOut(f"it did not finish within {timeout:g} s")
            failed, result = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self._process.join()
            status = self._process.exitcode
            self.__exit__()
            how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise WorkerDied(f"it died with {how}") from None
        if failed:
            raise result
        return result

    def _serve(self, connection: Connection, parent: int) -> None:
        self._connection.close()
        os.setsid()
        # OpenMP's threads do not survive a fork, and it would wait for them for ever.
        torch.set_num_threads(1)
        serve(connection, parent, lambda args: self._function(*args))
