"""Holds the figures of a job to the limits in its `budget` table."""

import math
from collections.abc import Mapping
from typing import Any

from lowerdeck.cli.building.recipes import Recipe, require_known
from lowerdeck.cli.options import whole_number
from lowerdeck.errors import InputError

_FROM_TARGET = "this target does not estimate it"
# Each budget is named after the figure that it limits. Here is why a job may lack that figure.
_BUDGETS = {
    "max-bytes": "",
    "max-arena-bytes": "",
    "max-host-ops": "",
    "max-partitions": "",
    "max-cycles": _FROM_TARGET,
    "max-sram-bytes": _FROM_TARGET,
    "max-flash-bytes": _FROM_TARGET,
    "max-instructions": "this target has no firmware that runs here",
    "max-dram-bytes": _FROM_TARGET,
    "min-snr-db": "it takes a float output, and test-data or verify",
    "min-top-class-agreement": "it takes test-data, and an output of class scores",
    "min-metric": "it takes test-data and a metric",
}


def limits_of(recipe: Recipe) -> dict[str, float]:
    where = f"the budget of {recipe.name}"
    require_known(recipe.budget, _BUDGETS, where)
    return {key: _number(key, value, where) for key, value in recipe.budget.items()}


def firmware_figures(limits: Mapping[str, Any]) -> list[str]:
    """The figures that take a build of the firmware, if these budgets ask for them."""
    return [
        name
        for name in ("flash_bytes", "instructions")
        if f"max-{name}".replace("_", "-") in limits
    ]


def exceeded(limits: Mapping[str, float], figures: Mapping[str, float]) -> list[str]:
    """A sentence for each budget that is not met. One that cannot be measured is not met."""
    problems = []
    for key, limit in limits.items():
        name = key[len("max-") :].replace("-", "_")
        if (found := figures.get(name)) is None:
            problems.append(f"{key} cannot be checked: {_BUDGETS[key]}")
        elif not (found <= limit if key.startswith("max") else found >= limit):
            problems.append(f"{name} is {_shown(found)}, and {key} is {_shown(limit)}")
    return problems


def _number(key: str, value: Any, where: str) -> float:
    is_size = key.endswith("bytes")
    try:
        number: Any = whole_number(value) if is_size and isinstance(value, str) else value
    except ValueError:
        number = None
    if type(number) not in (int, float) or math.isnan(number):
        example = ', or a size such as "512K"' * is_size
        raise InputError(f"{where}: {key} must be a number{example}, not {value!r}")
    return number


def _shown(number: float) -> str:
    return f"{number:,}" if isinstance(number, int) else f"{number:,.6g}"
