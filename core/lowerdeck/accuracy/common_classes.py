"""Finds the rows of a 4-bit layer of scores that are worth 8 bits, such as common tokens'."""

from collections.abc import Sequence

import torch

from lowerdeck.accuracy.costs import BUDGET, Costs, weight_of
from lowerdeck.accuracy.judged import Scores, layer_of_scores, returned_values, scores_in
from lowerdeck.accuracy.runs import Call, few_of, values_of
from lowerdeck.ir.nodes import shape_of
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.quantize.weights import WEIGHT_FORMAT

# The rows may take this share of the budget, and must hold this share of the probability.
_BUDGET_SHARE, _LEAST_MASS = 1 / 3, 0.6
_ROW_MULTIPLE, _CALLS = 256, 4


def common_classes(pipeline: Pipeline, calls: Sequence[Call]) -> dict[str, str]:
    """The `precision` that widens the first rows of the scores, if those are the likely ones."""
    final, (output, *others) = pipeline.final, returned_values(pipeline.final)
    layer = None if others or scores_in(output) is not Scores.YES else layer_of_scores(output)
    weight = layer and not treatment_of(layer).precision and weight_of(layer)
    wide = [x for x in pipeline.targets.main.named_schemes if x.weights and x.weights.bits == 8]
    if not (layer and weight and wide and weight.meta[WEIGHT_FORMAT].bits < 8):
        return {}
    classes, width = shape_of(weight)
    affordable = _BUDGET_SHARE * BUDGET.size * Costs(final).bits / (8 * width)
    count = int(affordable) // _ROW_MULTIPLE * _ROW_MULTIPLE
    if not 0 < count < classes // 2:
        return {}
    scores = (values_of(UnroundedRun, final, x, [output])[0] for x in few_of(calls, final, _CALLS))
    mass = torch.cat([x.softmax(-1)[..., :count].sum(-1).flatten() for x in scores]).mean()
    selector = f"{origin_of(layer).selector}[:{count}]"
    return {selector: min(wide, key=lambda x: x.width).name} if mass >= _LEAST_MASS else {}
