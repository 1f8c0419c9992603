"""Prints docs/reference.md, from the docstrings and signatures of the public names."""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import lowerdeck
from lowerdeck import errors, options, rules, target, testing

_FUNCTIONS_OF = (lowerdeck.constants, lowerdeck.passes, testing)
_CLASSES = (lowerdeck.Lowered, lowerdeck.PassManager, rules.Rules, rules.Op, rules.Value)


def _entry(name: str, thing: Any) -> Iterator[str]:
    call = ""
    if inspect.isfunction(thing):
        given = [x for x in inspect.signature(thing).parameters.values() if x.name != "self"]
        bare = (
            x.replace(annotation=x.empty, default=x.empty if x.default is x.empty else ...)
            for x in given
        )
        call = str(inspect.Signature(list(bare))).replace("Ellipsis", "...")
    yield f"### `{name}{call}`"
    yield inspect.cleandoc(thing.__doc__ or "")


def _with_members(kind: type) -> Iterator[str]:
    yield f"## `{kind.__name__}`"
    yield inspect.cleandoc(kind.__doc__ or "")
    for name, member in vars(kind).items():
        is_code = inspect.isfunction(member) or hasattr(member, "__get__")
        if is_code and member.__doc__ and not name.startswith("_"):
            yield from _entry(f"{kind.__name__}.{name}", member)


def _parts() -> Iterator[str]:
    yield "# API reference"
    yield "`scripts/support-tables` generates this page from the docstrings."
    yield "## `lowerdeck.lower`"
    yield from _entry("lower", inspect.unwrap(lowerdeck.lower))
    described = (x for x in dataclasses.fields(options.Options) if x.metadata)
    rows = (f"| `{x.name}` | `{x.default!r}` | {x.metadata['help']} |" for x in described)
    yield "\n".join(["| option | default | meaning |", "|---|---|---|", *rows])
    for kind in (*_CLASSES, target.Target, target.Delegate):
        yield from _with_members(kind)
    yield "## Errors"
    for name in (each for each in lowerdeck.__all__ if each.endswith("Error")):
        yield from _entry(name, getattr(errors, name))
    for module in _FUNCTIONS_OF:
        yield f"## `{module.__name__}`"
        members = vars(module).items()
        own = [k for k, x in members if getattr(x, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", own):
            if getattr(module, name).__doc__ and not name.startswith("_"):
                yield from _entry(name, getattr(module, name))


if __name__ == "__main__":
    print("\n\n".join(filter(None, _parts())))
