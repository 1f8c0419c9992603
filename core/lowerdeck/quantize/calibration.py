"""Streams calibration batches through the float graph, and finds each value's range."""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.errors import InputError
from lowerdeck.execute.batches import calls_in
from lowerdeck.ir.draws import has_draws
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator, private_copy
from lowerdeck.ir.nodes import arg, aten
from lowerdeck.ir.origin import key_of, origin_of
from lowerdeck.ir.regions import branch
from lowerdeck.ir.state import Sharing
from lowerdeck.options import EXAMPLE, CalibrationMethod
from lowerdeck.quantize.histogram import Histogram
from lowerdeck.quantize.masks import MARGIN, MASKED_BELOW, without_mask
from lowerdeck.quantize.tuning import Weighted
from lowerdeck.util import progress
from lowerdeck.util.pieces import in_memory_order
from lowerdeck.util.replay import replayable

# Runs a graph on some data.
Feed = Callable[[Evaluator, Editor], None]
_KEPT_BATCHES = 4
_CANDIDATE_EDGES = 48
# Clipping errors all have one sign, so unlike rounding errors they add up in the next layer.
_CLIPPING_WEIGHT = 4
_NEGLIGIBLE = 1e-4


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    masked: bool = False


class Statistics:
    """What was seen of one value. Infinities, NaNs and mask entries are left out."""

    def __init__(self, method: CalibrationMethod, may_hold_mask: bool) -> None:
        self.bounds = (math.inf, -math.inf)
        self._histogram = Histogram() if method == "histogram" else None
        self._may_hold_mask, self._masked = may_hold_mask, False

    def observe(self, values: Tensor) -> None:
        if not values.numel():
            return
        values = in_memory_order(values)
        low, high = (bound.item() for bound in torch.aminmax(values))
        if self._may_hold_mask and low <= MASKED_BELOW:
            self._masked = True
            self.observe(without_mask(values))
        elif not (math.isfinite(low) and math.isfinite(high)):
            self.observe(values[values.isfinite()])
        else:
            self.bounds = (min(self.bounds[0], low), max(self.bounds[1], high))
            if self._histogram:
                self._histogram.add(values, *self.bounds)

    def range(self, levels: int, clip: bool, weighted: Weighted | None = None) -> Range:
        low, high = self.bounds
        if low > high:
            return Range(0.0, 0.0, self._masked)
        if weighted:
            span = (weighted.counts, weighted.low, weighted.high)
            best = _least_error_range(*span, levels, weighted.clipping_weight)
            low, high = best if clip else (min(low, best[0]), max(high, best[1]))
            low = max(low, _lowest_that_matters(*span)) if self._may_hold_mask and not clip else low
        elif clip and low < high and self._histogram:
            counts = self._histogram.counts
            low, high = _least_error_range(counts, low, high, levels, _CLIPPING_WEIGHT)
        return Range(low, high, self._masked)


def _lowest_that_matters(effects: np.ndarray, low: float, high: float) -> float:
    """Of a softmax's scores. One far below all that have an effect may as well be less far."""
    first = np.searchsorted(effects.cumsum(), _NEGLIGIBLE * effects.sum())
    edge = low + (high - low) * first / len(effects)
    return max(low, float(edge - max(MARGIN / 2, (high - edge) / 10)))


def _least_error_range(
    counts: np.ndarray, low: float, high: float, levels: int, clipping_weight: float
) -> tuple[float, float]:
    """The range with the least squared error from clipping and rounding together.

    torchao's own search walks the bins one at a time in Python, and costs more than lowering.
    """
    edges = np.linspace(low, high, len(counts) + 1)
    centers, counts = (edges[:-1] + edges[1:]) / 2, counts.astype(np.float64)
    # Zero is always on the grid, so the zeros that a ReLU makes suffer no rounding.
    counts[np.abs(centers) <= edges[1] - edges[0]] = 0
    fractions = np.linspace(1, 0.05, _CANDIDATE_EDGES)
    lows, highs = min(low, 0) * fractions, max(high, 0) * fractions
    moments = np.cumsum([np.append(0, counts * centers**power) for power in range(3)], axis=1)
    below = moments[:, np.searchsorted(centers, lows)]
    above = moments[:, -1:] - moments[:, np.searchsorted(centers, highs, side="right")]

    def clipped(tail: np.ndarray, edge: np.ndarray) -> np.ndarray:
        return clipping_weight * (tail[2] - 2 * edge * tail[1] + edge**2 * tail[0])

    step = (highs[None, :] - lows[:, None]) / levels
    inside = moments[0, -1] - below[0][:, None] - above[0][None, :]
    error = clipped(below, lows)[:, None] + clipped(above, highs)[None, :] + inside * step**2 / 12
    best_low, best_high = np.unravel_index(error.argmin(), error.shape)
    return float(lows[best_low]), float(highs[best_high])


class Calibration:
    """One method's calibration data. What it has seen survives when lowering starts again."""

    def __init__(
        self,
        program: ExportedProgram,
        example: list[Any] | None,
        batches: Iterable[Any] | None,
        method: CalibrationMethod,
    ) -> None:
        if isinstance(batches, Tensor):
            raise InputError("calibration must be an iterable of input tuples, not one tensor")
        self._may_use_example = isinstance(batches, str)
        self._batches = None if self._may_use_example else replayable(batches)
        self._program, self._method = program, method
        self._example_inputs = example
        self.seen: dict[str, Statistics] = {}
        self._feed: Feed | None = None
        # The calls of all methods in order, if this one's data is a part of those.
        self.sequence: Sequence[tuple[str, Any]] | None = None
        self.kept: list[list[Any]] = []
        self.count = 0
        self.sharing = Sharing()

    @property
    def samples(self) -> list[list[Any]]:
        """A few calls' inputs, from the data that has been streamed, or else the example."""
        return self.kept or ([] if self._example_inputs is None else [self._example_inputs])

    def first_calls(self) -> list[list[Any]]:
        """The inputs of the data's first calls. It is read now if the target had no use for it."""
        if self.has_data and not self.kept:
            with progress.hidden():
                list(itertools.islice(self.stream(takes_nans=True), _KEPT_BATCHES))
        return self.kept

    @property
    def has_data(self) -> bool:
        return self._batches is not None

    @property
    def has_made_up_ranges(self) -> bool:
        return bool(self.seen) and not self.has_data

    def afresh(self) -> "Calibration":
        """A copy that has seen nothing, for a graph whose values have changed."""
        return self.fed_by(self._feed)

    def fed_by(self, feed: Feed | None) -> "Calibration":
        """A copy that has seen nothing, and gets its data that way, or else all of its own."""
        fresh = copy.copy(self)
        fresh._feed, fresh.seen = feed, {}
        return fresh

    def statistics(
        self, editor: Editor, nodes: Collection[Node], mask_carriers: Collection[Node]
    ) -> dict[Node, Statistics]:
        found, fresh = {}, {}
        for node in nodes:
            root = range_source(node)
            if root in editor.constants:
                found[node] = Statistics("minmax", node in mask_carriers)
                found[node].observe(editor.constants[root])
                continue
            if key_of(root) not in self.seen:
                fresh[root] = self.seen[key_of(root)] = Statistics(
                    self._method, node in mask_carriers
                )
            found[node] = self.seen[key_of(root)]
        if fresh and not (self.has_data or self._may_use_example):
            raise InputError(
                "the target needs calibration data, to find the range of each value: give 16 or "
                f'more real inputs as calibration, or calibration="{EXAMPLE}" to see only sizes '
                "and cycles"
            )
        if fresh and (unreached := self._observe(editor, fresh, _only_saves_work)):
            # A branch that the data never takes gets its ranges from what it would have been given.
            unreached = self._observe(editor, unreached, lambda opener: True)
            for node in unreached:
                raise InputError(
                    f"no calibration sample reaches {origin_of(node)}: add some that do"
                )
        return found

    def _observe(
        self, editor: Editor, wanted: dict[Node, Statistics], runs_skipped: Callable[[Node], bool]
    ) -> dict[Node, Statistics]:
        """One pass over the data. It gives those of `wanted` that were not computed."""
        unreached = dict(wanted)

        def visit(node: Node, value: Tensor) -> None:
            if node in wanted:
                wanted[node].observe(value)
                unreached.pop(node, None)

        run = Evaluator(editor.program, visit)
        run.runs_skipped = runs_skipped
        (self._feed or self._feed_all)(run, editor)
        return unreached if run.regions else {}

    def _feed_all(self, run: Evaluator, editor: Editor) -> None:
        run.sharing = self.sharing
        if has_draws(editor.program):
            # Ranges need real draws, and the same model must still give the same bytes.
            run.around_draws = functools.partial(_seeded, itertools.count())
        for inputs in self.stream():
            run(inputs)

    def stream(self, takes_nans: bool = False) -> Iterator[list[Any]]:
        """The inputs of each call."""
        if self._batches is None:
            yield self._example()
            return
        self.count, self.kept = 0, []
        for batch in progress.track(self._in_turn(), "calibrating"):
            self.count += 1
            label = getattr(batch, "label", f"batch {self.count}")
            for inputs in checked_calls(self._program, batch, label):
                if not takes_nans and any(x.isnan().any() for x in inputs if isinstance(x, Tensor)):
                    raise InputError(f"calibration {label} holds NaNs")
                if len(self.kept) < _KEPT_BATCHES:
                    self.kept.append([private_copy(value) for value in inputs])
                yield inputs
        if not self.count:
            raise InputError("the calibration data is empty")

    def _in_turn(self) -> Iterable[Any]:
        assert self._batches is not None
        return self._batches

    def _example(self) -> list[Any]:
        if self._example_inputs is None:
            raise InputError("there is neither calibration data nor an example to take its place")
        return self._example_inputs


def _only_saves_work(opener: Node) -> bool:
    return opener.target is branch and arg(opener, 3)


@contextlib.contextmanager
def _seeded(seeds: Iterator[int]) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(next(seeds))
        yield


def checked_calls(
    program: ExportedProgram, batch: Any, label: str, use: str = "calibration"
) -> list[list[Any]]:
    """The inputs of each call that a batch makes. One of another size than the model's is cut."""
    try:
        return list(calls_in(program, batch))
    except InputError as error:
        raise InputError(f"{use} {label}: {error}") from None


def range_source(node: Node) -> Node:
    """The value before any reshapes and permutes, which keep a range but vary by attempt."""
    while node.target in (aten.reshape.default, aten.permute.default):
        node = arg(node)
    return node
