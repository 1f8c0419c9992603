"""Qualcomm's validator and compiler, kept in a worker because they can abort or hang."""

import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lowerdeck.errors import LoweringError, Refusal, require
from lowerdeck.worker import Worker, WorkerDied
from lowerdeck_qnn import adaptor, options, sdk
from lowerdeck_qnn.graph import Call, Graph
from lowerdeck_qnn.sharing import Context

_START_SECONDS = 120
_ERROR = re.compile(
    r"^\[ERROR\] \[Qnn ExecuTorch\]: *(?:<E> *)?(?:\S+:\d+:)?(?:ERROR:)?(.+)$", re.M
)
_HARMLESS = "unexpected GraphHtpSettings option"


class Compiler:
    def __init__(self, folder: Path, soc: str) -> None:
        self._folder, self._soc, self._worker = folder, soc, Worker()
        self._verdicts: dict[Any, str | None] = {}

    def validate(self, calls: Sequence[Call], timeout: float) -> None:
        """Raise `Refusal` unless the validator takes every call."""
        for call in calls:
            key = call.signature()
            if key not in self._verdicts:
                valid = self._call("validator", adaptor.validate, [call.without_data()], timeout)
                self._verdicts[key] = None if valid else self._complaint()
            verdict = self._verdicts[key]
            require(verdict is None, f"QNN's validator rejects {call.kind}: {verdict}")

    def compile(self, graph: Graph, timeout: float) -> Context:
        blob = self.compile_together([graph], timeout)
        return Context(
            sdk.BACKEND_ID, blob, cost=traffic(self._worker.output()), graph=graph, alone=blob
        )

    def compile_together(self, graphs: Sequence[Graph], timeout: float) -> bytes:
        """One context binary, in which the graphs of several methods share their weights."""
        blob = self._call("compiler", adaptor.compile_graph, graphs, timeout)
        if not blob:
            raise Refusal(f"QNN's compiler rejects it: {self._complaint()}")
        return blob

    def _call(
        self, tool: str, function: Callable[..., Any], work: Sequence[Any], timeout: float
    ) -> Any:
        chosen = options.serialized(self._soc, chatty=True, shares_weights=len(work) > 1)
        setup = self._folder, chosen
        if not self._worker.calls:
            self._start(*setup)
        try:
            result = self._worker.call(function, *setup, *work, timeout=timeout)
        except WorkerDied as death:
            raise Refusal(f"QNN's {tool} failed: {how_it_died(death)}") from None
        echo(self._worker)
        return result

    def _start(self, *setup: Any) -> None:
        """A failure here is no op's fault, so it stops the lowering."""
        try:
            if self._worker.call(adaptor.start, *setup, timeout=_START_SECONDS):
                return
            problem = self._complaint()
        except WorkerDied as death:
            problem = how_it_died(death)
        except BaseException:
            self._worker.close()
            raise
        self._worker.close()
        raise LoweringError(f"QNN in {self._folder} does not start for {self._soc}: {problem}")

    def _complaint(self) -> str:
        errors = [line for line in _ERROR.findall(self._worker.output()) if _HARMLESS not in line]
        return errors[0].strip() if errors else "it gives no reason"


def compiler_for(soc: str) -> Compiler:
    return _compiler(sdk.library_folder(), soc)


# A process can set the libraries up for one SoC only.
_compiler = functools.cache(Compiler)


def traffic(log: str) -> dict[str, int]:
    """The bytes that one inference moves, from the summaries in the compiler's log."""
    found = re.findall(r"\b(spill|fill|read_total|write_total)_bytes=(\d+)", log)

    def total(*names: str) -> int:
        return sum(int(count) for name, count in found if name in names)

    figures = {
        "ddr_bytes": total("read_total", "write_total"),
        "spill_bytes": total("spill"),
        "fill_bytes": total("fill"),
    }
    return figures if found else {}


def how_it_died(death: WorkerDied) -> str:
    """Without the end of the log, which is routine chatter."""
    return str(death).partition(": ")[0]


def echo(worker: Worker) -> None:
    if os.environ.get("LOWERDECK_VERBOSE"):
        sys.stderr.write(worker.output())
