"""`lowerdeck lower`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import lowerdeck
from lowerdeck import files, progress, registry
from lowerdeck.cli import options
from lowerdeck.cli.session import AsJson, Verbose, session
from lowerdeck.errors import InputError, VerificationError

_SELECTOR = "a module's path or class name, or an op such as aten.softmax"


def lower(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL [TARGET OPTIONS]",
            help="A .pt2 file, or file.py:function that returns a module and its example inputs. "
            "`lowerdeck targets NAME` lists a target's options.",
        ),
    ],
    target: Annotated[str, typer.Option("--target", "-t")] = "xnnpack-fp32",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The .pte to write.")
    ] = None,
    calibration: Annotated[
        list[Path] | None, typer.Option(help="A .npy, .npz or .pt file, or a folder of them.")
    ] = None,
    calibration_method: Annotated[str, typer.Option(help="histogram or minmax.")] = "histogram",
    keep_on_host: Annotated[
        list[str] | None, typer.Option(help=f"Not to delegate: {_SELECTOR}.")
    ] = None,
    precision: Annotated[
        list[str] | None, typer.Option(metavar="WHAT=float", help=f"WHAT is {_SELECTOR}.")
    ] = None,
    runner: Annotated[
        str | None, typer.Option(help="Keep the host to this runner's kernels.")
    ] = None,
    verify: Annotated[
        bool, typer.Option(help="Run the result against PyTorch before saving it.")
    ] = True,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Lower a model to a .pte, check it, and print a report."""
    with session(verbose) as out:
        registry.backend_of(target)
        if output:
            files.require_writable(output)
        progress.announce("load")
        settings, rest = options.parse(registry.target_class(target), target, arguments)
        chosen = registry.make_target(target, **settings)
        from lowerdeck.cli.models import load_model

        model = load_model(options.only_argument(rest, "model"))
        lowered = lowerdeck.lower(
            model,
            target=chosen,
            calibration=None if chosen.schemes[0].is_float else _calibration(calibration, model),
            calibration_method=calibration_method,  # type: ignore[arg-type]
            keep_on_host=keep_on_host,
            precision=dict(map(_precision, precision or ())),
            runner=runner,
        )
        show = (
            (lambda: out.json(lowered.report.to_dict()))
            if as_json
            else (lambda: out.text(lowered.report))
        )
        if verify:
            progress.announce("verify")
            try:
                lowered.verify()
            except VerificationError:
                show()
                raise
        if output:
            lowered.save(output)
        show()


def _calibration(paths: list[Path] | None, model: Any) -> Any:
    from lowerdeck.tensor_files import CalibrationFiles

    if not paths:
        return None
    if isinstance(model, dict):
        return {
            name: CalibrationFiles([p / name for p in paths], each) for name, each in model.items()
        }
    return CalibrationFiles(paths, model)


def _precision(text: str) -> tuple[str, str]:
    selector, equals, name = text.rpartition("=")
    if not equals:
        raise InputError(f"--precision takes WHAT=PRECISION, such as head=float, not {text!r}")
    return selector, name
