"""Talks to a running image over its standard input and output, as project/main.c describes."""

import os
import selectors
import struct
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from lowerdeck.errors import ExecutionError, InputError
from lowerdeck.pte import choose_method
from lowerdeck_runners.baremetal.methods import Method
from lowerdeck_runners.baremetal.tensors import Tensor, as_bytes, dense_strides

# Answers one of the board's own messages, whose tag has been read.
Service = Callable[["Session"], None]

_FINISHED, _STEP_DONE, _RESTART = 0, 0x100, 2**32 - 1
_PROBLEMS = (  # by ld_status, from 1
    "an index is out of range",
    "an integer was divided by zero",
    "a delegate failed",
    "a kernel failed",
    "there is no such method",
    "the arena is not usable",
    "the self-test found damaged weights",
    "the self-test found a wrong result",
)


class Session:
    """An `Executor`: mutable buffers keep their values until it is closed."""

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        methods: Sequence[Method],
        timeout: float,
        services: Mapping[int, Service] | None = None,
        steps: Sequence[tuple[int, str]] = (),
    ) -> None:
        """`timeout` is how many seconds the image may stay silent. `steps` are a profile's ops."""
        self.instructions = 0  # of the last run
        self.profile: Counter[str] = Counter()  # those of each of its ops, by number and title
        self.by_position: Counter[int] = Counter()  # the same, by the call's place in the .pte
        self._methods, self._timeout, self._steps = methods, timeout, steps
        self._services = {**(services or {}), _STEP_DONE: Session._count_step}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, cwd=folder, stdin=pipe, stdout=pipe, stderr=self._log
        )
        assert self._process.stdin and self._process.stdout
        self._to, self._from = self._process.stdin, self._process.stdout
        os.set_blocking(self._to.fileno(), False)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._to, self._from, self._log):
            stream.close()

    def restarted(self) -> "Session":
        """Gives mutable buffers their first values back."""
        self.write(struct.pack("<I", _RESTART))
        return self

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        names = [each.name for each in self._methods]
        number = names.index(choose_method(names, method))
        chosen = self._methods[number]
        pairs = zip(chosen.inputs, inputs, strict=True)
        data = [stored(slot, value) for slot, value in pairs if isinstance(slot, Tensor)]
        self.write(b"".join([struct.pack("<I", number), *data]))
        self.profile, self.by_position = Counter(), Counter()
        while (tag := self.read_numbers("I")[0]) != _FINISHED:
            if tag not in self._services:
                self._process.kill()
                raise ExecutionError("the firmware sent something other than an answer")
            self._services[tag](self)
        status, after_last_step = self.read_numbers("IQ")
        self.instructions = self.profile.total() + after_last_step
        if status:
            problem = dict(enumerate(_PROBLEMS, 1)).get(status, f"status {status}")
            raise ExecutionError(f"{method} stopped: {problem}{self._told()}")
        return [x.read(self.read(x.nbytes)) if isinstance(x, Tensor) else x for x in chosen.outputs]

    def _count_step(self) -> None:
        step, instructions = self.read_numbers("IQ")
        position, title = self._steps[step]
        self.profile[f"{step} {title}"] += instructions
        self.by_position[position] += instructions

    def read_numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.read(struct.calcsize(f"<{layout}")))

    def read(self, size: int) -> bytes:
        data, deadline = bytearray(), time.monotonic() + self._timeout
        while len(data) < size:
            self._wait(self._from, selectors.EVENT_READ, deadline)
            chunk = os.read(self._from.fileno(), min(size - len(data), 2**20))
            if not chunk:
                raise self._ended()
            data += chunk
        return bytes(data)

    def write(self, data: bytes) -> None:
        rest, deadline = memoryview(data), time.monotonic() + self._timeout
        while rest:
            self._wait(self._to, selectors.EVENT_WRITE, deadline)
            try:
                rest = rest[os.write(self._to.fileno(), rest) :]
            except BrokenPipeError:
                raise self._ended() from None

    def _wait(self, stream: Any, event: int, deadline: float) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(stream, event)
            if not selector.select(max(deadline - time.monotonic(), 0)):
                self._process.kill()
                raise ExecutionError(
                    f"the firmware did not answer within {self._timeout:g} s: it hangs, or needs "
                    "a longer --timeout"
                )

    def _ended(self) -> ExecutionError:
        try:
            status = self._process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            return ExecutionError("the firmware closed its stream")
        return ExecutionError(f"the firmware ended with status {status}{self._told()}")

    def _told(self) -> str:
        """What the firmware wrote to its log, without the emulator's warnings."""
        log = os.pread(self._log.fileno(), 2000, 0)
        lines = log.decode(errors="replace").splitlines()
        told = "\n".join(line for line in lines if ": warning: " not in line)
        return told and f": {told}"


def stored(slot: Tensor, value: Any) -> bytes:
    """The bytes of `value`, in the order in which the program keeps them."""
    if not isinstance(value, torch.Tensor) or (value.dtype, value.shape) != (
        slot.dtype,
        slot.shape,
    ):
        raise InputError(f"an input must be a tensor {slot}")
    if slot.strides == dense_strides(slot.shape):
        return as_bytes(value)
    return as_bytes(value.permute(sorted(range(slot.ndim), key=lambda dim: -slot.strides[dim])))
