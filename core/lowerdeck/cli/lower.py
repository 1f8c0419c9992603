"""`lowerdeck lower`."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lowerdeck.cli import precision_file
from lowerdeck.cli import requests as shared
from lowerdeck.cli.flags import Flags, takes_flags
from lowerdeck.cli.session import AsJson, Verbose, session, showing_wrong_report
from lowerdeck.errors import InputError
from lowerdeck.util import files

if TYPE_CHECKING:
    from lowerdeck.lowered import Lowered


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lowering:
    """The command's options and its steps. Each job of `lowerdeck build` is one of these too."""

    arguments: shared.Arguments
    target: shared.TargetName = "xnnpack-fp32"
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The .pte to write.")] = None
    flags: Flags
    external_weights: Annotated[
        bool, typer.Option("--external-weights", help="Put the weights in a .ptd beside the .pte.")
    ] = False
    constant_methods: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Add a method that returns this JSON or text."),
    ] = None
    etrecord: Annotated[
        Path | None, typer.Option(help="Also write an ETRecord, for ExecuTorch's Inspector.")
    ] = None
    save_precision: Annotated[
        Path | None, typer.Option(help="Write the formats that were chosen, for --precision-file.")
    ] = None
    verify: Annotated[
        bool, typer.Option(help="Check the result against PyTorch, and repair it if need be.")
    ] = True

    @property
    def outputs(self) -> list[Path]:
        """The files that `save` writes, apart from any artifacts."""
        weights = self.output and self.external_weights and files.beside(self.output, ".ptd")
        return [path for path in (self.output, self.etrecord, weights, self.save_precision) if path]

    def load(self) -> shared.Job:
        if self.etrecord and not self.output:
            raise InputError("--etrecord describes a saved program, so it needs --output")
        files.require_writable(self.output, self.etrecord, self.save_precision)
        job = shared.load_job(self.arguments, [self.target], self.flags)
        files.require_writable(*self.outputs)  # Only now are all the inputs known.
        return job

    def lower(self, job: shared.Job) -> "Lowered":
        constants = dict(map(_parse_constant, self.constant_methods or ()))
        request = dataclasses.replace(
            job.requests[0],
            external_weights=self.external_weights,
            constant_methods=constants,
            verify=self.verify,
        )
        lowered = request.lower(job.model)
        if self.verify:
            lowered.verify()  # This adds the layers that lose most to the report.
        job.evaluate(lowered)
        return lowered

    def save(self, lowered: "Lowered") -> None:
        if self.output:
            lowered.save(self.output, etrecord=self.etrecord)
        if self.save_precision:
            files.write_whole(self.save_precision, precision_file.encoded(lowered.precision))


def _parse_constant(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise InputError(f"--constant-methods takes NAME=VALUE, such as get_rate=16, not {text!r}")
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, value


@takes_flags
def lower(lowering: Lowering, as_json: AsJson = False, verbose: Verbose = False) -> None:
    """Lower a model to a .pte, check it, and print a report."""
    with session(verbose) as out:
        with showing_wrong_report(out, as_json):
            lowered = lowering.lower(lowering.load())
        lowering.save(lowered)
        out.report(lowered.report, as_json)
