"""`lowerdeck inspect`, `diff` and `kernels`, which read any .pte."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from lowerdeck.cli.run import read_program
from lowerdeck.cli.session import AsJson, session

Program = Annotated[Path, typer.Argument(help="Any .pte.")]


def inspect(
    program: Program,
    in_full: Annotated[bool, typer.Option("--all", help="List every instruction.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a .pte's methods and instructions, where its bytes go, and what its blobs hold."""
    with session() as out:
        pte = read_program(program)
        from lowerdeck.diagnose import anatomy

        found = anatomy.describe(pte)
        out.json(found) if as_json else out.text(anatomy.as_text(found, in_full))


def diff(before: Program, after: Program, as_json: AsJson = False) -> None:
    """Say what changed between two programs: delegation, kernels, bytes, memory and cost."""
    with session() as out:
        programs = read_program(before), read_program(after)
        from lowerdeck.diagnose import anatomy

        old, new = (anatomy.figures(anatomy.describe(each)) for each in programs)
        changes = {k: (old[k], new[k]) for k in dict.fromkeys([*old, *new]) if old[k] != new[k]}
        is_same = programs[0].data == programs[1].data
        if as_json:
            out.json({"version": anatomy.VERSION, "same_bytes": is_same, "changes": changes})
            return
        for name, (a, b) in changes.items():
            out.text(f"{name}: {a:,} -> {b:,}" + (f" ({b / a - 1:+.1%})" if a and b else ""))
        if not changes:
            out.text("They are the same." if is_same else "Only their weights or arguments differ.")


class Format(enum.StrEnum):
    TEXT = "text"
    JSON = "json"
    SELECT_OPS = "select-ops"


def kernels(
    program: Program,
    form: Annotated[
        Format,
        typer.Option("--format", help="select-ops is the value for EXECUTORCH_SELECT_OPS_LIST."),
    ] = Format.TEXT,
    as_json: AsJson = False,
) -> None:
    """List the kernels and delegates that a .pte calls."""
    with session() as out:
        pte = read_program(program)
        from lowerdeck.pte import is_built_in

        if as_json or form is Format.JSON:
            out.json({"version": 1, "kernels": pte.kernels, "delegates": pte.delegates})
        elif form is Format.SELECT_OPS:
            out.text(",".join(name for name in pte.kernels if not is_built_in(name)))
        else:
            for kind, names in (("delegate", pte.delegates), ("kernel", pte.kernels)):
                for name in names:
                    out.text(f"{kind:9}{name}")
