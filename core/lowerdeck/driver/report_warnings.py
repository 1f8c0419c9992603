"""Warns of a program that is right, but is not what lowering it was for."""

from collections import Counter
from collections.abc import Iterator

from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.ir.origin import Origin, origin_of
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.passes.attention.fusion import KERNEL_REASON
from lowerdeck.pipeline.cost_model import operations
from lowerdeck.pipeline.legalize import KEPT_REASON
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.quantize.weights import ROUNDED_AGAIN

_MEANT = (KEPT_REASON, KERNEL_REASON)


def warnings_about(method: LoweredMethod) -> Iterator[str]:
    if method.pipeline.calibration.has_made_up_ranges:
        yield "ranges come from the example inputs alone, so no accuracy is claimed"
    nodes = [node for node in method.plan.editor.graph.nodes if placement.is_op(node)]
    if told := _left_on_host(method, [n for n in nodes if n.target not in placement.CONVERSIONS]):
        yield told
    if changed := [node for node in nodes if node.meta.get(ROUNDED_AGAIN)]:
        given, count = treatment_of(changed[0]).given_weights, len(set(map(origin_of, changed)))
        yield (
            f"{method.pipeline.targets} has no format for {given}, so the weights of {count} of "
            f"{method.name}'s layers are rounded again"
        )


def _left_on_host(method: LoweredMethod, nodes: list[Node]) -> str | None:
    """What the user keeps on the host is no news to them."""
    reasons, work = dict[Origin, str](), Counter[Origin]()
    for node in nodes:
        if not placement.on_target(node) and placement.host_reason(node) not in _MEANT:
            reasons.setdefault(origin_of(node), placement.host_reason(node))
            work[origin_of(node)] += operations(node)
    share = work.total() / (sum(map(operations, nodes)) or 1)
    if not work or (method.plan.delegates and share <= 0.5):
        return None
    ((origin, _),), targets = work.most_common(1), method.pipeline.targets
    how = f"{share:.0%} of the work of {method.name} is left on the host"
    how = how if method.plan.delegates else f"nothing of {method.name} runs on {targets}"
    return f"{how}; most is in {origin}: {reasons[origin]}"
