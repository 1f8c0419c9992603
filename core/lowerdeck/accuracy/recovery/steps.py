"""Tries each way to win accuracy back, and keeps those that help on held-out calls."""

import ctypes
import dataclasses
import functools
import gc
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from lowerdeck.accuracy.recovery.equalization import equalization
from lowerdeck.accuracy.recovery.gains import fold_gains
from lowerdeck.accuracy.recovery.keys import centering
from lowerdeck.accuracy.recovery.layers import Shared
from lowerdeck.accuracy.recovery.ranges import CLIPPING_WEIGHTS, weighted_ranges
from lowerdeck.accuracy.recovery.refit import corrected_biases, rounded_weights
from lowerdeck.accuracy.recovery.rotation import rotate_streams
from lowerdeck.accuracy.samples import Judge, Samples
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

# A smaller gain may be chance.
_LEAST_GAIN_DB = 0.05
_BYTES_WORTH_COLLECTING = 2**22


def recover(
    pipelines: Mapping[str, Pipeline], samples: Mapping[str, Samples]
) -> dict[str, Pipeline]:
    """Copies that lose less. Weights that methods share are rounded once, and are not rewritten."""
    held = [Editor(each.canonical).constants.values() for each in pipelines.values()]
    counts = Counter(address for own in held for address in {data.data_ptr() for data in own})
    shared, done = {address for address, count in counts.items() if count > 1}, {}
    inherited = Tuning()
    for name, pipeline in pipelines.items():
        # Single ops are widened afterwards, so that giving their `precision` repeats the result.
        plain = pipeline.revised(precision={}) if pipeline.decisions.precision else pipeline
        done[name] = _Recovery(plain, samples[name], shared).run(inherited)
        inherited = done[name].decisions.tuning
    # Also for a method that dropped the step, or its weights would be stored twice.
    return {
        name: each.revised(
            tuning=dataclasses.replace(each.decisions.tuning, roundings=inherited.roundings),
            precision=pipelines[name].decisions.precision,
        )
        for name, each in done.items()
    }


def schemes_by_origin(final: Editor) -> dict[Origin, Scheme]:
    """That of its last piece on the target, leaving data movement aside if it can."""
    placed = filter(placement.on_target, filter(placement.is_op, final.graph.nodes))
    own = [node for node in placed if node.target not in placement.CONVERSIONS]
    own.sort(key=lambda node: node.target not in MOVEMENT)
    return {origin_of(node): placement.scheme_of(node) for node in own}


class _Recovery:
    def __init__(self, pipeline: Pipeline, samples: Samples, shared: Shared) -> None:
        self._best, self._samples, self._shared = pipeline, samples, shared
        self._judge, self._steps = Judge(samples.held_out), list[RecoveryStep]()
        self._quality = self._judge.quality_db(self._final)

    def run(self, inherited: Tuning) -> Pipeline:
        shared, calls = self._shared, self._samples.fitting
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
        schemes = schemes_by_origin(self._final)
        self._begin("equalize")
        if move := equalization(Editor(self._best.canonical), schemes, calls, shared):
            self._free_memory()
            self._rewrite("equalize", move)
        self._tune("ranges", lambda: weighted_ranges(self._best, calls, CLIPPING_WEIGHTS))
        self._tune("round", lambda: rounded_weights(self._final, calls, self._with(inherited)))
        self._tune("biases", lambda: corrected_biases(self._final, calls, self._tuning))
        self._free_memory()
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
        self._free_memory()

    def _free_memory(self) -> None:
        """Graphs have cycles, so the weights of those that were dropped wait for the collector."""
        if sum(data.nbytes for data in self._final.constants.values()) > _BYTES_WORTH_COLLECTING:
            gc.collect()
            # glibc keeps what a pass over the data has freed, and the next weights go elsewhere.
            getattr(ctypes.pythonapi, "malloc_trim", id)(0)

    def _rewrite(self, name: str, edit: Callable[[Editor], object]) -> bool:
        outcome: list[object] = []
        each = OwnPass(name, lambda editor: outcome.append(edit(editor)))
        try:
            rewritten = self._best.rewritten(each, self._numerics())
        except ResultChanged as error:
            # Some models make much of float's own rounding.
            step = RecoveryStep(name, self._best.method, self._quality, None, False, str(error))
            self._steps.append(step)
            return False
        return outcome[0] is not False and self._keep_if_better(name, [rewritten])

    def _numerics(self) -> Numerics:
        program, call = self._best.canonical, self._samples.held_out[0]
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
            self._free_memory()
            if (found := self._judge.quality_db(each.final)) <= quality:
                break
            quality, best = found, each
        helps = quality > self._quality + _LEAST_GAIN_DB
        self._steps.append(RecoveryStep(name, best.method, self._quality, quality, helps))
        progress.note(str(self._steps[-1]))
        if helps:
            self._best, self._quality = best, quality
        return helps
