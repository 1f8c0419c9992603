"""Chooses activations' ranges by what an error in each part of them does to the outputs.

So a tail that a GELU flattens is clipped, and a value that the model depends on gets room.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.accuracy.runs import Call, real_part
from lowerdeck.accuracy.sensitivity import observe_effects
from lowerdeck.ir.origin import key_of
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.quantize.tuning import Tuning, Weighted

_BINS = 2048
# From careful to bold. Slopes say little about the large errors that clipping makes.
CLIPPING_WEIGHTS = (16.0, 2.0, 0.3, 0.05)
_STRETCH, _STRETCHED_SHARE, _MOST_STRETCH = 1.4, 0.1, 2.5


def weighted_ranges(
    pipeline: Pipeline, calls: Sequence[Call], weights: Sequence[float]
) -> list[Tuning]:
    """One for each of these clipping weights, if the graph has ranges."""
    final, calibration, tuning = pipeline.final, pipeline.calibration, pipeline.decisions.tuning
    seen = {
        n: calibration.seen.get(key_of(n)) for n in final.graph.nodes if n not in final.constants
    }
    bounds = {n: x.bounds for n, x in seen.items() if x and x.bounds[0] < x.bounds[1]}
    counts = {node: torch.zeros(_BINS, dtype=torch.float64) for node in bounds}
    peaks: dict[Node, list[float]] = {node: [] for node in bounds}

    def observe(node: Node, value: Tensor, effect: Tensor) -> None:
        (low, high), real = bounds[node], real_part(value)
        bins = ((value - low) * (_BINS / (high - low))).nan_to_num_().clamp_(0, _BINS - 1).long()
        counts[node] += torch.bincount(bins.flatten(), effect.where(real, 0).flatten(), _BINS)
        peaks[node] += [value.where(real, 0).abs().max().item()] if value.numel() else []

    observe_effects(final, calls if bounds else (), bounds, observe)
    found = {
        key_of(node): _to_expect(each.numpy(), *bounds[node], peaks[node])
        for node, each in counts.items()
        if each.any()
    }
    by_weight = (
        {key: Weighted(*each, weight) for key, each in found.items()} for weight in weights
    )
    return [dataclasses.replace(tuning, histograms=each) for each in by_weight if each]


def _to_expect(
    counts: np.ndarray, low: float, high: float, peaks: list[float]
) -> tuple[np.ndarray, float, float]:
    """The histogram of other data, and its bounds.

    Some of the values that matter will be larger there. And where the calls' peaks differ much,
    another call may go beyond them all.
    """
    spread = min(
        np.exp(np.log(np.maximum(peaks, max(peaks) / 10 + 1e-30)).std()), _MOST_STRETCH**0.5
    )
    centers = low + (np.arange(_BINS) + 0.5) * ((high - low) / _BINS)
    places = (centers, (centers * _STRETCH).clip(low, high), centers * spread, centers * spread**2)
    shares = (1, _STRETCHED_SHARE, 3 * _STRETCHED_SHARE, _STRETCHED_SHARE)
    span = float(min(low, low * spread**2)), float(max(high, high * spread**2))
    weights = np.concatenate([counts * share for share in shares])
    return np.histogram(np.concatenate(places), _BINS, span, weights=weights)[0], *span
