"""`lowerdeck explain` and `lowerdeck reduce`."""

import dataclasses
import functools
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lowerdeck.cli import requests as shared
from lowerdeck.cli.flags import Flags, anchored, takes_flags
from lowerdeck.cli.session import AsJson, Verbose, session
from lowerdeck.util import files
from lowerdeck.util.own_files import OwnFiles

if TYPE_CHECKING:
    from lowerdeck.diagnose.request import Request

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
    arguments: shared.Arguments,
    target: Annotated[
        list[str] | None,
        typer.Option("--target", "-t", help=f"{shared.TARGET_HELP} Repeat it to compare."),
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
        job = shared.load_job(arguments, target or ["xnnpack-fp32"], flags)
        from lowerdeck.diagnose import explain as pages

        found = pages.explain(job.requests, job.only_method("explain"), bool(html), job.evaluate)
        if html:
            files.write_whole(html, pages.as_page(found, job.model_name).encode(errors="replace"))
        out.json(found) if as_json else out.text(pages.as_text(found))


@takes_flags
def reduce(
    arguments: shared.Arguments,
    target: shared.TargetName = "xnnpack-fp32",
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
        job = shared.load_job(arguments, [target], flags)
        test = output.with_name(f"test_{output.name.removesuffix('.pt2').replace('.', '_')}.py")
        files.require_writable(output, test)  # Only now are all the inputs known.
        own = OwnFiles(output.parent, output.name, lambda path: _is_from_reduce(path, test, output))
        own.require_replaceable(dict.fromkeys([test] if is_named else [test, output]))
        from lowerdeck.diagnose import reduce as reducer

        again = functools.partial(_request, arguments, target, flags)
        found = reducer.reduce(job.requests[0], job.only_method("reduce"), time_limit, again)
        words = [f"--target={anchored(target)}", *job.target_flags, *_words(found.request, flags)]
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


def _request(arguments: list[str], target: str, flags: Flags) -> "Request":
    """The user's passes, target and ops need not pickle, so a worker loads their files itself."""
    return shared.load_job(arguments, [target], flags).requests[0]


def _words(request: "Request", flags: Flags) -> list[str]:
    """The flags that make `lowerdeck lower` repeat the request, from any folder."""
    precision = [f"{what}={name}" for what, name in request.precision.items()]
    narrowed = dataclasses.replace(
        flags,
        calibration=flags.calibration if request.calibration else None,
        preprocess=flags.preprocess if request.calibration else None,
        keep_on_host=list(request.keep_on_host),
        precision=precision,
        precision_file=None,
        recover=request.recover,
        min_snr_db=request.min_snr_db,
        metric=flags.metric if request.metric else None,
        min_metric=request.min_metric,
        test_data=None,
    )
    return narrowed.words()
