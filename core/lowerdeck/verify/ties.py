"""Allows for the order of equal values in `topk` and in a sort, which PyTorch does not promise."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.nodes import arg, aten
from lowerdeck.ir.program import results, user_outputs
from lowerdeck.verify.references import Call, Chain

# Each with the position of its axis among its arguments.
_UNSTABLE = {
    aten.sort.default: 1,
    aten.topk.default: 2,
    aten.kthvalue.default: 2,
    aten.median.dim: 1,
    aten.mode.default: 1,
}


def _axis_of(node: Node) -> int | None:
    """The axis along which the op may order equal values freely, if it is such an op."""
    if node.target is aten.sort.stable and not node.kwargs.get("stable"):
        return node.kwargs.get("dim", -1)  # type: ignore[return-value]
    return arg(node, _UNSTABLE[node.target]) if node.target in _UNSTABLE else None


def may_tie(program: ExportedProgram) -> bool:
    found = (
        program.graph.find_nodes(op="call_function", target=op)
        for op in (*_UNSTABLE, aten.sort.stable)
    )
    return any(_axis_of(node) is not None for nodes in found for node in nodes)


class RandomTies(Evaluator):
    """Breaks ties at random. Runs come in pairs that break each one the opposite way."""

    def __init__(self, program: ExportedProgram, run: int) -> None:
        super().__init__(program)
        self._dice, self._is_reversed = torch.Generator().manual_seed(run // 2), run % 2

    def run_node(self, node: Node) -> Any:
        axis = _axis_of(node)
        if axis is None or not self.env[arg(node)].ndim:
            return super().run_node(node)
        (x, *args), kwargs = self.fetch_args_kwargs_from_env(node)
        order = torch.randperm(x.shape[axis], generator=self._dice)
        order = order.flip(0) if self._is_reversed else order
        values, positions = node.target(x.index_select(axis, order), *args, **kwargs)  # type: ignore[operator]
        return values, order[positions]


def in_pytorchs_order(
    call: Call, index: int, runs: Callable[[], Iterable[Any]], output: Tensor
) -> Tensor:
    """The output, with PyTorch's value wherever the two may differ by a tie alone.

    `runs` gives that output from each run of `RandomTies`.
    """
    expected = call.expected[index]
    if found := _sorted_keys(call, index):
        keys, axis = found
        if ((output < 0) | (output >= keys.shape[axis])).any():
            return output
        ours, theirs = (keys.gather(axis, each.long()) for each in (output, expected))
        is_tie = (ours == theirs) | ((ours != ours) & (theirs != theirs))
        repeats = (output.sort(axis)[0].diff(dim=axis) == 0).any(axis, keepdim=True)
        return expected.where(is_tie & ~repeats, output)
    others = torch.stack([each for each in runs() if each.shape == expected.shape] or [expected])
    return expected.where((others != others[0]).any(0) & (expected == expected), output)


def _sorted_keys(call: Call, index: int) -> tuple[Tensor, int] | None:
    """If the output holds a sort's positions, what was sorted, and along which axis."""
    program = call.subject.method.pipeline.canonical
    returned = user_outputs(program, results(program.graph))
    node = returned[index] if index < len(returned) else None
    while isinstance(node, Node) and node.target in (aten._to_copy.default, aten.slice.Tensor):
        node = None if node.target is aten.slice.Tensor and arg(node, 2) else arg(node)
    is_positions = isinstance(node, Node) and node.args[1:] == (1,) and isinstance(arg(node), Node)
    axis = _axis_of(arg(node)) if is_positions else None  # type: ignore[arg-type]
    if axis is None:
        return None
    source, seen = arg(arg(node)), []  # type: ignore[arg-type]

    def keep(node: Node, value: Any) -> None:
        seen.extend([value] * (node is source))

    chain = Chain(lambda each: Evaluator(each.method.pipeline.canonical, keep))
    for each in (*call.earlier, call):
        chain(each.subject, each.inputs)
    return (seen[-1], axis) if 0 < seen[-1].ndim == call.expected[index].ndim else None
