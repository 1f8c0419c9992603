"""Times the stages of lowering and the passes within them, and names the one that fails."""

import contextlib
import time
from collections.abc import Callable, Iterator

from torch.export import ExportedProgram

from lowerdeck import progress
from lowerdeck.compiling import Rejected
from lowerdeck.errors import LowerdeckError, LoweringError, first_line

# Is given each pass's name, and the program as that pass left it.
Observer = Callable[[str, ExportedProgram], None]


class Stages:
    def __init__(self, observer: Observer | None = None) -> None:
        self.seconds: dict[str, float] = {}
        self.pass_seconds: dict[str, float] = {}
        self._observer, self._stage = observer, "lower"

    @contextlib.contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        if stage not in self.seconds:
            progress.announce(stage)
        self._stage = stage
        with self._timed(self.seconds, stage, f"the {stage} stage"):
            yield

    @contextlib.contextmanager
    def a_pass(self, name: str, program: ExportedProgram) -> Iterator[None]:
        """Encloses a step that must leave what `program` computes as it is."""
        with self._timed(self.pass_seconds, name, f"the pass {name}"):
            yield
        if self._observer:
            self._observer(name, program)

    @contextlib.contextmanager
    def _timed(self, totals: dict[str, float], name: str, title: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except (LowerdeckError, Rejected):
            raise
        except Exception as error:
            raise LoweringError(f"{title} failed: {first_line(error)}", self._stage) from error
        finally:
            totals[name] = totals.get(name, 0) + time.perf_counter() - start
