"""Builds a program with this machine's C compiler, and runs it here."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import finalize

from lowerdeck.errors import ExecutionError
from lowerdeck.pte import Pte
from lowerdeck.registry import Requirement
from lowerdeck_runners import cmake
from lowerdeck_runners.baremetal.code import KernelSet
from lowerdeck_runners.baremetal.generate import PROJECT, generate
from lowerdeck_runners.baremetal.kernels import LIBRARY
from lowerdeck_runners.baremetal.session import Session


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


COMPILER = Requirement("a C compiler", "apt-get install gcc", lambda: shutil.which(_compiler()[0]))
# For tests: the sanitizers end the process at the first fault.
CHECKED = (
    *("-O1", "-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
    *("-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wno-overlength-strings", "-Werror"),
)


class NativeExecutor:
    """An `Executor` on the C kernels. Its process ends on `close`, or when it is collected."""

    def __init__(
        self,
        pte: Pte,
        kernels: KernelSet = LIBRARY,
        flags: Sequence[str] = ("-O2",),
        timeout: float = 600,
    ) -> None:
        if not COMPILER.is_present():
            raise ExecutionError(f"this program needs {COMPILER.name}: {COMPILER.install}", "load")
        program = generate(pte, kernels)
        harness = {n: (PROJECT / n).read_bytes() for n in ("main.c", "native.c", "board.h")}
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            cmake.write_project(folder, program.files | harness)
            # Without contraction, results do not depend on whether the processor has FMA.
            options = ["-std=c11", "-ffp-contract=off", "-fno-math-errno", "-Ikernels", *flags]
            sources = [*program.sources, "main.c", "native.c"]
            built = subprocess.run(
                [*_compiler(), *options, *sources, "-lm", "-o", "model"],
                cwd=folder,
                capture_output=True,
                text=True,
                errors="replace",
                check=False,
            )
            if built.returncode:
                raise ExecutionError(f"the C compiler failed:\n{built.stderr[:2000]}", "load")
            self._session = Session(["./model"], folder, program.methods, timeout)
        self.close = finalize(self, self._session.close)

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        return self._session.run(method, inputs)
