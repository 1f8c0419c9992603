"""The `lowerdeck` command. Each command imports torch only once it has work to do."""

import signal

import typer

from lowerdeck.cli import (
    build,
    diagnose,
    generate,
    installed,
    llm,
    lower,
    programs,
    run,
    runner,
    suite,
)

_TAKES_OPTIONS = {"ignore_unknown_options": True}

app = typer.Typer(
    help="Lower PyTorch models to ExecuTorch programs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings=_TAKES_OPTIONS)(lower.lower)
app.command()(build.build)
app.command(context_settings=_TAKES_OPTIONS)(run.run)
app.command(context_settings=_TAKES_OPTIONS)(diagnose.explain)
app.command(context_settings=_TAKES_OPTIONS)(diagnose.reduce)
app.command(context_settings=_TAKES_OPTIONS)(llm.llm)
app.command()(generate.generate)
app.command()(installed.targets)
app.command()(installed.doctor)
app.command()(programs.inspect)
app.command()(programs.diff)
app.command()(programs.kernels)
app.add_typer(runner.app, name="runner")
app.add_typer(suite.app, name="suite")


def main() -> None:
    # As on Ctrl-C, temporary files and workers must go when the command is told to stop.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    app(prog_name="lowerdeck")
