"""Runs the stock runtime's `VgfBackend` on Arm's Vulkan emulation layer, in a worker."""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from elftools.elf.elffile import ELFFile

from lowerdeck.errors import ExecutionError
from lowerdeck.execute.remote import RemoteExecutor
from lowerdeck.execute.stock import Executor, stock_delegates
from lowerdeck.worker import Worker, WorkerDied
from lowerdeck_arm.vgf import BACKEND_ID, tools

_EXPORTED = "vkNegotiateLoaderLayerInterfaceVersion"  # by every Vulkan layer


def is_available() -> bool:
    needs = (*tools.PACKAGES, tools.DRIVER)
    is_installed = sys.platform == "linux" and all(each.is_present() for each in needs)
    return is_installed and BACKEND_ID in stock_delegates()


class Emulator(RemoteExecutor):
    def __init__(self, load: Callable[[], Executor]) -> None:
        super().__init__(_worker(), functools.partial(_loaded, load))

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        try:
            return super().run(method, inputs)
        except WorkerDied as death:
            raise ExecutionError(f"the Vulkan emulation layer failed: {death}") from None


@functools.cache
def _worker() -> Worker:
    return Worker(tools.emulation_environment())


def _loaded(load: Callable[[], Executor]) -> Executor:
    _keep_shader_compilers_running()
    return load()


@functools.cache
def _keep_shader_compilers_running() -> None:
    """The layers start and stop glslang around each shader, which is nine tenths of a load.

    glslang counts its clients, so one more keeps its tables. The layers do not export the function
    for that, and one whose symbols do not name it is left as it is.
    """
    for path in tools.layer_folder().glob("lib*/libVkLayer_*.so"):
        with path.open("rb") as file:
            table: Any = ELFFile(file).get_section_by_name(".symtab")
            found = [table and table.get_symbol_by_name(n) for n in ("ShInitialize", _EXPORTED)]
        if all(found):
            wanted, known = (symbols[0]["st_value"] for symbols in found)
            start = ctypes.cast(ctypes.CDLL(str(path))[_EXPORTED], ctypes.c_void_p).value or 0
            ctypes.CFUNCTYPE(ctypes.c_int)(start - known + wanted)()
