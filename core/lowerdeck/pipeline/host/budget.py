"""Chooses the calls of a host graph to run in strips, so that it fits with the least extra work."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.errors import Refusal
from lowerdeck.ir.nodes import arg, aten, dtype_of, is_tensor, shape_of
from lowerdeck.ir.origin import Origin
from lowerdeck.ir.program import user_inputs
from lowerdeck.kernel_traits import KernelTraits
from lowerdeck.pipeline.host.chains import Link, as_stages, links_ending_at
from lowerdeck.pipeline.host.usage import Usage, bytes_of
from lowerdeck.pte import calls
from lowerdeck.pte.strips import Chain, Scratch

# Starting a call costs about as much as copying so many bytes.
_CALL = 200
_HEIGHTS = 4


@dataclass(frozen=True)
class Peak:
    bytes: int
    origins: list[Origin]


@dataclass(frozen=True)
class _Run:
    """The calls from `start` up to `end`: a lone one as it is, or some links in strips."""

    start: int
    end: int
    peak: int
    work: int = 0
    links: Sequence[Link] = ()
    height: int = 0


def fit_in(program: ExportedProgram, room: int, traits: KernelTraits) -> Peak:
    """Rewrites a flat host graph. If it cannot have so little, it gets the least that it can."""
    usage = Usage(list(program.graph.nodes), user_inputs(program))
    order, held = usage.calls, usage.held_before(usage.calls)
    runs = [
        _Run(at, at + 1, held[at] + _own_bytes(usage, node, held[at : at + 2]))
        for at, node in enumerate(order)
    ]
    crowded = list(itertools.accumulate((run.peak > room for run in runs), initial=0))
    for end in range(len(order)) if traits.window_of else ():
        runs += _chains(order, end, held, crowded, traits)
    runs.sort(key=lambda run: run.end)
    least = max(
        (run.peak for run in _best(runs, lambda so_far, run: max(so_far, run.peak))), default=0
    )
    fitting = [run for run in runs if run.peak <= max(room, least)]
    chosen = _best(fitting, lambda so_far, run: so_far + run.work)
    worst = max(chosen, key=lambda run: run.peak, default=_Run(0, 0, 0))
    origins = (node.meta.get("origin") for node in order[worst.start : worst.end])
    peak = Peak(worst.peak, list(dict.fromkeys(filter(None, origins))))
    for run in (each for each in reversed(chosen) if each.links):
        _replace(order[run.start : run.end], run)
    return peak


def _own_bytes(usage: Usage, node: Node, held: Sequence[int]) -> int:
    """`held` is what is in use before the call and after it."""
    like = (shape_of(node), dtype_of(node)) if node.meta.get(calls.IN_PLACE) else None
    operands = (x for x in node.all_input_nodes if is_tensor(x) and usage.owner[x] in usage.bytes)
    is_over = held[1] <= held[0] and any((shape_of(x), dtype_of(x)) == like for x in operands)
    return 0 if is_over else usage.bytes.get(node, 0)


def _best(runs: Sequence[_Run], cost: Callable[[int, _Run], int]) -> list[_Run]:
    """The cheapest runs that cover all calls, from among these in the order of their ends."""
    best: dict[int, tuple[int, list[_Run]]] = {0: (0, [])}
    for run in (each for each in runs if each.start in best):
        total = cost(best[run.start][0], run)
        if total < best.get(run.end, (math.inf,))[0]:
            best[run.end] = total, [*best[run.start][1], run]
    return best[max(best)][1]


def _chains(
    order: Sequence[Node],
    end: int,
    held: Sequence[int],
    crowded: Sequence[int],
    traits: KernelTraits,
) -> Iterator[_Run]:
    """The chains that end with one call, and that hold a call which has too little room."""
    links = list(links_ending_at(order, end, traits))[::-1]
    starts = [order.index(link.node, 0, end + 1) for link in links]
    if len(links) < 2 or crowded[end + 1] == crowded[starts[0]]:
        return
    stages, count = as_stages(links)[0], links[-1].rows.count
    for height in [each for each in range(1, count // 2 + 1) if count % each == 0][:_HEIGHTS]:
        sizes = _sizes(Chain(stages, height), links)
        for first in range(len(links) - len(sizes), len(links) - 1):
            start = starts[first]
            while start and order[start - 1].target is calls.scratch:
                start -= 1
            if crowded[end + 1] > crowded[start]:
                peak, work = _costs(links[first:], sizes[first - len(links) :])
                peak += held[start] + bytes_of(order[end])
                yield _Run(start, end + 1, peak, work * count // height, links[first:], height)


@dataclass(frozen=True)
class _Sizes:
    """Of one link, in the middle of the loop. Rows and bytes are those of one step."""

    new: int
    held: int  # from one step to the next
    rows_read: int
    scratch: int


def _sizes(chain: Chain, links: Sequence[Link]) -> list[_Sizes]:
    """For the last links, back to one whose kernel cannot take such strips."""
    (before, oldest), (after, _) = chain.demand(0), chain.demand(chain.height)
    found = []
    with contextlib.suppress(Refusal):
        for at, link in reversed(list(enumerate(links))):
            new, window, scratch = min(after[at] - before[at], link.rows.count), link.window, 0
            for rows in range(1, new + 1) if window.arguments else ():
                read = link.operands[arg(link.node)].strip(window.end(rows) - window.first(0))
                given = window.arguments(read.shape, link.rows.strip(rows).shape)  # type: ignore[misc]
                scratch = max(scratch, sum(x.size for x in given if isinstance(x, Scratch)))
            held = min(before[at] - oldest[at], link.rows.count)
            in_bytes = (rows * link.rows.row_bytes for rows in (new, held))
            found.append(_Sizes(*in_bytes, window.end(new) - window.first(0), scratch))  # type: ignore[call-arg]
    return found[::-1]


def _costs(links: Sequence[Link], sizes: Sequence[_Sizes]) -> tuple[int, int]:
    """The most bytes that one step has in use, and its work in bytes copied."""
    inside = {link.node for link in links}
    last_reader = {source: at for at, link in enumerate(links) for source in link.operands}
    alive: dict[Node, int] = {}
    most, work = 0, sizes[-1].new
    for at, (link, own) in enumerate(zip(links, sizes, strict=True)):
        cut = sum(own.rows_read * x.row_bytes for k, x in link.operands.items() if k not in inside)
        is_view = link.node.target is aten.view_copy.default
        is_over = is_view or bool(link.node.meta.get(calls.IN_PLACE))
        most = max(most, sum(alive.values()) + cut + own.scratch + own.new * (not is_over))
        alive = {node: size for node, size in alive.items() if last_reader[node] > at}
        alive[link.node] = own.held + own.new
        most = max(most, sum(alive.values()))
        work += cut + 2 * own.held + _CALL * (bool(cut) + (not is_view) + 3 * bool(own.held))
    return most + sum(own.held for own in sizes), work


def _replace(nodes: Sequence[Node], run: _Run) -> None:
    """Later runs are replaced first, so the inputs are still the nodes that the links name."""
    (stages, inputs), last = as_stages(run.links), nodes[-1]
    chain: Any = Chain(stages, run.height)
    last.target, last.args, last.kwargs = calls.in_strips, (chain, *inputs), {}
    for node in (each for each in reversed(nodes[:-1]) if not each.users):
        last.graph.erase_node(node)
