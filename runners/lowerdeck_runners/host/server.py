"""Runs programs in one process of a built host runner, which is slow to start under QEMU."""

import contextlib
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowerdeck.errors import ExecutionError, InputError
from lowerdeck.execute import tensor_files
from lowerdeck.pte import Pte


class Server:
    """An `Executor` for the program that it was last given. A failure ends only that program."""

    def __init__(self, command: Sequence[str], folder: Path, repeat: int = 0) -> None:
        self.figures: dict[str, float] = {}  # of the last run's timed repeats
        self._command, self._folder, self._repeat = command, folder, repeat
        self._process: subprocess.Popen[str] | None = None
        self._loads = 0

    def loaded(self, pte: Pte, flags: Sequence[str] = ()) -> "Server":
        """Start on this program, with its mutable buffers at their first values.

        `flags` tell the runner how to load it.
        """
        (self._folder / f"{self._loads}.pte").unlink(missing_ok=True)
        self._pte, self._flags, self._loads = pte, flags, self._loads + 1
        (self._folder / f"{self._loads}.pte").write_bytes(pte.data)
        return self

    def restarted(self) -> "Server":
        """Gives mutable buffers their first values back."""
        self._answer("--reset")
        return self

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        if re.search(r"[\t\r\n]", method):
            raise InputError(f"the host runner takes no tab or line break in a name: {method!r}")
        words = [f"{self._loads}.pte", "--method", method, "--repeat", str(self._repeat), "-o", "."]
        words += self._flags
        for index, value in enumerate(x for x in inputs if isinstance(x, torch.Tensor)):
            np.save(self._folder / f"input_{index}.npy", tensor_files.as_array(value.contiguous()))
            words.append(f"input_{index}.npy")
        count = len(self._pte.plans[method].outputs)
        paths = [self._folder / f"output_{index}.npy" for index in range(count)]
        for path in paths:
            path.unlink(missing_ok=True)
        timings = re.findall(r"(\w+_ms) ([\d.]+)", self._answer("\t".join(words)))
        self.figures = {name: float(value) for name, value in timings}
        return [tensor_files.read(path) if path.exists() else None for path in paths]

    def close(self) -> None:
        if self._process:
            with self._process as process:
                process.kill()
            self._process = None

    def _answer(self, request: str) -> str:
        if self._process is None:
            self._process = subprocess.Popen(
                [*self._command, "--serve"],
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):  # What it printed says why it has gone.
            os.write(self._process.stdin.fileno(), f"{request}\n".encode())
        printed = ""
        for line in self._process.stdout:
            if line == "done\n":
                return printed
            printed += line
        status = self._process.wait()
        self.close()
        raise ExecutionError(
            f"the host runner failed with status {status}: {printed.strip()[-500:]}"
        )
