"""Gathers where each of a model's ops runs on some targets, why, and at what cost."""

import html
import json
import operator
from collections.abc import Sequence
from importlib import resources
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.diagnose.advice import advice_for
from lowerdeck.diagnose.layer_errors import layer_errors
from lowerdeck.diagnose.request import Request
from lowerdeck.errors import InputError, LowerdeckError
from lowerdeck.formats import placement
from lowerdeck.ir.nodes import is_size
from lowerdeck.ir.origin import origin_of
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.planning import Plan
from lowerdeck.pipeline.preparation import working_copy
from lowerdeck.pipeline.summary import host_reasons
from lowerdeck.pipeline.work import work_shares
from lowerdeck.target import Partition

VERSION = 1
_HOST, _EXACT_DB = "host", 160.0


def explain(
    requests: Sequence[Request], source: ExportedProgram, with_errors: bool
) -> dict[str, Any]:
    """The result is JSON data. With several targets, one that fails is a column that says why."""
    columns = []
    for request in requests:
        try:
            columns.append(_column(request, source, with_errors))
        except LowerdeckError as error:
            if len(requests) == 1 or (isinstance(error, InputError) and not columns):
                raise
            columns.append({"target": request.target.name, "error": str(error)})
    graph = working_copy(source, requests[0].passes).graph
    return {"version": VERSION, "ops": _ops(list(graph.nodes)), "targets": columns}


def _ops(nodes: list[Node]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    position: dict[Node, int] = {}
    for node in nodes:
        if node.target is operator.getitem and node.all_input_nodes[0] in position:
            position[node] = position[node.all_input_nodes[0]]
        elif node.op == "call_function" and node.users and not is_size(node):
            origin, position[node] = origin_of(node), len(rows)
            rows.append(
                {
                    "name": origin.name,
                    "op": origin.op,
                    "modules": list(dict.fromkeys(path for path, _ in origin.modules if path)),
                    "source": origin.source,
                    "reads": sorted({position[s] for s in node.all_input_nodes if s in position}),
                }
            )
    return rows


def _column(request: Request, source: ExportedProgram, with_errors: bool) -> dict[str, Any]:
    lowered = request.lower(source)
    method: LoweredMethod = lowered._methods["forward"]
    shares = work_shares(method.pipeline.canonical)
    host_ops = [
        {
            "name": origin.name,
            "op": origin.op,
            "module": origin.module,
            "source": origin.source,
            "reason": reason,
            "share": shares.get(origin.name, 0.0),
            "advice": advice_for(reason),
        }
        for origin, reason in host_reasons(method.plan).items()
    ]
    errors = layer_errors(request, method) if with_errors else {}
    return {
        "target": request.target.name,
        "report": lowered.report.to_dict(),
        "places": _places(method.plan) | {each["name"]: _HOST for each in host_ops},
        "on_fallback": [vars(each) for each in lowered.report.on_fallback],
        "host_ops": sorted(host_ops, key=lambda each: -each["share"]),
        "errors_db": {
            kind: {name: max(min(db, _EXACT_DB), -_EXACT_DB) for name, db in found.items()}
            for kind, found in errors.items()
        },
    }


def _places(plan: Plan) -> dict[Any, Any]:
    """Each op's partition, from 1. An op that was folded into others has none."""
    partitions = [step for step in plan.steps if isinstance(step, Partition)]
    return {
        origin_of(member).name: number
        for number, partition in enumerate(partitions, 1)
        for op in partition.ops
        for member in placement.with_fused(op.node)
    }


def as_text(explanation: dict[str, Any]) -> str:
    lines = []
    for column in explanation["targets"]:
        if "error" in column:
            lines.append(f"{column['target']}: does not lower: {column['error']}")
            continue
        host_ops, count = column["host_ops"], len(column["report"]["partitions"])
        share = sum(each["share"] for each in host_ops)
        lines.append(
            f"{column['target']}: {count} partitions, and {len(host_ops)} host ops "
            f"with {share:.1%} of the work"
        )
        for each in host_ops:
            where = each["module"] and f" in {each['module']}"
            lines += [
                f"{each['share']:7.1%}  {each['op']}{where} ({each['source']})",
                f"         why: {each['reason']}",
                f"         to delegate it: {each['advice']}",
            ]
        for each in column["on_fallback"]:
            where = each["module"] and f" in {each['module']}"
            lines += [
                f"fallback {each['op']}{where} ({each['source']})",
                f"         why: {each['reason']}",
                f"         to move it back: {advice_for(each['reason'])}",
            ]
        lines += [
            f"repaired {each['op']} ({each['source']}): {each['action']}, since {each['problem']}"
            for each in column["report"]["repairs"]
        ]
    return "\n".join(lines)


def as_page(explanation: dict[str, Any], title: str) -> str:
    """The data is JSON that cannot close its element, and the script shows it only as text."""
    folder = resources.files(__package__) / "page"
    style, script = ((folder / name).read_text("utf-8") for name in ("style.css", "script.js"))
    data = json.dumps(explanation).replace("<", "\\u003c")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width">\n'
        f"<title>{html.escape(title)}</title>\n<style>{style}</style></head>\n"
        f"<body><h1>{html.escape(title)}</h1>\n"
        f'<script type="application/json" id="data">{data}</script>\n'
        f"<script>{script}</script></body></html>\n"
    )
