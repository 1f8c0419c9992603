"""Writes a chain of kernel calls as a loop over strips of rows.

Each stage keeps the last rows that its readers' windows still need, so no row is computed twice.
The first and the last strips meet the padding and are written out. The others are one loop.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lowerdeck.ir.nodes import aten, map_nested
from lowerdeck.ir.shapes import TensorType
from lowerdeck.pte.assembler import Assembler, Ref
from lowerdeck.pte.lifetimes import WRITE_ROW

_INTS = torch.ListType.ofInts()


@dataclass(frozen=True)
class Scratch:
    """As an argument: memory that one call may use as it likes."""

    size: int


@dataclass(frozen=True)
class Whole:
    """As an argument: one of the chain's inputs, uncut."""

    index: int


@dataclass(frozen=True)
class Rows:
    """A tensor that is seen as `count` rows, which divide one of its axes evenly."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    axis: int
    count: int

    @property
    def per_row(self) -> int:
        return self.shape[self.axis] // self.count

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) // self.count * self.dtype.itemsize

    def strip(self, rows: int) -> TensorType:
        shape = (*self.shape[: self.axis], rows * self.per_row, *self.shape[self.axis + 1 :])
        return TensorType(shape, self.dtype)


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one axis of its first operand, which is padded with `fill`."""

    reach: int = 1
    stride: int = 1
    padding: int = 0  # before the first row
    fill: int = 0
    # From the shapes of a padded strip and of its result, the call's other arguments, with
    # `...` for one that stays. It raises `Refusal` if the kernel cannot take those.
    arguments: Callable[[Sequence[int], Sequence[int]], Sequence[Any]] | None = None

    def first(self, row: int) -> int:
        return row * self.stride - self.padding

    def end(self, rows: int) -> int:
        """The row after the last one that the first `rows` results read."""
        return self.first(rows - 1) + self.reach


@dataclass(frozen=True)
class Cut:
    """As an argument: the rows that are needed of an earlier stage, or else of an input."""

    source: int | Whole
    rows: Rows


@dataclass(frozen=True)
class Stage:
    op: Any
    args: Any
    kwargs: Mapping[str, Any]
    rows: Rows
    cuts: Sequence[Cut]
    window: Window = field(default_factory=Window)
    is_in_place: bool = False
    handle: int | None = None


class _Read(NamedTuple):
    above: int  # rows of padding
    start: int  # among those that the source holds; 0 for an input
    length: int
    below: int


class _Work(NamedTuple):
    """What one stage does in one step. Steps with equal work are rounds of one loop."""

    new: int
    held_before: int
    held_after: int
    reads: tuple[_Read, ...]


@dataclass(frozen=True)
class Chain:
    """The last stage gives `height` rows in each step."""

    stages: Sequence[Stage]
    height: int

    def demand(self, rows: int) -> tuple[list[int], list[int]]:
        """For so many rows of the result: where each stage has to be, and what it may forget.

        The figures go on past both ends of a tensor.
        """
        ends: list[list[int]] = [[] for _ in self.stages]
        kept: list[list[int]] = [[] for _ in self.stages]
        ends[-1].append(rows)
        for at, stage in reversed(list(enumerate(self.stages))):
            for source in (cut.source for cut in stage.cuts if isinstance(cut.source, int)):
                ends[source].append(stage.window.end(max(ends[at])))
                kept[source].append(stage.window.first(max(ends[at])))
        done = list(map(max, ends))
        return done, [min([end, *each]) for end, each in zip(done, kept, strict=True)]

    def progress(self) -> list[list[int]]:
        """The rows that each stage has made, before the first step and after each."""
        found, rows = list[list[int]](), self.stages[-1].rows.count
        while not found or any(found[-1]):
            pairs = zip(self.demand(rows)[0], self.stages, strict=True)
            found.append([min(max(end, 0), stage.rows.count) for end, stage in pairs])
            rows -= self.height
        return found[::-1]

    def steps(self) -> Iterator[tuple[tuple[_Work, ...], list[int]]]:
        """Each step's work, and the rows that its stages had made before it."""
        for before, after in itertools.pairwise(self.progress()):
            (oldest, kept), work = map(self._oldest, (before, after)), []
            for at, stage in enumerate(self.stages):
                span = stage.window.first(before[at]), stage.window.end(after[at])
                cuts = stage.cuts if after[at] > before[at] else ()
                reads = tuple(_read(cut, *span, oldest) for cut in cuts)
                held = before[at] - oldest[at], after[at] - kept[at]
                work.append(_Work(after[at] - before[at], *held, reads))
            yield tuple(work), before

    def _oldest(self, done: Sequence[int]) -> list[int]:
        """Each stage's first row that is still to be read."""
        oldest = list(done)
        for stage, rows in zip(self.stages, done, strict=True):
            for cut in stage.cuts if rows < stage.rows.count else ():
                if isinstance(cut.source, int):
                    oldest[cut.source] = min(oldest[cut.source], max(stage.window.first(rows), 0))
        return oldest


def _read(cut: Cut, first: int, end: int, oldest: Sequence[int]) -> _Read:
    above = min(max(-first, 0), end - first)
    count = max(min(end, cut.rows.count) - max(first, 0), 0)
    start = max(first, 0) - oldest[cut.source] if count and isinstance(cut.source, int) else 0
    return _Read(above, start, count, end - first - above - count)


class StripWriter:
    def __init__(
        self, code: Assembler, chain: Chain, inputs: Sequence[Any], call: Callable[..., None]
    ) -> None:
        """`call` writes a kernel call, from the op, its arguments, its result and its handle."""
        self._code, self._chain, self._inputs, self._call = code, chain, inputs, call
        self._held: dict[int, Ref] = {}
        self._rewritten: set[Ref] = set()  # which can therefore share memory with nothing
        self._counters: list[tuple[Ref, int]] = []  # of the present loop, with their steps

    def write(self, like: Any) -> Ref:
        code, last = self._code, self._chain.stages[-1].rows
        shape, dtype = last.strip(self._chain.height)
        stack = code.tensor(TensorType((last.count // self._chain.height, *shape), dtype))
        code.make_resizable(stack)
        for work, steps in itertools.groupby(self._chain.steps(), lambda step: step[0]):
            (_, done), *others = steps
            self._counters = []
            starts = self._starts(work, done, bool(others))
            row = self._counter(done[-1] // self._chain.height, int(bool(work[-1].new)))
            if not others:
                self._step(work, starts, stack, row, False)
                continue
            left = self._counter(1 + len(others), -1)
            code.keep([stack], code.position - 1)
            with code.loop() as top:
                self._step(work, starts, stack, row, True)
                for counter, step in self._counters:
                    code.call("executorch_prim::add.Scalar", counter, step, counter)
                code.jump(top, unless=code.compute("eq", left, 0))
        return code.view(stack, like, like.shape)

    def _counter(self, first: int, step: int) -> Ref:
        self._code.copy(first, counter := self._code.variable())
        self._counters.append((counter, step))
        return counter

    def _starts(self, work: Sequence[_Work], done: Sequence[int], is_loop: bool) -> dict[Any, Any]:
        """Where along its axis each stage reads each input."""
        starts = {}
        for at, stage in enumerate(self._chain.stages):
            for cut in (each for each in stage.cuts if work[at].new):
                if isinstance(cut.source, Whole):
                    first = max(stage.window.first(done[at]), 0) * cut.rows.per_row
                    step = work[at].new * stage.window.stride * cut.rows.per_row
                    starts[at, cut] = self._counter(first, step) if is_loop else first
        return starts

    def _step(
        self, work: Sequence[_Work], starts: Any, stack: Ref, row: Ref, is_loop: bool
    ) -> None:
        ready: dict[int, Ref] = {}
        for at, (stage, own) in enumerate(zip(self._chain.stages, work, strict=True)):
            parts, total = [self._held[at]] if own.held_before else [], own.held_before + own.new
            if own.new:
                cuts = {
                    cut: self._operand(stage, cut, read, ready, work, starts.get((at, cut)))
                    for cut, read in zip(stage.cuts, own.reads, strict=True)
                }
                parts.append(self._result(stage, own, cuts))
            if parts:
                ready[at] = self._joined(parts, stage.rows, total)
            if own.held_after and (own.new or own.held_after < total):
                if not is_loop:
                    self._held[at] = self._code.tensor(stage.rows.strip(own.held_after))
                    self._rewritten.add(self._held[at])
                first = (total - own.held_after) * stage.rows.per_row
                self._slice(ready[at], stage.rows, first, own.held_after, self._held[at])
        if work[-1].new:
            self._code.call(WRITE_ROW, stack, ready[at], row)

    def _operand(
        self, stage: Stage, cut: Cut, read: _Read, ready: Any, work: Sequence[_Work], start: Any
    ) -> Ref:
        rows, middle = cut.rows, []
        if read.length and isinstance(cut.source, Whole):
            middle = [self._slice(self._inputs[cut.source.index], rows, start, read.length)]
        elif read.length and isinstance(cut.source, int):
            whole, first = ready[cut.source], read.start * rows.per_row
            is_all = read.length == work[cut.source].held_before + work[cut.source].new
            middle = [whole if is_all else self._slice(whole, rows, first, read.length)]
            if not (is_all or whole in self._rewritten):
                self._code.may_slice(middle[0], whole, rows.axis, first)
        above, below = (self._filled(rows, n, stage.window.fill) for n in (read.above, read.below))
        return self._joined([*above, *middle, *below], rows, read.above + read.length + read.below)

    def _result(self, stage: Stage, work: _Work, cuts: Mapping[Cut, Ref]) -> Ref:
        code, like, args = self._code, stage.rows.strip(work.new), stage.args
        if stage.op is aten.view_copy.default and cuts[args[0]] not in self._rewritten:
            return code.view(cuts[args[0]], like, like.shape)
        if stage.op is aten.view_copy.default:
            args = (args[0], list(like.shape))
        elif others := stage.window.arguments:
            rows = stage.window.end(work.new) - stage.window.first(0)
            args = (args[0], *others(args[0].rows.strip(rows).shape, like.shape))
            args = tuple(stage.args[at] if x is ... else x for at, x in enumerate(args))

        def value(given: Any) -> Any:
            if isinstance(given, Scratch):
                return code.tensor(TensorType((given.size,), torch.uint8))
            if isinstance(given, Whole):
                return self._inputs[given.index]
            return cuts[given] if isinstance(given, Cut) else given

        out, given = code.tensor(like), map_nested(value, (args, stage.kwargs))
        for operand in cuts.values() if stage.is_in_place else ():
            if operand not in self._rewritten:
                code.may_overwrite(out, operand)
        self._call(stage.op, *given, out, stage.handle)
        return out

    def _slice(self, whole: Ref, rows: Rows, start: Any, count: int, out: Any = None) -> Ref:
        code, size = self._code, count * rows.per_row
        end = code.compute("add", start, size) if isinstance(start, Ref) else start + size
        out = code.tensor(rows.strip(count)) if out is None else out
        self._call(aten.slice_copy.Tensor, (whole, rows.axis, start, end, 1), {}, out)
        return out

    def _filled(self, rows: Rows, count: int, value: int) -> list[Ref]:
        if not count:
            return []
        out = self._code.tensor(like := rows.strip(count))
        self._code.call("aten::full.out", self._code.literal(like.shape, _INTS), value, out, out)
        return [out]

    def _joined(self, parts: Sequence[Ref], rows: Rows, count: int) -> Ref:
        if len(parts) == 1:
            return parts[0]
        out = self._code.tensor(rows.strip(count))
        self._code.may_join(out, parts, rows.axis, set(parts) - self._rewritten)
        self._call(aten.cat.default, (list(parts), rows.axis), {}, out)
        return out
