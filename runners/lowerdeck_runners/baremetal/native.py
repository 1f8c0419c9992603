"""Builds a program with this machine's C compiler, and runs it here."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import finalize

from lowerdeck.errors import ExecutionError, MissingExecutor
from lowerdeck.execute.own_kernels import require_no_own_kernels
from lowerdeck.pte import Pte
from lowerdeck.registry import Requirement
from lowerdeck.util import files
from lowerdeck_runners.baremetal.code import KernelSet
from lowerdeck_runners.baremetal.generate import PROJECT, generate
from lowerdeck_runners.baremetal.header import harness
from lowerdeck_runners.baremetal.kernels import LIBRARY
from lowerdeck_runners.baremetal.session import Service, Session


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


COMPILER = Requirement("a C compiler", "apt-get install gcc", lambda: shutil.which(_compiler()[0]))
# For tests: the sanitizers end the process at the first fault.
CHECKED = (
    *("-O1", "-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
    *("-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wno-overlength-strings", "-Werror"),
)
# The kernels that this process has compiled, by their sources and flags.
_objects: dict[tuple[Any, ...], bytes] = {}


def _compile(folder: Path, arguments: Sequence[str]) -> None:
    # Without contraction, results do not depend on whether the processor has FMA.
    options = ["-std=c11", "-ffp-contract=off", "-fno-math-errno", "-Ikernels"]
    built = subprocess.run(
        [*_compiler(), *options, *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if built.returncode:
        raise ExecutionError(f"the C compiler failed:\n{built.stderr[:2000]}", "load")


class NativeExecutor:
    """An `Executor` on the C kernels. Its process ends on `close`, or when it is collected."""

    def __init__(
        self,
        pte: Pte,
        kernels: KernelSet = LIBRARY,
        flags: Sequence[str] = ("-O2",),
        timeout: float = 600,
        driver: Mapping[str, bytes] | None = None,
        services: Mapping[int, Service] | None = None,
    ) -> None:
        """`driver` holds the C files of a delegate's stand-in, whose messages `services` answer."""
        if not COMPILER.is_present():
            raise MissingExecutor(f"this program needs {COMPILER.name}: {COMPILER.install}")
        require_no_own_kernels(set(pte.kernels) - set(kernels.kernels), "the C library here")
        program = generate(pte, kernels)
        board = harness() | {"native.c": (PROJECT / "native.c").read_bytes()}
        headers = tuple((n, text) for n, text in program.files.items() if n.startswith("kernels/"))
        generated = [name for name in program.sources if not name.startswith("kernels/")]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            sources = program.files | board | dict(driver or {})
            files.write_together({folder / name: text for name, text in sources.items()}, folder)
            objects: list[Path] = []
            for name in sorted({*program.sources, "native.c", *(driver or ())} - set(generated)):
                key = (name, headers, *flags)
                if key not in _objects:
                    _compile(folder, [*flags, "-c", name, "-o", "part.o"])
                    _objects[key] = (folder / "part.o").read_bytes()
                objects.append(folder / f"{len(objects)}.o")
                objects[-1].write_bytes(_objects[key])
            # The generated code is only calls, which gain nothing from being optimized.
            linked = [*generated, "main.c", *(path.name for path in objects), "-lm"]
            _compile(folder, [*flags, "-O0", *linked, "-o", "model"])
            self._session = Session(["./model"], folder, program.methods, timeout, services)
        self.close = finalize(self, self._session.close)

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        return self._session.run(method, inputs)
