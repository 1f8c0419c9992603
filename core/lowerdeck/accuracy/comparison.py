"""Runs final graphs in PyTorch beside the float graph, which is far quicker than compiling each."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from lowerdeck.accuracy.judged import judged_values, returned_values
from lowerdeck.accuracy.runs import Call, values_of
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.quantize.reference import UnroundedRun

Pair = tuple[list[Any], list[Any]]


class Comparison:
    """With `as_returned` it compares the model's outputs, and else its `judged_values`."""

    def __init__(self, calls: Sequence[Call], as_returned: bool = False) -> None:
        self._calls, self._every_row, self._exact = calls, not as_returned, list[list[Any]]()
        self._last: tuple[Callable[[], Editor | None], list[Pair]] = (lambda: None), []
        self.nodes = returned_values if as_returned else judged_values

    def pairs(self, final: Editor) -> list[Pair]:
        """For each call, the values in the final graph and in float."""
        if self._last[0]() is final:
            return self._last[1]
        nodes, returned = self.nodes(final), returned_values(final)

        def run(kind: type[Evaluator], call: Call) -> list[Any]:
            return values_of(kind, final, call, nodes, self._every_row)

        # Only outputs are sure to be the same in each graph.
        if not (self._exact and all(node in returned for node in nodes)):
            self._exact = [run(UnroundedRun, call) for call in self._calls]
        actual = [run(Evaluator, call) for call in self._calls]
        self._last = weakref.ref(final), list(zip(actual, self._exact, strict=True))
        return self._last[1]
