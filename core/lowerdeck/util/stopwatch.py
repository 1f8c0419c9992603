"""Times the stages of a job and the passes within them, and names the stage that fails."""

import contextlib
import time
from collections.abc import Iterator

from lowerdeck.errors import LowerdeckError, LoweringError, first_line
from lowerdeck.util import progress


class Stopwatch:
    """A stage within another, such as layout within recovery, counts for the outer one."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.pass_seconds: dict[str, float] = {}
        self._depth = 0

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        if not self._depth and name not in self.seconds:
            progress.announce(name)
        start, self._depth = time.perf_counter(), self._depth + 1
        try:
            yield
        except LoweringError as error:
            error.stage = name if error.stage == "lower" else error.stage
            raise
        except LowerdeckError:
            raise
        except Exception as error:
            raise LoweringError(f"the {name} stage failed: {first_line(error)}", name) from error
        finally:
            self._depth -= 1
            if not self._depth:
                self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start

    def count_pass(self, name: str, seconds: float) -> None:
        if self._depth <= 1:
            self.pass_seconds[name] = self.pass_seconds.get(name, 0) + seconds
