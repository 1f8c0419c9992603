"""Chooses activations' ranges by what an error in each part of them does to the outputs.

So a tail that a GELU flattens is clipped, and a rare value that the model depends on is not.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.origin import key_of
from lowerdeck.quantize.calibration import Calibration
from lowerdeck.quantize.tuning import Tuning
from lowerdeck.recovery.samples import Call, real_part
from lowerdeck.recovery.sensitivity import observe_effects

_BINS, _CLIPPING_WEIGHTS = 2048, (2.0, 0.4, 0.08)
_STRETCH, _STRETCHED_SHARE = 1.4, 0.1


def weighted_ranges(final: Editor, calls: Sequence[Call], calibration: Calibration) -> list[Tuning]:
    """Each clips more boldly than the one before, since slopes say little about large errors."""
    seen = {
        n: calibration.seen.get(key_of(n)) for n in final.graph.nodes if n not in final.constants
    }
    bounds = {
        n: each.bounds for n, each in seen.items() if each and each.bounds[0] < each.bounds[1]
    }
    counts = {node: torch.zeros(_BINS, dtype=torch.float64) for node in bounds}

    def observe(node: Node, value: Tensor, effect: Tensor) -> None:
        low, high = bounds[node]
        bins = ((value - low) * (_BINS / (high - low))).nan_to_num_().clamp_(0, _BINS - 1).long()
        weights = effect.where(real_part(value), 0)
        counts[node] += torch.bincount(bins.flatten(), weights.flatten(), _BINS)

    observe_effects(final, calls, bounds, observe)
    histograms = {key_of(n): _with_margin(x, *bounds[n]) for n, x in counts.items() if x.any()}
    return [
        dataclasses.replace(calibration.tuning, histograms=histograms, clipping_weight=weight)
        for weight in _CLIPPING_WEIGHTS * bool(histograms)
    ]


def _with_margin(counts: Tensor, low: float, high: float) -> np.ndarray:
    """Few values may matter, and in other data some of those will be larger."""
    edges = np.linspace(low, high, _BINS + 1)
    larger = ((edges[:-1] + edges[1:]) * _STRETCH / 2).clip(low, high)
    return (
        counts.numpy() + _STRETCHED_SHARE * np.histogram(larger, edges, weights=counts.numpy())[0]
    )
