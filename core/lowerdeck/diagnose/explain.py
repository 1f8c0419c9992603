"""Gathers where each of a model's ops runs on some targets, why, and at what cost."""

import contextlib
import html
import json
import math
import warnings
from collections.abc import Sequence
from importlib import resources
from typing import Any

from torch.export import ExportedProgram

from lowerdeck.api import lower
from lowerdeck.diagnose.advice import advice_for, try_fallback
from lowerdeck.diagnose.layer_costs import layer_costs
from lowerdeck.diagnose.layer_errors import layer_errors
from lowerdeck.diagnose.tensors import formats, model_graph
from lowerdeck.driver.summary import fallback_reasons, host_reasons
from lowerdeck.errors import AccuracyError, InputError, LowerdeckError, VerificationError
from lowerdeck.formats import placement
from lowerdeck.frontend.preparation import working_copy
from lowerdeck.ir.origin import Origin, origin_of
from lowerdeck.lowered import Lowered
from lowerdeck.options import EXAMPLE, Options
from lowerdeck.pipeline.cost_model import work_shares
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.plan import Plan
from lowerdeck.report import Evaluation
from lowerdeck.target import Partition
from lowerdeck.util import progress
from lowerdeck.util.paths import made_relative

VERSION = 1
_HOST, _EXACT_DB = "host", 160.0
_SCRIPTS = ("common", "targets", "costs", "flow", "graph", "errors", "main")


def explain(
    each_target: Sequence[Options],
    source: ExportedProgram,
    measure: bool,
) -> dict[str, Any]:
    """The result is JSON data. With several targets, one that fails is a column that says why.

    With `measure`, each program is also run, for its accuracy and for each layer's error and cost.
    """
    columns: list[dict[str, Any]] = []
    graph = model_graph(working_copy(source, list(each_target[0].passes)))
    for options in each_target:
        try:
            lowered = _lowered(options, source)
            measured = _measured(options, lowered) if measure else {"errors_db": {}}
            columns.append(_column(options, lowered, graph) | measured)
            del lowered  # While it is loaded, the next one's memory cannot be measured.
        except LowerdeckError as error:
            if len(each_target) == 1 or (isinstance(error, InputError) and not columns):
                raise
            columns.append({"target": options.target.name, "error": str(error)})
    return made_relative({"version": VERSION, **graph, "targets": columns})


def _lowered(options: Options, source: ExportedProgram) -> Lowered:
    """A wrong or useless program is explained too, and so is one with no calibration data."""
    arguments = options.as_arguments(calibration=options.calibration or EXAMPLE)
    try:
        return lower(source, **arguments)
    except VerificationError as error:
        lowered = lower(source, **{**arguments, "verify": False})
        lowered.report.warnings += [str(error)] * isinstance(error, AccuracyError)
        return lowered


def _column(options: Options, lowered: Lowered, graph: dict[str, Any]) -> dict[str, Any]:
    method: LoweredMethod = lowered._methods["forward"]
    shares, on_host = work_shares(method.pipeline.canonical), host_reasons(method.plan)
    fallback, stay = (on_host and try_fallback(options, method.source)) or (None, set())
    by_name = {op["name"]: op for op in graph["ops"]}

    def refused(origin: Origin, reason: str) -> dict[str, Any]:
        unlisted = {"op": origin.op, "modules": [], "gives": [], "reads": [], "inputs": []}
        advice = advice_for(reason, by_name.get(origin.name, unlisted), graph)
        if fallback and origin.name not in stay:
            advice += f"; or give fallback={fallback}, which takes it"
        return {
            "name": origin.name,
            "op": origin.op,
            "module": origin.module,
            "source": origin.source,
            "method": method.name,
            "reason": reason,
            "share": shares.get(origin.name, 0.0),
            "advice": advice,
        }

    host_ops = [refused(*each) for each in on_host.items()]
    return {
        "target": options.target.name,
        "report": lowered.report.to_dict(),
        "choices": _choices(options),
        "places": _places(method.plan) | {each["name"]: _HOST for each in host_ops},
        "formats": formats(method.plan),
        "on_fallback": [refused(*each) for each in fallback_reasons(method.plan).items()],
        "host_ops": sorted(host_ops, key=lambda each: -each["share"]),
    }


def _choices(options: Options) -> dict[str, Any]:
    """The options of `lower` that were given, apart from the target's own."""

    def shown(value: Any) -> Any:
        if isinstance(value, dict):
            return ", ".join(f"{key}={item}" for key, item in value.items())
        if isinstance(value, list | tuple):
            return ", ".join(str(shown(each)) for each in value)
        if isinstance(value, str | int | float):
            return value
        return getattr(value, "name", None) or getattr(value, "__name__", "given")

    plain, given = Options().as_arguments(), options.as_arguments() | {"target": None}
    given |= {name: "given" for name in ("calibration", "test_data") if given[name] is not None}
    return {key: shown(value) for key, value in given.items() if value and value != plain[key]}


def _measured(options: Options, lowered: Lowered) -> dict[str, Any]:
    method: LoweredMethod = lowered._methods["forward"]
    progress.announce("measure")
    if method.example is not None:
        # The report has the verdict, and the page shows a wrong result as one.
        with contextlib.suppress(VerificationError), warnings.catch_warnings(action="ignore"):
            lowered.verify()
    errors, note = layer_errors(lowered._program.options, method)
    return {
        "errors_db": {
            kind: {
                name: max(min(db, _EXACT_DB), -_EXACT_DB)
                for name, db in found.items()
                if not math.isnan(db)
            }
            for kind, found in errors.items()
        },
        "errors_note": note,
        **layer_costs(options, lowered),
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
        if judged := column["report"]["evaluation"]:
            lines.append(f"evaluated {Evaluation(**judged)}")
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
                f"         to move it back: {each['advice']}",
            ]
        lines += [
            f"repaired {each['op']} ({each['source']}): {each['action']}, since {each['problem']}"
            for each in column["report"]["repairs"]
        ]
    return "\n".join(lines)


def as_page(explanation: dict[str, Any], title: str) -> str:
    """The data is JSON that cannot close its element, and the script shows it only as text."""
    folder, title = resources.files(__package__) / "page", made_relative(title)
    style = (folder / "style.css").read_text("utf-8")
    script = "".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    # A wrong program's figures can be NaN, which Python writes and JavaScript does not read.
    finite = json.loads(json.dumps(explanation), parse_constant=lambda _: None)
    data = json.dumps(finite).replace("<", "\\u003c")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{html.escape(title)}</title>\n<style>{style}</style></head>\n"
        f"<body><h1>{html.escape(title)}</h1>\n"
        f'<script type="application/json" id="data">{data}</script>\n'
        f"<script>{script}</script></body></html>\n"
    )
