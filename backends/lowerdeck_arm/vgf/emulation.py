"""Runs the stock runtime's `VgfBackend` on Arm's Vulkan emulation layer, in a worker."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from lowerdeck.errors import ExecutionError
from lowerdeck.execute.remote import RemoteExecutor
from lowerdeck.execute.stock import Executor, stock_delegates
from lowerdeck.worker import Worker, WorkerDied
from lowerdeck_arm.vgf import BACKEND_ID, tools


def is_available() -> bool:
    needs = (*tools.PACKAGES, tools.DRIVER)
    return all(each.is_present() for each in needs) and BACKEND_ID in stock_delegates()


class Emulator(RemoteExecutor):
    def __init__(self, load: Callable[[], Executor]) -> None:
        super().__init__(_worker(), load)

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        try:
            return super().run(method, inputs)
        except WorkerDied as death:
            raise ExecutionError(f"the Vulkan emulation layer failed: {death}") from None


@functools.cache
def _worker() -> Worker:
    return Worker(tools.emulation_environment())
