"""Gives the jobs that are out of date to worker processes, each of which imports torch once."""

import contextlib
import dataclasses
import os
import queue
import tempfile
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from lowerdeck.cli.building.job import Attempt, attempt
from lowerdeck.cli.building.recipes import Recipe
from lowerdeck.cli.building.summary import Result
from lowerdeck.worker import Worker, WorkerDied


class Done(NamedTuple):
    recipe: Recipe
    attempt: Attempt
    printed: str


def run(
    jobs: Sequence[tuple[Recipe, Result]], config: Path, count: int, timeout: float | None
) -> Generator[Done, None, None]:
    """Yields each job as it ends. A crash or a hang costs that job, and a new worker."""
    count, idle = min(count, len(jobs)), queue.SimpleQueue[Worker]()

    def build(recipe: Recipe, result: Result) -> Done:
        worker, start = idle.get(), time.perf_counter()
        try:
            tried = worker.call(attempt, recipe, result, config, timeout=timeout)
            if tried.users_code_raised and worker.calls > 1:
                # Some files cannot run twice in one process, such as those that define an op.
                worker.close()
                tried = worker.call(attempt, recipe, result, config, timeout=timeout)
            printed = worker.output()
        except WorkerDied as death:
            tried, printed = Attempt(dataclasses.replace(result, problems=[str(death)])), ""
        finally:
            idle.put(worker)
        tried.result.seconds = round(time.perf_counter() - start, 3)
        return Done(recipe, tried, printed)

    with contextlib.ExitStack() as stack:
        environment = {"TMPDIR": stack.enter_context(tempfile.TemporaryDirectory())}
        if count > 1 and "OMP_NUM_THREADS" not in os.environ:
            environment["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // count))
        threads = stack.enter_context(ThreadPoolExecutor(count))
        for _ in range(count):
            idle.put(stack.enter_context(contextlib.closing(Worker(environment))))
        # On Ctrl-C, no more jobs start, then the workers end, and only then their threads can.
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        for future in as_completed([threads.submit(build, *job) for job in jobs]):
            yield future.result()
