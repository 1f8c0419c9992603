"""Gives Vela's estimate for each of its operators to the op that it was emitted for."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any

from torch.fx import Node

from lowerdeck_arm.builder import Builder
from lowerdeck_arm.tosa import Call
from lowerdeck_arm.vela import Estimate


def by_op(builder: Builder, estimates: Sequence[Estimate]) -> dict[str, dict[Node, int]]:
    """`builder` has been finished, into the graph that the estimates are of."""
    if not builder.owners:
        return {}
    owners, producers = _owners(builder), {call.result: call for call in builder.finished}
    named = {name: producers[x] for x, name in builder.names.items() if x in producers}
    stored = {named[each.result].result for each in estimates if each.result in named}
    cycles, sram, node = Counter[Node](), Counter[Node](), next(iter(builder.owners.values()))
    for each in estimates:
        # An operator that Vela has added, under a name of its own, goes with the one before.
        if last := named.get(each.result):
            kind = each.operator.upper()
            fused = _fused_into(last, producers, stored)
            call = next((x for x in fused if x.kind.replace("_", "").startswith(kind)), last)
            node = owners[call.result]
        cycles[node] += each.cycles
        sram[node] = max(sram[node], each.sram_bytes)
    return {"cycles": +cycles, "sram_bytes": +sram}


def _owners(builder: Builder) -> dict[Any, Node]:
    """A fence belongs to the op after it, and the copy of an output to the last op."""
    owners, owner = {}, list(builder.owners.values())[-1]
    for call in reversed(builder.finished):
        owners[call.result] = owner = builder.owners.get(call.result, owner)
    return owners


def _fused_into(last: Call, producers: dict[Any, Call], stored: Container[Any]) -> Iterator[Call]:
    """Vela names a convolution that applies a table after the table's result, for one."""
    calls = [last]
    for call in calls:
        yield call
        sources = (producers[x] for x in call.operands if x in producers and x not in stored)
        calls += [each for each in sources if not any(each is seen for seen in calls)]
