"""`lowerdeck.lower`."""

import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from lowerdeck.driver.loop import attempt, settle
from lowerdeck.driver.methods import methods_of
from lowerdeck.lowered import Lowered
from lowerdeck.options import Options
from lowerdeck.passes.managing.dumps import dumping
from lowerdeck.passes.managing.stages import StageRunner
from lowerdeck.target import Target
from lowerdeck.util.lock import one_at_a_time
from lowerdeck.util.stopwatch import Stopwatch

Model = torch.nn.Module | ExportedProgram


@one_at_a_time
def lower(
    model: Model | Mapping[str, Model],
    example_inputs: Any = None,
    target: str | Target | Mapping[str, str | Target] = Options.target,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    **given: Any,
) -> Lowered:
    """Lowers a model to an ExecuTorch program for `target`, and checks it against PyTorch.

    The model is not changed. A program that stays wrong raises `VerificationError`.
    For several methods, `model` maps their names to modules or programs. The inputs, the dynamic
    shapes, the data and, if need be, `target` and `fallback` then map the same names to values.
    The other arguments are the fields of `Options`.
    """
    options, stopwatch = Options(target, **given), Stopwatch()
    with dumping(options.dump_dir) as after_pass:
        stages = StageRunner(stopwatch, after_pass=after_pass)
        methods = methods_of(model, example_inputs, example_kwargs, dynamic_shapes, options, stages)
        lowered = Lowered(*settle(functools.partial(attempt, options, stopwatch), methods))
    for warning in lowered.report.warnings:
        warnings.warn(warning, stacklevel=3)
    return lowered


# `help` and editors show each option as an argument.
_own, _options = (list(inspect.signature(each).parameters.values()) for each in (lower, Options))
vars(lower)["__signature__"] = inspect.signature(lower).replace(parameters=_own[:-1] + _options[1:])
