"""The `lowerdeck` command. Each command imports torch only once it has work to do."""

import typer

from lowerdeck.cli import inspect, lower, run, runner, suite

_TAKES_OPTIONS = {"ignore_unknown_options": True}

app = typer.Typer(
    help="Lower PyTorch models to ExecuTorch programs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings=_TAKES_OPTIONS)(lower.lower)
app.command(context_settings=_TAKES_OPTIONS)(run.run)
app.command()(inspect.targets)
app.command()(inspect.doctor)
app.command()(inspect.kernels)
app.add_typer(runner.app, name="runner")
app.add_typer(suite.app, name="suite")


def main() -> None:
    app(prog_name="lowerdeck")
