"""Runs calls in another process, so that a native crash or a hang costs one call."""

import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any

_LOG_TAIL = 600
_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


class WorkerDied(Exception):
    """The process ended during a call. The message says how, with the last that it printed."""


class WorkerTimedOut(WorkerDied):
    pass


class _InWorker(Exception):
    """The traceback of an error that was raised in the other process."""


class Worker:
    """A process that starts on first use, and again after it has died.

    It is a fresh interpreter. It is not forked, which macOS does not survive once the runtime is
    loaded, and unlike multiprocessing it never imports the user's main module.
    """

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._stop: weakref.finalize | None = None
        self._lock = threading.Lock()
        self.calls = 0  # made on the present process
        _workers.add(self)

    def call(self, function: Callable[..., Any], *args: Any, timeout: float | None = None) -> Any:
        """Return or raise what `function(*args)` does. All of it must be picklable."""
        request = _pickled((function, args))
        with self._lock:
            if not (self._stop and self._stop.alive):
                self._start()
            self.calls += 1
            self._log_start = os.fstat(self._log.fileno()).st_size
            try:
                self._connection.send_bytes(request)
                if not self._connection.poll(timeout):
                    raise WorkerTimedOut(f"it did not finish within {timeout:g} s")
                trace, result = pickle.loads(self._connection.recv_bytes())
            except (EOFError, OSError):
                status, printed = self._process.wait(), self.output()[-_LOG_TAIL:].strip()
                how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
                self.close()
                raise WorkerDied(
                    f"it died with {how}" + (f": {printed}" if printed else "")
                ) from None
            except BaseException:
                self.close()
                raise
        if trace:
            raise result from _InWorker(trace)
        return result

    def output(self) -> str:
        """What the process printed during the last call."""
        size = os.fstat(self._log.fileno()).st_size - self._log_start
        return os.pread(self._log.fileno(), size, self._log_start).decode(errors="replace")

    def close(self) -> None:
        if self._stop:
            self._stop()
        self.calls = 0

    def _disown(self) -> None:
        if self._stop:
            self._stop.detach()
        self._lock, self.calls = threading.Lock(), 0

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with theirs:
            self._process = subprocess.Popen(
                # With -P, a file in the current folder cannot take the place of a library.
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=environment | self._environment,
                start_new_session=True,
            )
        self._stop = weakref.finalize(self, _kill, self._process, self._connection)


def _kill(process: subprocess.Popen, connection: Connection) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    connection.close()


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def _disown_all() -> None:
    """A forked copy of this process starts workers of its own, and leaves ours alone."""
    for worker in _workers:
        worker._disown()


os.register_at_fork(after_in_child=_disown_all)


class _Pickler(pickle.Pickler):
    """Tensors go in torch's own format: plain pickling loses newer dtypes, such as uint16."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")  # Some workers do without it, to start quickly.
        if torch is None or type(value) is not torch.Tensor:
            return NotImplemented
        file = io.BytesIO()
        torch.save(value, file)
        return torch.load, (io.BytesIO(file.getvalue()),)


def _pickled(value: Any) -> memoryview:
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)  # Earlier ones copy each array twice.
    return file.getbuffer()


def _serve(connection: Connection) -> None:
    os.set_inheritable(connection.fileno(), False)
    threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()
    with contextlib.suppress(EOFError):
        while request := connection.recv_bytes():
            try:
                function, args = pickle.loads(request)
                reply = _pickled((None, function(*args)))
            except Exception as error:  # The caller raises it again.
                reply = _pickled((traceback.format_exc(), error))
            sys.stdout.flush()
            connection.send_bytes(reply)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
