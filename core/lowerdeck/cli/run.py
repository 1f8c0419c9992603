"""`lowerdeck run`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from lowerdeck import registry
from lowerdeck.cli import options
from lowerdeck.cli.session import AsJson, Verbose, session
from lowerdeck.errors import ExecutionError, InputError
from lowerdeck.util import files

Artifacts = Annotated[
    Path | None,
    typer.Option(help="The folder of files saved with the program. Default: MODEL.artifacts."),
]
Weights = Annotated[
    Path | None, typer.Option(help="The .ptd that holds external weights. Default: MODEL.ptd.")
]
_VALUES_SHOWN = 8


def run(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="PROGRAM [INPUT]... [RUNNER OPTIONS]",
            help="A .pte, then .npy, .npz or .pt files that hold its inputs in order.",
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
        if output:
            files.require_writable(output)
        runner_class = registry.runner_class(runner) if runner else None
        settings, rest = options.parse(runner_class, runner or "run", arguments)
        path = Path(options.only_argument(rest[:1], "program"))
        pte, saved = read_whole_program(path, artifacts, weights)
        from lowerdeck.execute import tensor_files
        from lowerdeck.runners import Execution

        name, paths = pte.method_named(method), [*map(Path, rest[1:]), *(inputs or ())]
        values = pte.fitted_inputs(name, tensor_files.read_flat(paths), ", ".join(map(str, paths)))
        if runner and runner_class:
            registry.require_tools(runner)
            result = runner_class(**settings).run(pte, saved, name, values)
        else:
            result = Execution(_run_guarded(pte, saved, name, values))
        if output:
            tensor_files.write(output, result.outputs)
        summaries = [_summary(tensor_files.as_array(value)) for value in result.outputs]
        if as_json:
            out.json({"version": 1, "method": name, "outputs": summaries, **result.figures})
            return
        for index, each in enumerate(summaries):
            more = ", ..." if math.prod(each["shape"]) > _VALUES_SHOWN else ""
            shown = ", ".join(f"{v:.6g}" if isinstance(v, float) else str(v) for v in each["first"])
            out.text(f"output {index}: {each['dtype']}{each['shape']} {shown}{more}")
        for figure, value in result.figures.items():
            out.text(f"{figure}: {value:,}")


def _run_guarded(pte: Any, saved: dict[str, bytes], method: str, inputs: list[Any]) -> list[Any]:
    """The runtime trusts a delegate's data, and can crash on a file that is damaged there."""
    from lowerdeck.execute import loading
    from lowerdeck.util.forked import Forked
    from lowerdeck.worker import WorkerDied

    with Forked(lambda: loading.load(pte.data, pte.needs, saved).run(method, inputs)) as process:
        try:
            return process.call()
        except WorkerDied as death:
            raise ExecutionError(
                f"the program crashed the runtime, so it may be corrupt: {death}"
            ) from None


def read_program(path: Path) -> Any:
    data = files.read_bytes(path)
    from lowerdeck.pte import Pte

    return Pte(data, str(path))


def read_whole_program(
    path: Path, artifacts: Path | None, weights: Path | None
) -> tuple[Any, dict[str, bytes]]:
    """A `Pte` with all of its weights, and the files that were saved with it."""
    if artifacts and not artifacts.is_dir():
        raise InputError(f"{artifacts} is not a folder")
    pte = read_program(path)
    from lowerdeck.execute import loading
    from lowerdeck.pte import weights_file

    if weights or (path.with_suffix(".ptd").exists() and weights_file.may_need(pte)):
        weights = weights or path.with_suffix(".ptd")
        pte = weights_file.joined(pte, files.read_bytes(weights), str(weights))
    weights_file.require_complete(pte)
    return pte, loading.read_artifacts(artifacts or loading.artifacts_folder(path))


def _summary(array: Any) -> dict[str, Any]:
    first = array.reshape(-1)[:_VALUES_SHOWN].tolist()
    # JSON has no complex numbers, infinities or NaNs.
    first = [v if not isinstance(v, complex) and math.isfinite(v) else str(v) for v in first]
    return {"dtype": str(array.dtype), "shape": list(array.shape), "first": first}
