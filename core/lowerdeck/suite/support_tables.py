"""Writes each backend's support table from its rules, to the folder that it is given."""

import ast
import inspect
import pkgutil
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._ops import OpOverload

from lowerdeck import registry
from lowerdeck.forms import FORMS
from lowerdeck.forms.canonical_ops import SETTLED, is_canonical, written_as
from lowerdeck.ir.nodes import aten, op_name
from lowerdeck.rules import Rule, Rules

_TRAITS = {
    "channels_last": "channels-last",
    "fuses_clamp": "fuses a clamp",
    "shares_scale": "keeps its scale",
}
_INTRODUCTION = """\
# Ops on {name}

`scripts/support-tables` generates this page from the backend's rules. Ops are named in their
[canonical form](../architecture.md#canonical-form). An op that its rule refuses is tried in pieces,
and goes to the host if those are refused too.
"""
_CANONICAL = """\
# Canonical ops

`scripts/support-tables` generates this page. A [rule](../extending.md#a-rule) can be for these ops,
and for any other that PyTorch does not itself take apart and that writes to no operand.
"""
_SCHEMAS = (each.name.partition("::") for each in torch._C._jit_get_all_schemas())
_ATEN = sorted({name for space, _, name in _SCHEMAS if space == "aten"})


def table(backend: registry.Backend) -> str:
    # The table is the same where a target's own tools are missing.
    targets = list(map(pkgutil.resolve_name(backend.target_class), backend.targets))
    groups: dict[Rules, list[Any]] = {}
    for target in targets:
        groups.setdefault(target.rules, []).append(target)
    lines = [_INTRODUCTION.format(name=backend.name)]
    for rules, members in groups.items():
        lines += [f"## Rules of {', '.join(target.name for target in members)}\n"]
        lines += ["| ops | notes | reasons that the rule may give for refusing |", "|---|---|---|"]
        by_rule: dict[Rule, list[str]] = {}
        for op in sorted(rules, key=op_name):
            by_rule.setdefault(rules[op], []).append(_shown(op))
        for rule, names in by_rule.items():
            notes = ", ".join(text for trait, text in _TRAITS.items() if getattr(rule, trait))
            reasons = dict.fromkeys(_reasons(rule.function, set()))
            lines.append(f"| {', '.join(names)} | {notes} | {'; '.join(reasons)} |")
        lines.append("")
    lines += ["## Rewrites\n", "| rewrite | ops |", "|---|---|"]
    rewrites = dict.fromkeys(rewrite for target in targets for rewrite in target.rewrites)
    lines += [f"| `{r.name}` | {', '.join(map(_shown, r.ops))} |" for r in rewrites]
    return "\n".join(lines) + "\n"


def canonical_ops() -> str:
    with_forms = [op for op in FORMS if isinstance(op, OpOverload) and not is_canonical(op)]
    by_pieces: dict[str, list[str]] = {}
    for op in sorted(with_forms, key=op_name):
        pieces = ", ".join(map(_shown, written_as(op))) or "other ops, or none"
        by_pieces.setdefault(pieces, []).append(_shown(op))
    packets = (getattr(aten, name) for name in _ATEN)
    core = (getattr(packet, name) for packet in packets for name in packet.overloads())
    plain = {op for op in core if torch.Tag.core in op.tags and is_canonical(op)} | SETTLED
    return "\n".join(
        [
            _CANONICAL,
            ", ".join(sorted(map(_shown, plain))),
            "\n## What the others become\n",
            "For one small call of each. Other arguments may add ops.\n",
            "| canonical ops | are what these become |\n|---|---|",
            *(f"| {pieces} | {', '.join(ops)} |" for pieces, ops in sorted(by_pieces.items())),
            "",
        ]
    )


def _shown(op: Any) -> str:
    return f"`{op_name(op).removeprefix('aten.').removesuffix('.default')}`"


def _reasons(function: Any, seen: set[Any]) -> Iterator[str]:
    """The sentences that a rule, or a helper of the backend's that it calls, gives to `require`."""
    seen.add(function)
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    calls = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    ]
    for call in sorted(calls, key=lambda node: (node.lineno, node.col_offset)):
        name = ast.unparse(call.func)
        helper = function.__globals__.get(name)
        if name == "require":
            yield _sentence(call.args[1], function.__globals__).replace("|", "\\|")
        elif (
            inspect.isfunction(helper)
            and helper not in seen
            and _package(helper) == _package(function)
        ):
            yield from _reasons(helper, seen)


def _sentence(node: ast.expr, names: dict[str, Any]) -> str:
    if isinstance(node, ast.JoinedStr):
        return "".join(
            _sentence(getattr(p, "value", p) if isinstance(p, ast.FormattedValue) else p, names)
            for p in node.values
        )
    known = node.value if isinstance(node, ast.Constant) else names.get(ast.unparse(node))
    return str(known) if isinstance(known, str | int | float) else "..."


def _package(function: Any) -> str:
    return function.__module__.partition(".")[0]


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    for each in registry.backends():
        Path(sys.argv[1], f"{each.name}.md").write_text(table(each), encoding="utf-8")
    Path(sys.argv[1], "canonical.md").write_text(canonical_ops(), encoding="utf-8")
