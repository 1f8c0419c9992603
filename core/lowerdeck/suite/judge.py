"""Runs one case on one flow, and says how it went. This is what a worker process does."""

import copy
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowerdeck import errors
from lowerdeck.ir.evaluate import private_copy
from lowerdeck.suite.cases import built_in, load_cases
from lowerdeck.suite.discovery import find_flow
from lowerdeck.suite.flows import Flow, MissingKernels
from lowerdeck.suite.results import CaseResult, Outcome
from lowerdeck.util import compare

_STAGE_OUTCOMES = {"quantize": Outcome.QUANTIZE_FAILED, "compile": Outcome.COMPILE_FAILED}


def prepare(flow_name: str, sources: tuple[str, ...]) -> str:
    """The slow imports, which no case's time limit should include. Returns the flow's executor."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    load_cases(sources)
    return find_flow(flow_name).load()


def run_case(flow_name: str, sources: tuple[str, ...], case: str) -> CaseResult:
    flow, sample = find_flow(flow_name), load_cases(sources)[case].sample()
    model, inputs = copy.deepcopy(sample.model), pytree.tree_map(private_copy, sample.inputs)
    try:
        with torch.no_grad():
            expected = pytree.tree_leaves(model(*inputs))
    except RuntimeError as error:
        # A dozen of the wheel's modules are like this. There is nothing to lower or to compare.
        why = "PyTorch itself rejects the module"
        result = CaseResult(flow.name, case, Outcome.REFUSED, errors.first_line(error))
        result.expected, result.expected_reason = Outcome.REFUSED, why
        return result
    try:
        trial = flow.run(sample)
    except Exception as error:
        ours = isinstance(error, errors.LowerdeckError | MissingKernels)
        result = CaseResult(
            flow.name, case, _outcome(error), str(error) if ours else errors.first_line(error)
        )
        if flow.refuses_random_programs and case.startswith("fuzz/"):
            result.expected, result.expected_reason = Outcome.REFUSED, "its host has few kernels"
        if case.startswith("opinfo/"):
            result.expected, result.expected_reason = Outcome.REFUSED, "not every op is lowered"
        return result
    result = CaseResult(flow.name, case, Outcome.NOT_RUN, "", trial.partitions, trial.host_ops)
    result.repairs, result.figures = trial.repairs, trial.figures
    if trial.outputs is None:
        return result
    needed_db = flow.needed_db(sample, len(expected))
    if any(hasattr(weight, "__tensor_flatten__") for weight in sample.model.parameters()):
        # From torchao's `quantize_`: it rounds its own activations, and a program need not.
        needed_db = [min(each, compare.FP16_DB) for each in needed_db]
    problem, ratio = _compared(flow, trial.outputs, expected, needed_db)
    wholly = trial.partitions and not trial.host_ops
    outcome = (
        Outcome.MISMATCH if problem else Outcome.PASSED if wholly else Outcome.PASSED_WITH_HOST_OPS
    )
    if trial.repairs and not problem and _must_need_no_repair(flow, case):
        outcome, problem = Outcome.NEEDED_REPAIR, "; ".join(trial.repairs)
    result.outcome, result.message, result.snr_db = outcome, problem or "", ratio
    return result


def _must_need_no_repair(flow: Flow, case: str) -> bool:
    """Repair would hide a bug of ours, so the cases that we know are listed with their fault."""
    listed = {entry.case for entry in flow.expected_failures if entry.kind == Outcome.NEEDED_REPAIR}
    return case in listed or any(case == each.name for each in built_in())


def _outcome(error: Exception) -> Outcome:
    match error:
        case errors.UnsupportedError() | errors.InputError():
            return Outcome.REFUSED
        case errors.VerificationError():
            return Outcome.MISMATCH
        case MissingKernels():
            return Outcome.MISSING_KERNEL
        case errors.ExecutionError(phase=phase):
            return Outcome.LOAD_FAILED if phase == "load" else Outcome.CRASH
        case errors.LoweringError(stage=stage):
            return _STAGE_OUTCOMES.get(stage, Outcome.LOWER_FAILED)
    return Outcome.LOWER_FAILED


def _compared(
    flow: Flow, actual: Sequence[Any], expected: Sequence[Any], needed_db: Sequence[float]
) -> tuple[str | None, float | None]:
    """The first problem, and the lowest finite signal-to-noise ratio."""
    if len(actual) != len(expected):
        return f"there are {len(actual)} outputs, but PyTorch gives {len(expected)}", None
    verdicts = [_verdict(flow, *each) for each in zip(actual, expected, needed_db, strict=True)]
    problems = (f"output {index} {v.problem}" for index, v in enumerate(verdicts) if v.problem)
    ratios = [
        round(v.snr_db, 1) for v in verdicts if v.snr_db is not None and math.isfinite(v.snr_db)
    ]
    return next(problems, None), min(ratios, default=None)


def _verdict(flow: Flow, actual: Any, expected: Any, needed_db: float) -> compare.Verdict:
    if compare.form_problem(actual, expected) or not isinstance(expected, torch.Tensor):
        return compare.judge_float(actual, expected, needed_db)
    if expected.is_complex():
        actual, expected = (torch.view_as_real(x.resolve_conj()) for x in (actual, expected))
    if not expected.is_floating_point() and flow.quantized:
        # Rounding makes ties, so some indices and comparisons may differ; most must not.
        wrong = int((actual != expected).sum())
        too_many = wrong > max(1, expected.numel() // 4)
        return compare.Verdict(
            f"differs in {wrong} of {expected.numel()} values" if too_many else None
        )
    if flow.quantized:
        actual, expected = actual[expected.isfinite()], expected[expected.isfinite()]
    narrow = expected.is_floating_point() and expected.dtype.itemsize < 4
    return compare.judge_float(
        actual, expected, min(needed_db, compare.FP16_DB) if narrow else needed_db
    )
