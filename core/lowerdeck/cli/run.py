"""`lowerdeck run`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from lowerdeck import files, registry
from lowerdeck.cli import options
from lowerdeck.cli.session import AsJson, Verbose, session
from lowerdeck.errors import InputError

Artifacts = Annotated[
    Path | None,
    typer.Option(help="The folder of files saved with the program. Default: MODEL.artifacts."),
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
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Run a .pte and summarize its outputs."""
    with session(verbose) as out:
        if output:
            files.require_writable(output)
        runner_class = registry.runner_class(runner) if runner else None
        settings, rest = options.parse(runner_class, runner or "run", arguments)
        pte, saved = read_program(Path(options.only_argument(rest[:1], "program")), artifacts)
        from lowerdeck import execution, tensor_files
        from lowerdeck.runners import Execution

        name, paths = pte.method_named(method), [*map(Path, rest[1:]), *(inputs or ())]
        values = pte.fitted_inputs(name, tensor_files.read_flat(paths), ", ".join(map(str, paths)))
        if runner and runner_class:
            registry.require_tools(runner)
            result = runner_class(**settings).run(pte, saved, name, values)
        else:
            result = Execution(execution.load(pte.data, pte.needs, saved).run(name, values))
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


def read_program(path: Path, artifacts: Path | None = None) -> tuple[Any, dict[str, bytes]]:
    """A `Pte`, and the files that were saved with it."""
    data = files.read_bytes(path)
    if artifacts and not artifacts.is_dir():
        raise InputError(f"{artifacts} is not a folder")
    from lowerdeck import execution
    from lowerdeck.pte import Pte

    return Pte(data, str(path)), execution.read_artifacts(
        artifacts or execution.artifacts_folder(path)
    )


def _summary(array: Any) -> dict[str, Any]:
    first = array.reshape(-1)[:_VALUES_SHOWN].tolist()
    # JSON has no complex numbers, infinities or NaNs.
    first = [v if not isinstance(v, complex) and math.isfinite(v) else str(v) for v in first]
    return {"dtype": str(array.dtype), "shape": list(array.shape), "first": first}
