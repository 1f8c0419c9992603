"""`lowerdeck explain` and `lowerdeck reduce`."""

import dataclasses
import functools
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from lowerdeck.cli import loading
from lowerdeck.cli.flags import Flags, anchored, takes_flags
from lowerdeck.cli.session import AsJson, Verbose, session
from lowerdeck.options import EXAMPLE, Options
from lowerdeck.util import files
from lowerdeck.util.own_files import OwnFiles

_REDUCED = "reduced.pt2"
_TEST_CASE = '''\
"""Written by `lowerdeck reduce`. It fails until the fault is fixed."""

import subprocess
import sys
from pathlib import Path

MODEL = Path(__file__).with_name({model!a})
FLAGS = {flags!a}


def test_lowers_and_verifies():
    # In a process of its own, in case the fault is a crash or a hang.
    command = [sys.executable, "-m", "lowerdeck", "lower", str(MODEL), *FLAGS]
    done = subprocess.run(command, capture_output=True, text=True, timeout={timeout}, check=False)
    assert done.returncode == 0, done.stderr
'''


@takes_flags
def explain(
    arguments: loading.Arguments,
    target: Annotated[
        list[str] | None,
        typer.Option("--target", "-t", help=f"{loading.TARGET_HELP} Repeat it to compare."),
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Also write one self-contained page.")] = None,
    *,
    flags: Flags,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Say why each host op was not delegated, what it costs, and what would change that."""
    with session(verbose) as out:
        files.require_writable(html)
        job = _job(arguments, target or ["xnnpack-fp32"], flags)
        from lowerdeck.diagnose import explain as pages

        found = pages.explain(job.options, job.only_method("explain"), bool(html))
        if html:
            files.write_whole(html, pages.as_page(found, job.model_name).encode(errors="replace"))
        out.json(found) if as_json else out.text(pages.as_text(found))


@takes_flags
def reduce(
    arguments: loading.Arguments,
    target: loading.TargetName = "xnnpack-fp32",
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help=f"The .pt2 to write, by default {_REDUCED}. Its test goes beside it.",
        ),
    ] = None,
    *,
    flags: Flags,
    time_limit: Annotated[
        int, typer.Option(min=1, help="Seconds after which one try counts as a hang.")
    ] = 600,
    repair: Annotated[
        bool, typer.Option(help="Repair each try, to shrink a fault that repair does not mend.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Shrink a model that crashes or mismatches to a few ops that fail in the same way."""
    with session(verbose) as out:
        is_named, output = bool(output), output or Path(_REDUCED)
        files.require_writable(output)
        job = _job(arguments, [target], flags)
        test = output.with_name(f"test_{output.name.removesuffix('.pt2').replace('.', '_')}.py")
        files.require_writable(output, test)  # Only now are all the inputs known.
        own = OwnFiles(output.parent, output.name, lambda path: _is_from_reduce(path, test, output))
        own.require_replaceable(dict.fromkeys([test] if is_named else [test, output]))
        from lowerdeck.diagnose import reduce as reducer

        again = functools.partial(_options, arguments, target, flags)
        found = reducer.reduce(job.options[0], job.only_method("reduce"), time_limit, again)
        own_flags = [word for word in arguments if word != job.model_name]
        words = [f"--target={anchored(target)}", *own_flags, *_words(found.options, flags)]
        case = _TEST_CASE.format(model=output.name, flags=words, timeout=time_limit + 60)
        model = {output: reducer.archive(found.program)}
        named, unnamed = (model, {}) if is_named else ({}, model)
        own.write({test: case.encode(), **unnamed}, named)
        out.text(f"{len(found.ops)} of {found.ops_before} ops fail: {found.failure.message}")
        out.text("".join(f"  {op}\n" for op in found.ops) + f"wrote {output} and {test}")


def _is_from_reduce(path: Path, test: Path, model: Path) -> bool:
    """Whether the test is as the template made it, and both files were written at once."""
    if not test.is_file():
        return False
    text = test.read_text("utf-8", "replace")
    text = re.sub(r"timeout=\d+", "timeout=0", re.sub(r"(?m)^FLAGS = \[.*\]$", "FLAGS = []", text))
    is_unedited = text == _TEST_CASE.format(model=model.name, flags=[], timeout=0)
    # Its flags may have been edited too, which only its time shows.
    both = (test, model) if model.is_file() else (test,)
    return is_unedited and all(abs(p.stat().st_mtime - path.stat().st_mtime) < 1 for p in both)


def _job(arguments: list[str], targets: list[str], flags: Flags) -> loading.Job:
    return loading.load_job(*loading.parsed(arguments, targets, flags), targets, flags)


def _options(arguments: list[str], target: str, flags: Flags) -> Options:
    """The user's passes, target and ops need not pickle, so a worker loads their files itself."""
    return _job(arguments, [target], flags).options[0]


def _words(options: Options, flags: Flags) -> list[str]:
    """The flags that make `lowerdeck lower` repeat what is left of the options, from any folder."""
    left: dict[str, Any] = {
        k: None for k, x in options.as_arguments().items() if x is None and hasattr(flags, k)
    }
    left["precision"] = [f"{what}={name}" for what, name in (options.precision or {}).items()]
    left["keep_on_host"], preprocess = options.keep_on_host, flags.preprocess
    if options.calibration == EXAMPLE:
        left["calibration"], preprocess = [EXAMPLE], None
    return dataclasses.replace(flags, **left, preprocess=preprocess, precision_file=None).words()
