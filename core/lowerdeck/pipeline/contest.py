"""Picks the quickest of an op's equally accurate forms, by the times that the target states."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.fx import Node

from lowerdeck.errors import require
from lowerdeck.formats.schemes import Scheme
from lowerdeck.ir.editor import Editor
from lowerdeck.rewrites import Rewrite
from lowerdeck.rules import Op
from lowerdeck.target import Target

# Is shown the pieces of a rewrite that fits, which is then undone.
Look = Callable[[list[Node]], None]


@dataclass(frozen=True)
class Contest:
    editor: Editor
    target: Target
    scheme: Scheme
    attempt: Callable[[Rewrite, Look], bool]  # whether the target takes all of the pieces
    host_has_kernel: bool

    def quickest(self, node: Node, fits_whole: bool, rivals: Sequence[Rewrite]) -> Rewrite | None:
        """None leaves it to the usual order. Raises `Refusal` if the host beats every form."""
        if type(self.target).time_of is Target.time_of:
            return None
        forms: dict[Rewrite | None, float | None] = {}

        def note_time(form: Rewrite | None, nodes: list[Node]) -> None:
            rules = self.target.rules
            ops = [Op(self.editor, each, rules[each.target], self.scheme) for each in nodes]
            forms[form] = self.target.time_of(ops) if ops else 0

        if fits_whole:
            note_time(None, [node])
        for rewrite in rivals:
            self.attempt(rewrite, functools.partial(note_time, rewrite))
        on_host = self.target.time_on_host(node) if self.host_has_kernel else None
        if len(forms) < (1 if on_host else 2):
            return None
        times = {form: time for form, time in forms.items() if time is not None}
        if not times:
            return None
        best = min(times, key=times.__getitem__)
        if on_host:
            ratio = times[best] / on_host
            require(ratio <= 1, f"it would take about {ratio:.1f} times as long as on the host")
        return best
