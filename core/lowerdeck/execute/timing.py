"""Times each call of a program on the stock runtime, with the runtime's own profiler."""

import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lowerdeck.execute.stock import native_errors
from lowerdeck.pte.registered import python_runtime

_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 15, 1.0
_CALLS = ("DELEGATE_CALL", "OPERATOR_CALL")


def nanoseconds_by_call(pte: bytes, method: str, inputs: Sequence[Any]) -> dict[int, float]:
    """The least of some runs, which other work disturbs least, by each call's position."""
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    with tempfile.TemporaryDirectory() as folder, native_errors("run"):
        program = python_runtime().load_program(pte, enable_etdump=True)
        loaded, dump, start = program.load_method(method), Path(folder, "etdump"), time.monotonic()
        for done in range(_MOST_RUNS):
            if done < _FEWEST_RUNS or time.monotonic() - start < _SECONDS:
                loaded.execute(inputs)
        program.write_etdump_result_to_file(str(dump), str(Path(folder, "values")))
        blocks = deserialize_from_etdump_flatcc(dump.read_bytes()).run_data
    runs = [run for run in map(_by_position, blocks) if run]
    return {at: min(run[at] for run in runs) for at in set().union(*runs)}


def _by_position(block: Any) -> Counter[int]:
    spent = Counter[int]()
    for event in (each.profile_event for each in block.events or ()):
        if event and event.name in _CALLS:
            spent[event.instruction_id] += event.end_time - event.start_time
    return spent
