"""Runs a graph in PyTorch on recorded calls, each of which brings the state that it starts from."""

import ctypes
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck import constants
from lowerdeck.formats import placement
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.nodes import arg, aten, is_tensor, leaves, shape_of, tensor_inputs
from lowerdeck.ir.ops import FAKE_QUANTIZE_ROWS
from lowerdeck.ir.program import placeholders, results, user_outputs
from lowerdeck.ir.shapes import example_size
from lowerdeck.pipeline.cost_model import operations
from lowerdeck.quantize.masks import MASKED_BELOW

# The value of each placeholder that is no constant, so that calls can be run in any order.
Call = list[Any]
_WORK_TO_ESTIMATE, _BYTES_WORTH_COLLECTING = 2**35, 2**22
_ROW_BY_ROW = (
    *(*placement.CONVERSIONS, FAKE_QUANTIZE_ROWS, aten.linear.default, aten.tanh.default),
    *(aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.slice.Tensor, aten.reshape.default),
    aten.cat.default,
)


@dataclass(frozen=True)
class Cropped:
    """A tensor without the zeros at the ends of its axes. A cache is mostly those."""

    data: Tensor
    shape: torch.Size

    @classmethod
    def of(cls, value: Tensor) -> "Cropped":
        data = value
        for axis in sorted(range(value.ndim), key=value.size, reverse=True):
            others = [other for other in range(value.ndim) if other != axis]
            used = (data.any(others) if others else data).nonzero()
            data = data.narrow(axis, 0, int(used[-1]) + 1 if len(used) else 0)
        return cls(data.clone(), value.shape)

    def whole(self) -> Tensor:
        value = self.data.new_zeros(self.shape)
        value[tuple(map(slice, self.data.shape))] = self.data
        return value


def whole(value: Any) -> Any:
    return value.whole() if isinstance(value, Cropped) else value


def arguments(editor: Editor, call: Call) -> dict[Node, Any]:
    """The value of each placeholder, which may still be `Cropped`."""
    given, fixed = iter(call), editor.constants
    return {n: fixed[n] if n in fixed else next(given) for n in placeholders(editor.graph)}


def run_call(run: Evaluator, editor: Editor, call: Call, every_row: bool = True) -> list[Any]:
    run.overrides = for_every_row(editor) if every_row else {}
    values = map(whole, arguments(editor, call).values())
    return leaves(run.run(*values, enable_io_processing=False))


@torch.no_grad()
def values_of(
    kind: type[Evaluator], editor: Editor, call: Call, nodes: Sequence[Any], every_row: bool = True
) -> list[Any]:
    run = kind(editor.program)
    for spent in run.user_to_last_uses.values():
        spent[:] = [node for node in spent if node not in nodes]
    run_call(run, editor, call, every_row)
    return [run.env[node] if isinstance(node, Node) else node for node in nodes]


def few_of(calls: Sequence[Call], editor: Editor, most: int) -> Sequence[Call]:
    """Evenly spaced calls for an estimate. A large graph gets fewer."""
    work = sum(map(operations, editor.graph.nodes))
    count = min(max(_WORK_TO_ESTIMATE // (work or 1), 2), most)
    return calls[:: -(len(calls) // -count)]


def free_memory(editor: Editor) -> None:
    """Graphs have cycles, so the weights of those that were dropped wait for the collector."""
    if sum(data.nbytes for data in editor.constants.values()) > _BYTES_WORTH_COLLECTING:
        gc.collect()
        # glibc keeps what a pass over the data has freed, and the next weights go elsewhere.
        getattr(ctypes.pythonapi, "malloc_trim", id)(0)


def real_part(values: Tensor) -> Tensor:
    """Which entries are numbers to compare, and not a mask's."""
    return values.isfinite() & (values > MASKED_BELOW)


def for_every_row(editor: Editor) -> dict[Node, Callable[..., Tensor]]:
    """Overrides with which a model that has state scores all of its tokens, not only the last.

    The others are what shorter calls would give, so one call is as good as many.
    """
    program = editor.program
    outputs = user_outputs(program, results(editor.graph))
    if len(outputs) != 1 or not constants.mutated_targets(program):
        return {}
    tail, reached, cut = list[Node](), {outputs[0]}, None
    for node in reversed(editor.graph.nodes):
        if node in reached and node not in editor.constants and "exact" not in node.meta:
            reached.remove(node)
            is_one_row = is_tensor(node) and {*map(example_size, shape_of(node)[:-1])} == {1}
            if not (node.target in _ROW_BY_ROW and is_one_row):
                break
            tail.append(node)
            reached.update(tensor_inputs(node))
            cut = node if node.target is aten.slice.Tensor else cut
    if not (cut and any(node.target is aten.linear.default and node > cut for node in tail)):
        return {}
    first = arg(cut, 2)  # It may be a dynamic size, less one.
    if not (isinstance(first, Node) or first in (-1, example_size(_sliced(cut)) - 1)):
        return {}
    changed: dict[Any, Any] = {aten.slice.Tensor: _unless_last, aten.reshape.default: _in_rows}
    return {node: changed[node.target] for node in tail if node.target in changed and node >= cut}


def _sliced(node: Node) -> Any:
    return shape_of(arg(node))[arg(node, 1)]


def _unless_last(x: Tensor, dim: int, start: int, *rest: Any) -> Tensor:
    """A slice that takes the last row, or the only one, takes all."""
    takes_last = dim % x.ndim != x.ndim - 1 and start in (-1, 0, x.shape[dim] - 1)
    return x if takes_last else aten.slice.Tensor(x, dim, start, *rest)


def _in_rows(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(*shape[:-2], -1, x.shape[-1])
