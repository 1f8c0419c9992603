"""`lowerdeck run`."""

import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from lowerdeck import registry
from lowerdeck.cli import options
from lowerdeck.cli.session import AsJson, Verbose, session
from lowerdeck.errors import ExecutionError, InputError
from lowerdeck.util import files
from lowerdeck.worker import Worker, WorkerDied

Artifacts = Annotated[
    Path | None,
    typer.Option(help="The folder of files saved with the program. Default: MODEL.artifacts."),
]
Weights = Annotated[
    Path | None, typer.Option(help="The .ptd that holds external weights. Default: MODEL.ptd.")
]
_VALUES_SHOWN = 8
_worker = Worker()


def run(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="PROGRAM [INPUT]... [RUNNER OPTIONS]",
            help="A .pte, then .npy, .npz or .pt files that hold its inputs, by name or in order. "
            "NAME=FILE says which input a file is.",
        ),
    ],
    inputs: Annotated[
        list[Path] | None, typer.Option("--input", "-i", help="Another way to give an input file.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the outputs as .npy, .npz or .pt.")
    ] = None,
    method: Annotated[str | None, typer.Option(help="Default: the only one, or forward.")] = None,
    runner: Annotated[
        str | None, typer.Option(help="Build this runner and run the program on it.")
    ] = None,
    artifacts: Artifacts = None,
    weights: Weights = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Run a .pte and summarize its outputs."""
    with session(verbose) as out:
        runner_class = registry.runner_class(runner) if runner else None
        settings, rest = options.parse(runner_class, runner or "run", arguments)
        path = Path(options.only_argument(rest[:1], "program"))
        paths = [*map(Path, rest[1:]), *(inputs or ())]
        beside = (artifacts or files.found_beside(path, ".artifacts")).rglob("*")
        files.keep(path, weights or files.found_beside(path, ".ptd"), *beside)
        files.keep(*(files.with_label(each)[1] for each in paths))
        files.require_writable(output)
        job = _Job(
            Path.cwd(), path, files.read_bytes(path), artifacts, weights, method, paths, output
        )
        if runner and runner_class:
            registry.require_tools(runner)
            result = _execute(job, runner_class(**settings))
        else:
            result = _execute_apart(job, verbose)
        if output:
            files.write_whole(output, result.saved)
        name, summaries = result.method, result.summaries
        if as_json:
            out.json({"version": 1, "method": name, "outputs": summaries, **result.figures})
            return
        for index, each in enumerate(summaries):
            more = ", ..." if math.prod(each["shape"]) > _VALUES_SHOWN else ""
            shown = ", ".join(f"{v:.6g}" if isinstance(v, float) else str(v) for v in each["first"])
            out.text(f"output {index}: {each['dtype']}{each['shape']} {shown}{more}")
        for figure, value in result.figures.items():
            out.text(f"{figure}: {value:,}")


@dataclass(frozen=True)
class _Job:
    folder: Path  # which the other paths are relative to
    path: Path
    data: bytes
    artifacts: Path | None
    weights: Path | None
    method: str | None
    inputs: list[Path]
    output: Path | None


@dataclass(frozen=True)
class _Result:
    """It holds no tensors, so that only one of the two processes has to import torch."""

    method: str
    summaries: list[dict[str, Any]]
    figures: dict[str, float]
    saved: bytes  # the output file's contents


def _execute_apart(job: _Job, verbose: bool) -> _Result:
    """The runtime trusts a delegate's data, and can crash on a file that is damaged there."""
    try:
        return _worker.call(_execute, job)
    except WorkerDied as death:
        raise ExecutionError(
            f"the program crashed the runtime, so it may be corrupt: {death}"
        ) from None
    finally:
        if verbose:
            sys.stderr.write(_worker.output())


def _execute(job: _Job, runner: Any = None) -> _Result:
    from lowerdeck.execute import loading, tensor_files
    from lowerdeck.pte import Pte
    from lowerdeck.runners import Execution

    os.chdir(job.folder)
    pte, saved = _made_whole(Pte(job.data, str(job.path)), job.path, job.artifacts, job.weights)
    name = pte.method_named(job.method)
    values = tensor_files.read_inputs(pte, name, job.inputs)
    if runner:
        done = runner.run(pte, saved, name, values)
    else:
        done = Execution(loading.load(pte.data, pte.needs, saved).run(name, values))
    summaries = [_summary(tensor_files.as_array(value)) for value in done.outputs]
    contents = tensor_files.encoded(job.output, done.outputs) if job.output else b""
    return _Result(name, summaries, done.figures, contents)


def read_program(path: Path) -> Any:
    data = files.read_bytes(path)
    from lowerdeck.pte import Pte

    return Pte(data, str(path))


def read_whole_program(
    path: Path, artifacts: Path | None, weights: Path | None
) -> tuple[Any, dict[str, bytes]]:
    """A `Pte` with all of its weights, and the files that were saved with it."""
    return _made_whole(read_program(path), path, artifacts, weights)


def _made_whole(
    pte: Any, path: Path, artifacts: Path | None, weights: Path | None
) -> tuple[Any, dict[str, bytes]]:
    if artifacts and not artifacts.is_dir():
        raise InputError(f"{artifacts} is not a folder")
    from lowerdeck.execute import loading
    from lowerdeck.pte import weights_file

    usual = files.found_beside(path, ".ptd")
    if weights or (usual.exists() and weights_file.may_need(pte)):
        weights = weights or usual
        pte = weights_file.joined(pte, files.read_bytes(weights), str(weights))
    weights_file.require_complete(pte)
    return pte, loading.read_artifacts(artifacts or loading.artifacts_folder(path))


def _summary(array: Any) -> dict[str, Any]:
    first = array.reshape(-1)[:_VALUES_SHOWN].tolist()
    # JSON has no complex numbers, infinities or NaNs.
    first = [v if not isinstance(v, complex) and math.isfinite(v) else str(v) for v in first]
    return {"dtype": str(array.dtype), "shape": list(array.shape), "first": first}
