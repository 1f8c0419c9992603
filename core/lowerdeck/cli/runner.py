"""`lowerdeck runner`."""

from pathlib import Path
from typing import Annotated

import typer

from lowerdeck import registry
from lowerdeck.cli import options
from lowerdeck.cli.run import Artifacts, Weights, read_program, read_whole_program
from lowerdeck.cli.session import FAILED, AsJson, Verbose, session
from lowerdeck.errors import InputError
from lowerdeck.util import files, progress

app = typer.Typer(
    help="Build executables that run a .pte, and check them against one.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command(context_settings={"ignore_unknown_options": True})
def build(
    arguments: Annotated[
        list[str], typer.Argument(metavar="PROGRAM [RUNNER OPTIONS]", help="Any .pte.")
    ],
    runner: Annotated[str, typer.Option(help="`lowerdeck doctor` lists the runners.")] = "host",
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The folder to build in. Default: PROGRAM-RUNNER."),
    ] = None,
    artifacts: Artifacts = None,
    weights: Weights = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Build a runner with the kernels and delegates that a program needs, and no others."""
    with session(verbose) as out:
        registry.require_tools(runner)
        runner_class = registry.runner_class(runner)
        settings, rest = options.parse(runner_class, runner, arguments)
        path = Path(options.only_argument(rest, "program"))
        pte, saved = read_whole_program(path, artifacts, weights)
        folder = build_folder(output, path, runner)
        progress.announce("build")
        manifest = runner_class(**settings).build(pte, saved, folder)
        manifest.save(folder)
        if as_json:
            out.json(manifest.to_dict())
            return
        out.text(folder / manifest.executable)
        for label in ("delegates", "libraries", "kernels"):
            if names := getattr(manifest, label):
                out.text(f"{label:11}{', '.join(names)}")
        for label, size in manifest.sizes.items():
            out.text(f"{label:11}{size:,} bytes")
        for name, version in manifest.requires.items():
            out.text(f"{'requires':11}{name} {version} or later")


def build_folder(given: Path | None, program: Path, runner: str) -> Path:
    folder = given or files.beside(program, f"-{runner}")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"cannot build in {folder}: it is not a folder")
    return folder


@app.command()
def check(
    program: Annotated[Path, typer.Argument(help="Any .pte.")],
    manifest: Annotated[
        Path,
        typer.Argument(help="A build's manifest.json or folder, or a text file of kernel names."),
    ],
    as_json: AsJson = False,
) -> None:
    """Say which of a program's kernels and delegates a build lacks. Fails if it lacks any."""
    with session() as out:
        pte = read_program(program)
        from lowerdeck.pte.manifest import Contents

        kernels, delegates = Contents.load(manifest).missing_for(pte)
        if as_json:
            out.json({"version": 1, "missing_kernels": kernels, "missing_delegates": delegates})
        else:
            lines = [f"missing kernel {name}" for name in kernels]
            lines += [f"missing delegate {name}" for name in delegates]
            out.text("\n".join(lines) or f"{manifest} has all that {program} needs")
        if kernels or delegates:
            raise typer.Exit(FAILED)
