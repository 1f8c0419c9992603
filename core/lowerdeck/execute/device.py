"""Runs programs on the user's own device, through a function or a command."""

import inspect
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from lowerdeck.errors import ExecutionError, InputError, first_line
from lowerdeck.execute import tensor_files
from lowerdeck.pte import Pte

_SECONDS = 600


class OnDevice:
    """An `Executor` that calls `run(method, inputs)`, with `program=` if that takes it."""

    def __init__(self, run: Callable[..., Any], program: bytes) -> None:
        self._run, self._given = run, {"program": program} if takes_program(run) else {}

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        outputs = pytree.tree_leaves(self._run(method, list(inputs), **self._given))
        return [torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x for x in outputs]


def takes_program(run: Callable[..., Any]) -> bool:
    return "program" in inspect.signature(run).parameters


class DeviceCommand:
    """A `run` that starts a program with the host runner's arguments, once for each call."""

    def __init__(self, command: str) -> None:
        try:
            self._words = shlex.split(command)
        except ValueError as error:
            raise InputError(f"--device-command: {error}") from None
        if not self._words:
            raise InputError("--device-command is empty")

    def __call__(self, method: str, inputs: Sequence[Any], program: bytes) -> list[Any]:
        with tempfile.TemporaryDirectory(prefix="lowerdeck-device-") as name:
            folder, tensors = Path(name), [x for x in inputs if isinstance(x, torch.Tensor)]
            paths = [
                folder / "model.pte",
                *(folder / f"input_{n}.npy" for n in range(len(tensors))),
            ]
            paths[0].write_bytes(program)
            for path, value in zip(paths[1:], tensors, strict=True):
                np.save(path, tensor_files.as_array(value.contiguous()))
            self._start([*map(str, paths), "--method", method, "--output", name])
            plan = Pte(program).plans[method]
            results = [folder / f"output_{n}.npy" for n in range(len(plan.outputs))]
            if results and not results[0].exists():
                raise ExecutionError(f"{self._words[0]} left no {results[0].name} in its --output")
            return [tensor_files.read(path) for path in results if path.exists()]

    def _start(self, arguments: Sequence[str]) -> None:
        try:
            done = subprocess.run(
                [*self._words, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_SECONDS,
            )
        except OSError as error:
            raise InputError(f"--device-command does not start: {first_line(error)}") from None
        except subprocess.TimeoutExpired:
            raise ExecutionError(f"{self._words[0]} did not end within {_SECONDS} s") from None
        if done.returncode:
            told = (done.stderr or done.stdout).strip()[-500:]
            raise ExecutionError(f"{self._words[0]} failed with status {done.returncode}: {told}")
