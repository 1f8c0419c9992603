"""Finds how much each value matters to the outputs, with one backward pass for each call.

The outputs are summed with random signs. A small error `e` in a value whose gradient is `g` then
adds `(g * e).square().sum()` to their noise, as a share of their power.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.accuracy.judged import Scores, judged_values, scores_in
from lowerdeck.accuracy.runs import Call, real_part, run_call
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import is_float, map_nested
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.util import progress

# Takes a node, its value, and the squares of its gradient.
Observer = Callable[[Node, Tensor, Tensor], None]


class _Differentiable(UnroundedRun):
    def __init__(self, editor: Editor, watched: Container[Node], observe: Observer) -> None:
        super().__init__(editor.program)
        self._watched, self._observe, self._judged = watched, observe, judged_values(editor)
        self._dice = torch.Generator().manual_seed(0)
        self.sums: list[Tensor] = []

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        if node in self._watched and is_float(node):
            # A tensor of its own, since a quantize passes its operand on as it is.
            value = value.view_as(value) if value.requires_grad else value.detach().requires_grad_()
            value.register_hook(functools.partial(self._hook, node, value.detach()))
        if node in self._judged and value.requires_grad:
            real = value.where(real_part(value), 0)
            signs = torch.randint(2, real.shape, generator=self._dice, dtype=real.dtype) * 2 - 1
            power = real.detach().norm() ** 2
            if scores_in(node) is Scores.YES:
                real, power = _through_softmax(real)
            power = power * len(self._judged)
            self.sums += [(real * signs).sum() / power.sqrt()] if power else []
        return value

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target not in ops.FUNCTIONS and getattr(target, "namespace", "aten") != "aten":
            # Control flow and other libraries' ops need not have a derivative.
            args, kwargs = map_nested(_detached, (args, kwargs))
        return ops.FUNCTIONS.get(target, target)(*args, **kwargs)

    def _hook(self, node: Node, value: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._observe(node, value, gradient.square().nan_to_num_(0, 0))


def observe_effects(
    editor: Editor, calls: Sequence[Call], watched: Container[Node], observe: Observer
) -> None:
    """Runs the graph in float. In each call, later values are observed first."""
    run = _Differentiable(editor, watched, observe)
    for call in progress.track(calls, "weighing errors"):
        with torch.enable_grad():
            run_call(run, editor, call)
            if run.sums:
                torch.stack(run.sums).sum().backward()
        run.sums.clear()


def _through_softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Scores whose squared errors add up to twice their divergence, and the power to match."""
    likely = scores.detach().softmax(-1)
    centered = scores - (likely * scores).sum(-1, keepdim=True)
    information = torch.xlogy(likely, likely * likely.shape[-1]).sum()
    return centered * likely.sqrt(), 2 * information.clamp(min=0)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
