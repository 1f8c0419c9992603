"""`lowerdeck lower`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from lowerdeck.cli import requests as shared
from lowerdeck.cli.flags import Flags, takes_flags
from lowerdeck.cli.session import AsJson, Verbose, session
from lowerdeck.errors import InputError, VerificationError
from lowerdeck.util import files, progress


@takes_flags
def lower(
    arguments: shared.Arguments,
    target: shared.TargetName = "xnnpack-fp32",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The .pte to write.")
    ] = None,
    *,
    flags: Flags,
    external_weights: Annotated[
        bool, typer.Option("--external-weights", help="Put the weights in a .ptd beside the .pte.")
    ] = False,
    etrecord: Annotated[
        Path | None, typer.Option(help="Also write an ETRecord, for ExecuTorch's Inspector.")
    ] = None,
    verify: Annotated[
        bool, typer.Option(help="Run the result against PyTorch before saving it.")
    ] = True,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Lower a model to a .pte, check it, and print a report."""
    with session(verbose) as out:
        if etrecord and not output:
            raise InputError("--etrecord describes a saved program, so it needs --output")
        files.require_writable(output, etrecord)
        job = shared.load_job(arguments, [target], flags)
        weights = output.with_suffix(".ptd") if output and external_weights else None
        files.require_writable(output, etrecord, weights)  # Only now are all the inputs known.
        request = dataclasses.replace(job.requests[0], external_weights=external_weights)
        lowered = request.lower(job.model)

        def show() -> None:
            out.json(lowered.report.to_dict()) if as_json else out.text(lowered.report)

        if verify:
            progress.announce("verify")
            try:
                lowered.verify()
            except VerificationError:
                show()
                raise
        if output:
            lowered.save(output, etrecord=etrecord)
        show()
