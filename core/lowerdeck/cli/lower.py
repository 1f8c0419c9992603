"""`lowerdeck lower`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import lowerdeck
from lowerdeck.cli import loading, precision_file
from lowerdeck.cli.flags import Flags, takes_flags
from lowerdeck.cli.session import AsJson, Verbose, session, showing_wrong_report
from lowerdeck.errors import InputError
from lowerdeck.util import files

if TYPE_CHECKING:
    from lowerdeck.lowered import Lowered


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lowering:
    """The command's options and its steps. Each job of `lowerdeck build` is one of these too."""

    target: loading.TargetName = "xnnpack-fp32"
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The .pte to write.")] = None
    flags: Flags
    etrecord: Annotated[
        Path | None, typer.Option(help="Also write an ETRecord, for ExecuTorch's Inspector.")
    ] = None
    save_precision: Annotated[
        Path | None, typer.Option(help="Write the formats that were chosen, for --precision-file.")
    ] = None
    device_command: Annotated[
        str | None,
        typer.Option(help="Also check on your device, through a command like the host runner."),
    ] = None

    @property
    def outputs(self) -> list[Path]:
        """The files that `save` writes, apart from any artifacts."""
        weights = self.output and self.flags.external_weights and files.beside(self.output, ".ptd")
        return [path for path in (self.output, self.etrecord, weights, self.save_precision) if path]

    def require_writable(self) -> None:
        """Is called before loading, to fail early, and after it, when all inputs are known."""
        if self.etrecord and not self.output:
            raise InputError("--etrecord describes a saved program, so it needs --output")
        files.require_writable(*self.outputs)

    def lower(self, model: str, settings: loading.Settings) -> "Lowered":
        job = loading.load_job(model, settings, [self.target], self.flags)
        self.require_writable()
        lowered = lowerdeck.lower(job.model, **job.options[0].as_arguments())
        if self.flags.verify:
            lowered.verify()  # This adds the layers that lose most to the report.
        self.check_on_device(lowered)
        return lowered

    def check_on_device(self, lowered: "Lowered") -> None:
        from lowerdeck.execute.device import DeviceCommand
        from lowerdeck.verify.references import Subject

        if self.device_command is None:
            return
        run, methods = DeviceCommand(self.device_command), lowered._methods
        if not any(Subject(each).has_state for each in methods.values()):
            lowered.verify(run=run)
        else:  # The command starts afresh each time.
            for name, method in methods.items():
                lowered.verify(run=run, calls=[(name, method.trial_inputs)])
            lowered.report.warnings.append(
                "on the device, only each method's first call was checked"
            )
        lowered.report.executor += f", and {self.device_command}"

    def save(self, lowered: "Lowered") -> None:
        if self.output:
            lowered.save(self.output, etrecord=self.etrecord)
        if self.save_precision:
            files.write_whole(self.save_precision, precision_file.encoded(lowered.precision))


@takes_flags
def lower(
    arguments: loading.Arguments,
    lowering: Lowering,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Lower a model to a .pte, check it, and print a report."""
    with session(verbose) as out:
        lowering.require_writable()
        with showing_wrong_report(out, as_json):
            lowered = lowering.lower(*loading.parsed(arguments, [lowering.target], lowering.flags))
        lowering.save(lowered)
        out.report(lowered.report, as_json)
