"""Finds the ops for which fp16 is too narrow: in its range, or in its digits."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from lowerdeck.accuracy.sensitivity import observe_effects
from lowerdeck.formats import placement
from lowerdeck.formats.half import HALF_MAX, largest_finite
from lowerdeck.ir.evaluate import Visitor, private_copy
from lowerdeck.ir.nodes import is_float
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.verify.references import Call, Chain

# Once one value overflows, others this near to it are likely to on other inputs.
_HEADROOM = 16
_SHARE_OF_NOISE = 0.7


def overflowing(calls: Sequence[Call]) -> dict[Node, str]:
    """The fp16 ops that read or write too large a value, each with why, if any value overflows."""
    largest = Counter[Node]()

    def measure(node: Node, value: Any) -> None:
        if node.op != "output" and isinstance(value, Tensor) and is_float(node):
            largest[node] = max(largest[node], largest_finite(value))  # type: ignore[assignment]

    _run(calls, measure)
    peaks = Counter[Node]()
    for node, peak in largest.items():
        for op in filter(placement.is_half, (node, *node.users)):
            peaks[op] = max(peaks[op], peak)
    if max(peaks.values(), default=0) <= HALF_MAX:
        return {}
    return {
        op: f"its values reach {peak:.3g}, and fp16 ends at {HALF_MAX:,.0f}"
        for op, peak in peaks.items()
        if peak * _HEADROOM > HALF_MAX
    }


def noisiest(calls: Sequence[Call]) -> dict[Node, str]:
    """The fp16 ops of the last call's method whose roundings make most of its outputs' noise."""
    editor, given, noise = calls[-1].subject.method.plan.editor, {}, dict[Node, float]()

    def record(node: Node, value: Any) -> None:
        if node.op == "placeholder" and node.graph is editor.graph and node not in editor.constants:
            given[node] = private_copy(value)

    def weigh(node: Node, value: Tensor, effect: Tensor) -> None:
        noise[node] = float((value.float().square() * effect).nan_to_num(0, 0).sum())

    _run(calls, record)
    halves = set(filter(placement.is_half, editor.graph.nodes))
    observe_effects(editor, [list(given.values())], halves, weigh)
    left, found = _SHARE_OF_NOISE * sum(noise.values()), list[Node]()
    for node in sorted(noise, key=noise.__getitem__, reverse=True):
        found += [node, *halves.intersection(node.users)] * (left > 0)
        left -= noise[node]
    return dict.fromkeys(found, "fp16 has too few digits for it")


def _run(calls: Sequence[Call], visit: Visitor) -> None:
    chain = Chain(lambda subject: UnroundedRun(subject.final, visit))
    for call in calls:
        chain(call.subject, call.inputs)
