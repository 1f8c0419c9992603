"""Tries each way to win accuracy back, and keeps those that help on held-out calls.

First come rewrites of the float graph, and then the tuning of ranges, roundings and biases.
Single ops are widened in between, since tuning makes up for the errors that it sees.
"""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from lowerdeck.accuracy.recovery.equalization import equalization
from lowerdeck.accuracy.recovery.gains import fold_gains
from lowerdeck.accuracy.recovery.keys import centering
from lowerdeck.accuracy.recovery.layers import Shared
from lowerdeck.accuracy.recovery.quality import quality_db
from lowerdeck.accuracy.recovery.ranges import CLIPPING_WEIGHTS, weighted_ranges
from lowerdeck.accuracy.recovery.refit import corrected_biases, rounded_weights
from lowerdeck.accuracy.recovery.rotation import rotate_streams
from lowerdeck.accuracy.runs import few_of, free_memory
from lowerdeck.accuracy.samples import Samples
from lowerdeck.formats import placement
from lowerdeck.formats.schemes import Scheme
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.ir.origin import Origin, origin_of
from lowerdeck.ir.program import inputs_with_specs, user_inputs
from lowerdeck.passes.managing.checks import Numerics
from lowerdeck.passes.managing.manager import OwnPass, ResultChanged
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.quantize.tuning import Tuning
from lowerdeck.report import RecoveryStep
from lowerdeck.util import progress

Pipelines = Mapping[str, Pipeline]
# A smaller gain may be chance.
_LEAST_GAIN_DB, _SUSPECT_DB = 0.05, 6.0
_REWRITES = ("rotate", "fold_gains", "center_keys", "equalize")
_CALLS_TO_EQUALIZE = 192


def rewritten(pipelines: Pipelines, samples: Mapping[str, Samples]) -> Pipelines:
    """Copies whose float graphs quantize better. Weights that methods share stay as they are."""
    held = [Editor(each.canonical).constants.values() for each in pipelines.values()]
    counts = Counter(address for own in held for address in {data.data_ptr() for data in own})
    shared, done = {address for address, count in counts.items() if count > 1}, {}
    for name, pipeline in pipelines.items():
        # Without the formats of single ops, so that giving those as `precision` repeats the result.
        search = _Recovery(pipeline.revised(precision={}), samples[name])
        done[name] = search.rewritten(shared).revised(precision=pipeline.decisions.precision)
    return done


def tuned(pipelines: Pipelines, samples: Mapping[str, Samples]) -> Pipelines:
    """Copies with new ranges, roundings and biases. A weight that methods share is rounded once."""
    done, inherited = {}, Tuning()
    for name, pipeline in pipelines.items():
        steps = tuple(each for each in pipeline.decisions.recovery if each.step in _REWRITES)
        plain = pipeline.revised(tuning=Tuning(), recovery=steps)
        done[name] = _Recovery(plain, samples[name]).tuned(inherited)
        inherited = done[name].decisions.tuning
    # Also for a method that dropped the step, or its weights would be stored twice.
    return {
        name: x.revised(
            tuning=dataclasses.replace(x.decisions.tuning, roundings=inherited.roundings)
        )
        for name, x in done.items()
    }


def schemes_by_origin(final: Editor) -> dict[Origin, Scheme]:
    """That of its last piece on the target, leaving data movement aside if it can."""
    placed = filter(placement.on_target, filter(placement.is_op, final.graph.nodes))
    own = [node for node in placed if node.target not in placement.CONVERSIONS]
    own.sort(key=lambda node: node.target not in MOVEMENT)
    return {origin_of(node): placement.scheme_of(node) for node in own}


class _Recovery:
    def __init__(self, pipeline: Pipeline, samples: Samples) -> None:
        self._best, self._samples, self._steps = (
            pipeline,
            samples,
            list(pipeline.decisions.recovery),
        )
        self._judge = functools.partial(quality_db, samples.comparison)
        self._quality = self._judge(self._final)

    def rewritten(self, shared: Shared) -> Pipeline:
        calls = self._samples.fitting
        turn = functools.partial(
            rotate_streams, calls=calls, shared=shared, precision=self._in_8_bits()
        )
        has_ranges = any(each.activations for each in schemes_by_origin(self._final).values())
        self._begin("rotate")
        if not self._rewrite("rotate", turn) and has_ranges:
            self._begin("fold_gains")
            self._rewrite("fold_gains", functools.partial(fold_gains, shared=shared))
        self._begin("center_keys")
        if has_ranges and (center := centering(Editor(self._best.canonical), calls, shared)):
            self._rewrite("center_keys", center)
        schemes, canonical = schemes_by_origin(self._final), Editor(self._best.canonical)
        self._begin("equalize")
        if move := equalization(
            canonical, schemes, few_of(calls, canonical, _CALLS_TO_EQUALIZE), shared
        ):
            free_memory(self._final)
            self._rewrite("equalize", move)
        return self._best.revised(recovery=tuple(self._steps))

    def tuned(self, inherited: Tuning) -> Pipeline:
        calls = self._samples.fitting
        self._tune("ranges", lambda: weighted_ranges(self._best, calls, CLIPPING_WEIGHTS))
        self._tune("round", lambda: rounded_weights(self._final, calls, self._with(inherited)))
        self._tune("biases", lambda: corrected_biases(self._final, calls, self._tuning))
        free_memory(self._final)
        return self._best.revised(recovery=tuple(self._steps))

    @property
    def _final(self) -> Editor:
        return self._best.final

    @property
    def _tuning(self) -> Tuning:
        return self._best.decisions.tuning

    def _with(self, inherited: Tuning) -> Tuning:
        return dataclasses.replace(self._tuning, roundings=inherited.roundings)

    def _in_8_bits(self) -> str | None:
        """A layer that all of a stream goes through must not have 4-bit weights."""
        main = self._best.targets.main
        wide = [each for each in main.named_schemes if each.weights and each.weights.bits == 8]
        return (
            None if main.schemes[0] in wide or not wide else min(wide, key=lambda s: s.width).name
        )

    def _begin(self, name: str) -> None:
        progress.announce(f"recover: {name}")
        free_memory(self._final)

    def _rewrite(self, name: str, edit: Callable[[Editor], object]) -> bool:
        outcome: list[object] = []
        each, start = OwnPass(name, lambda editor: outcome.append(edit(editor))), self._best
        candidate, before = start.rewritten(each), self._quality
        if outcome[0] is False:
            return False
        is_kept = self._keep_if_better(name, [candidate])
        # A rewrite that is dropped for losing a little need not be checked.
        is_to_check = is_kept or not (self._steps[-1].after_db or 0) > before - _SUSPECT_DB
        if is_to_check and (difference := self._numerics(start).difference(candidate.canonical)):
            # Some models make much of float's own rounding.
            problem = str(ResultChanged(name, [], difference))
            self._steps[-1] = RecoveryStep(name, start.method, before, None, False, problem)
            self._best, self._quality = start, before
        return self._best is not start

    def _numerics(self, pipeline: Pipeline) -> Numerics:
        program, call = pipeline.canonical, self._samples.held_out[0]
        fixed, wanted = Editor(program).constants, user_inputs(program)
        given = [node for node, _ in inputs_with_specs(program) if node not in fixed]
        return Numerics(program, [x for node, x in zip(given, call, strict=True) if node in wanted])

    def _tune(self, name: str, find: Callable[[], list[Tuning]]) -> None:
        self._begin(name)
        if tunings := find():
            self._keep_if_better(name, (self._best.revised(tuning=each) for each in tunings))

    def _keep_if_better(self, name: str, candidates: Iterable[Pipeline]) -> bool:
        """Of several, the first that is worse than the one before it ends the search."""
        quality, best = -math.inf, self._best
        for each in candidates:
            free_memory(self._final)
            if (found := self._judge(each.final)) <= quality:
                break
            quality, best = found, each
        helps = quality > self._quality + _LEAST_GAIN_DB
        self._steps.append(RecoveryStep(name, best.method, self._quality, quality, helps))
        progress.note(str(self._steps[-1]))
        if helps:
            self._best, self._quality = best, quality
        return helps
