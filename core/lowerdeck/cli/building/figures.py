"""Measures what a job's budgets and its baseline are about."""

import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowerdeck import registry

if TYPE_CHECKING:
    from lowerdeck.lowered import Lowered


def of_report(report: dict[str, Any]) -> dict[str, float]:
    outputs = [each for check in report["verification"] or () for each in check["outputs"]]
    ratios = [each["snr_db"] for each in outputs if each["snr_db"] is not None]
    figures = {
        "bytes": report["bytes"],
        "arena_bytes": sum(report["arena_bytes"]),
        "host_ops": len(report["fallbacks"]),
        "partitions": len(report["partitions"]),
        **report["cost"],
        "snr_db": min(ratios, default=None),
    }
    judged = report["evaluation"] or {}
    figures |= {
        name: judged[name] for name in ("snr_db", "top_class_agreement", "metric") if judged
    }
    return {name: value for name, value in figures.items() if value is not None}


def of_firmware(lowered: "Lowered", wanted: Collection[str]) -> dict[str, float]:
    """Its flash, and the instructions of its longest method on the example."""
    from lowerdeck.ir.buckets import method_of
    from lowerdeck.pte import Pte

    program, methods = lowered._program, lowered._methods.values()
    own = wanted and next(iter(methods)).pipeline.targets.main.firmware_runner()
    if not own:
        return {}
    runner: Any = program.options.chosen_runner or own
    registry.require_tools(runner.name)
    pte = Pte(program.checkable)
    with tempfile.TemporaryDirectory() as folder:
        figures = {"flash_bytes": runner.build(pte, lowered.artifacts, Path(folder)).sizes["flash"]}
    for method in methods if "instructions" in wanted else ():
        inputs = method.as_stored(method.trial_inputs)
        done = runner.run(pte, lowered.artifacts, method_of(method.name), inputs)
        figures["instructions"] = max(figures.get("instructions", 0), done.figures["instructions"])
    return figures
