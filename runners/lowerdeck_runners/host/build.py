"""Builds the host runner with only the libraries that a program needs, and runs it."""

import contextlib
import os
import pkgutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import executorch

from lowerdeck import registry
from lowerdeck.errors import LoweringError
from lowerdeck.execute import stock
from lowerdeck.pte import Pte, is_built_in, weights_file
from lowerdeck.pte.manifest import Manifest
from lowerdeck.runners import Execution, HostLibrary, Runner, require_delegates
from lowerdeck_runners import cmake
from lowerdeck_runners.baremetal import syntax
from lowerdeck_runners.host import aarch64
from lowerdeck_runners.host.server import Server

_EXECUTABLE = "lowerdeck-runner"
_SOURCES = ("CMakeLists.txt", "main.cpp", "npy.cpp", "npy.h", "aarch64.cmake")
# The wheel's kernels can be chosen only by library.
_LIBRARY_OF_NAMESPACE = {
    "aten": "executorch::kernels_optimized",
    "dim_order_ops": "executorch::kernels_optimized",
    "quantized_decomposed": "executorch::kernels_quantized",
}


@dataclass(frozen=True)
class HostRunner(Runner):
    repeat: int = field(default=1, metadata={"help": "timed runs, for `lowerdeck run`"})
    arch: Literal["native", "aarch64"] = field(
        default="native", metadata={"help": "aarch64 cross-builds for Arm Linux, and runs in QEMU"}
    )
    cpu: str = field(default="neoverse-n1", metadata={"help": "QEMU's processor, for aarch64"})
    loader: Literal["file", "mmap", "buffer"] = field(
        default="file", metadata={"help": "how `lowerdeck run` has the runtime read the program"}
    )
    weight_cache: bool = field(
        default=False, metadata={"help": "run with XNNPACK's weight cache, as Android and iOS do"}
    )

    @property
    def flags(self) -> list[str]:
        """The runner's arguments that say how to load a program."""
        return ["--loader", self.loader, "--weight-cache", "on" if self.weight_cache else "off"]

    def kernels(self) -> Collection[str]:
        return {name for name in stock.stock_kernels() if is_built_in(name) or _library_of(name)}

    def check_delegates(self, pte: Pte) -> None:
        require_delegates(pte, "host", _host_libraries())
        for delegate in pte.delegates:
            library = pkgutil.resolve_name(_host_libraries()[delegate])
            if (library.vendor_libraries() or library.environment()) and self.arch != "native":
                raise LoweringError(f"{delegate} has no libraries for {self.arch}", "build")

    def build(self, pte: Pte, artifacts: Mapping[str, bytes], folder: Path) -> Manifest:
        self.check_delegates(pte)
        if missing := sorted(set(pte.kernels) - set(self.kernels())):
            raise LoweringError(f"the host runner cannot link {', '.join(missing)}", "build")
        return self.build_with(pte.kernels, pte.delegates, folder)

    def build_with(self, kernels: Collection[str], delegates: list[str], folder: Path) -> Manifest:
        """A runner with at least these kernels, for any program that keeps to them."""
        package, definitions = list(executorch.__path__), []
        if self.arch == "aarch64":
            aarch64.require(aarch64.FOR_BUILDING)
            package = [str(aarch64.PACKAGE)]
            definitions = [f"CMAKE_TOOLCHAIN_FILE={folder.resolve() / 'aarch64.cmake'}"]
        backends: list[HostLibrary] = [
            pkgutil.resolve_name(_host_libraries()[d]) for d in delegates
        ]
        for_kernels = {_library_of(name) for name in kernels if not is_built_in(name)}
        libraries = [
            "executorch::runtime",
            *sorted(for_kernels),
            *(b.cmake_target for b in backends),
        ]
        settings = {
            "LOWERDECK_EXECUTORCH": package,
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
        sources["no_weights.inc"] = ", ".join(map(str, weights_file.empty())).encode()
        variables = (pair for backend in backends for pair in backend.environment().items())
        quoted = ([syntax.string(os.fsencode(text)) for text in pair] for pair in variables)
        sources["environment.inc"] = "".join(f"setenv({k}, {v}, 0);\n" for k, v in quoted).encode()
        sources["program.cmake"] = config.encode()
        cmake.build_runner(folder, sources, _EXECUTABLE, definitions)
        linked = [
            name for name in self.kernels() if is_built_in(name) or _library_of(name) in for_kernels
        ]
        return Manifest("host", _EXECUTABLE, sorted(linked), delegates, libraries)

    def command(self) -> list[str]:
        """What starts a build, in its folder."""
        emulator = aarch64.emulator(self.cpu) if self.arch == "aarch64" else []
        return [*emulator, f"./{_EXECUTABLE}"]

    def run(
        self, pte: Pte, artifacts: Mapping[str, bytes], method: str, inputs: Sequence[Any]
    ) -> Execution:
        # The times of an emulator would mislead.
        command, repeat = self.command(), self.repeat if self.arch == "native" else 0
        with tempfile.TemporaryDirectory() as scratch:
            self.build(pte, artifacts, Path(scratch))
            with contextlib.closing(Server(command, Path(scratch), repeat)) as server:
                outputs = server.loaded(pte, self.flags).run(method, inputs)
                return Execution(outputs, server.figures)


def _host_libraries() -> dict[str, str]:
    return {d: path for each in registry.backends() for d, path in each.host_libraries.items()}


def _library_of(kernel: str) -> str:
    return _LIBRARY_OF_NAMESPACE.get(kernel.partition("::")[0], "")
