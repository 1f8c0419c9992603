"""Runs Vela in a worker process. Nothing here imports torch, so the worker starts quickly."""

import contextlib
import csv
import functools
import io
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lowerdeck.errors import InputError, Refusal
from lowerdeck.worker import Worker, WorkerDied
from lowerdeck_arm.blob import Blob, Port

_TIME_LIMIT = 1800.0
_worker = Worker()


class Estimate(NamedTuple):
    """One of the NPU's operators. `sram_bytes` is all that is in use while it runs."""

    operator: str
    result: str
    cycles: int
    sram_bytes: int


def compile_graph(
    graph: bytes, flags: Sequence[str], ini: str | None = None
) -> tuple[Blob, dict[str, int]]:
    """The command stream and Vela's estimates. Raises `Refusal` with Vela's own message."""
    with _compiled(graph, flags, ini) as folder:
        results, summaries = list(folder.glob("*.npz")), list(folder.glob("*_summary_*.csv"))
        if not (results and summaries):
            raise InputError(f"Vela compiles nothing with the flags {' '.join(flags)}")
        with np.load(results[0], allow_pickle=False) as arrays:
            return _blob(arrays), read_summary(summaries[0].read_text())


@functools.lru_cache(256)
def cycles(graph: bytes, flags: tuple[str, ...], ini: str | None) -> int:
    """For the small graphs among which a rule chooses, and which a model may repeat."""
    return compile_graph(graph, flags, ini)[1]["cycles"]


def estimate_operators(
    graph: bytes, flags: Sequence[str], ini: str | None = None
) -> list[Estimate]:
    with _compiled(graph, [*flags, "--verbose-performance"], ini) as folder:
        tables = (path.read_text().splitlines() for path in folder.glob("*_per-layer.csv"))
        rows = (row for table in tables for row in csv.DictReader(table))
        return [
            Estimate(
                x["Original Operator"], x["Name"], int(x["Op Cycles"]), int(x["Staging Usage"])
            )
            for x in rows
        ]


@contextlib.contextmanager
def _compiled(graph: bytes, flags: Sequence[str], ini: str | None) -> Iterator[Path]:
    """The folder of Vela's results."""
    with tempfile.TemporaryDirectory(prefix="lowerdeck-vela-") as name:
        folder = Path(name)
        source = folder / "graph.tosa"
        source.write_bytes(graph)
        if ini is not None:
            (folder / "vela.ini").write_text(ini, "utf-8")
            flags = [*flags, f"--config={folder / 'vela.ini'}"]
        _run([*flags, "--output-format=raw", f"--output-dir={folder}", str(source)])
        yield folder


def read_summary(text: str) -> dict[str, int]:
    (row,) = csv.DictReader(io.StringIO(text))

    def used(*areas: str) -> int:
        return round(1024 * sum(float(row[f"{area}_memory_used"]) for area in areas))

    cost = {
        "cycles": round(float(row["cycles_total"])),
        "sram_bytes": used("sram"),
        "flash_bytes": used("on_chip_flash", "off_chip_flash"),
    }
    if "SRAM" not in row["feature_map_storage_area"].upper():
        cost["cache_bytes"] = cost["sram_bytes"]
    return cost | ({"dram_bytes": used("dram")} if used("dram") else {})


def _run(arguments: list[str]) -> None:
    try:
        failure = _worker.call(_main, arguments, os.getcwd(), timeout=_TIME_LIMIT)
    except WorkerDied as death:
        raise Refusal(f"Vela failed: {' '.join(str(death).split())}") from None
    printed = _worker.output()
    if os.environ.get("LOWERDECK_VERBOSE"):
        print(printed, file=sys.stderr)
    if failure is None:
        return
    is_usage, message = failure
    lines = [line.strip() for line in printed.splitlines() if line.strip()]
    if is_usage:
        raise InputError(f"Vela rejects its options: {message or ''.join(lines[-1:])}")
    raise Refusal(f"Vela rejects it: {' '.join(dict.fromkeys([*lines[-3:], message]))}")


def _main(arguments: list[str], directory: str) -> tuple[bool, str] | None:
    """On failure, whether the options are at fault, and the message."""
    from ethosu.vela import errors, vela

    os.chdir(directory)
    try:
        return (False, "it failed") if vela.main(arguments) else None
    except SystemExit:
        return True, ""
    except errors.VelaError as error:
        return True, str(error.data)
    except Exception as error:
        return False, " ".join(str(error).split())


def _blob(arrays: Mapping[str, np.ndarray]) -> Blob:
    def ports(side: str) -> tuple[Port, ...]:
        columns = (arrays[f"{side}_{key}"].tolist() for key in ("elem_size", "offset", "region"))
        rows = zip(arrays[f"{side}_shape"].tolist(), *columns, strict=True)
        return tuple(Port(tuple(shape), *rest) for shape, *rest in rows)

    return Blob(
        arrays["cmd_data"].tobytes(),
        arrays["weight_data"].tobytes(),
        int(arrays["scratch_size"]),
        ports("input"),
        ports("output"),
    )
