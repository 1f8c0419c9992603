"""Builds the host runner with only the libraries that a program needs, and runs it."""

import pkgutil
import re
import subprocess
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import executorch
import numpy as np
import torch

from lowerdeck import registry
from lowerdeck.errors import ExecutionError, LoweringError
from lowerdeck.execute import stock, tensor_files
from lowerdeck.pte import Pte, is_built_in
from lowerdeck.pte.manifest import Manifest
from lowerdeck.runners import Execution, HostLibrary, Runner
from lowerdeck_runners import cmake

_EXECUTABLE = "lowerdeck-runner"
_SOURCES = ("CMakeLists.txt", "main.cpp", "npy.cpp", "npy.h")
# The wheel's kernels can be chosen only by library.
_LIBRARY_OF_NAMESPACE = {
    "aten": "executorch::kernels_optimized",
    "dim_order_ops": "executorch::kernels_optimized",
    "quantized_decomposed": "executorch::kernels_quantized",
}


@dataclass(frozen=True)
class HostRunner(Runner):
    repeat: int = field(default=1, metadata={"help": "timed runs, for `lowerdeck run`"})

    def kernels(self) -> Collection[str]:
        return {name for name in stock.stock_kernels() if is_built_in(name) or _library_of(name)}

    def build(self, pte: Pte, artifacts: Mapping[str, bytes], folder: Path) -> Manifest:
        known = {
            d: path for backend in registry.backends() for d, path in backend.host_libraries.items()
        }
        if missing := [
            *sorted(set(pte.kernels) - set(self.kernels())),
            *(d for d in pte.delegates if d not in known),
        ]:
            raise LoweringError(f"the host runner cannot link {', '.join(missing)}", "build")
        backends: list[HostLibrary] = [pkgutil.resolve_name(known[d]) for d in pte.delegates]
        for_kernels = {_library_of(name) for name in pte.kernels if not is_built_in(name)}
        libraries = [
            "executorch::runtime",
            *sorted(for_kernels),
            *(b.cmake_target for b in backends),
        ]
        settings = {
            "LOWERDECK_EXECUTORCH": list(executorch.__path__),
            "LOWERDECK_LIBRARIES": libraries,
            "LOWERDECK_VENDOR_LIBRARIES": [
                path for backend in backends for path in backend.vendor_libraries()
            ],
        }
        config = "".join(
            f"set({name} {' '.join(map(cmake.quoted, values))})\n"
            for name, values in settings.items()
        )
        sources = {name: (resources.files(__package__) / name).read_bytes() for name in _SOURCES}
        cmake.write_project(folder, sources | {"program.cmake": config.encode()})
        cmake.build_project(folder)
        linked = [
            name for name in self.kernels() if is_built_in(name) or _library_of(name) in for_kernels
        ]
        return Manifest("host", _EXECUTABLE, sorted(linked), pte.delegates, libraries)

    def run(
        self, pte: Pte, artifacts: Mapping[str, bytes], method: str, inputs: Sequence[Any]
    ) -> Execution:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            self.build(pte, artifacts, folder)
            (folder / "model.pte").write_bytes(pte.data)
            command = [
                f"./{_EXECUTABLE}",
                "model.pte",
                "--method",
                method,
                "--repeat",
                str(self.repeat),
                "--output",
                ".",
            ]
            for index, value in enumerate(x for x in inputs if isinstance(x, torch.Tensor)):
                np.save(folder / f"input_{index}.npy", tensor_files.as_array(value.contiguous()))
                command.append(f"input_{index}.npy")
            done = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace", check=False
            )
            if done.returncode:
                raise ExecutionError(f"the host runner failed: {done.stderr.strip()[-500:]}")
            paths = [
                folder / f"output_{index}.npy" for index in range(len(pte.plans[method].outputs))
            ]
            figures = {
                name: float(value) for name, value in re.findall(r"(\w+_ms) ([\d.]+)", done.stdout)
            }
            return Execution(
                [tensor_files.read(path) if path.exists() else None for path in paths], figures
            )


def _library_of(kernel: str) -> str:
    return _LIBRARY_OF_NAMESPACE.get(kernel.partition("::")[0], "")
