"""Stores the weights of several methods once, by compiling their graphs into one context.

The x86 emulator cannot load such a context. So each method's own context is kept as an artifact,
and the emulator runs that in its place.
"""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lowerdeck.errors import LoweringError, Refusal
from lowerdeck.pte import Pte, schema
from lowerdeck.pte.container import read_pte, write_pte
from lowerdeck.target import Delegate
from lowerdeck_qnn.graph import Graph

_SUFFIX = ".unshared.bin"
# QNN's manual allows sharing from this version of the Hexagon core on, among so many graphs.
FIRST_ARCHITECTURE, _MOST_GRAPHS = 73, 64


@dataclass
class Context(Delegate):
    """A compiled graph, kept with its source so that it can be compiled again beside others."""

    graph: Graph = field(kw_only=True)
    alone: bytes = field(kw_only=True)  # the blob before any sharing


def share_weights(
    methods: Sequence[Sequence[Delegate]], compile_graphs: Callable[[Sequence[Graph]], bytes]
) -> None:
    """The runtime finds a graph by its method's name, so a context holds one from each method."""
    ours = ([each for each in method if isinstance(each, Context)] for method in methods)
    rows = (list(filter(None, row)) for row in itertools.zip_longest(*ours))
    groups = (
        row[at : at + _MOST_GRAPHS] for row in rows for at in range(0, len(row), _MOST_GRAPHS)
    )
    for contexts in groups:
        if len(contexts) == 1:
            contexts[0].blob, contexts[0].artifacts = contexts[0].alone, {}
            continue
        try:
            blob = compile_graphs([context.graph for context in contexts])
        except Refusal as refusal:
            raise LoweringError(f"the methods cannot share weights: {refusal}") from None
        for context in contexts:
            context.blob = blob
            context.artifacts = {_artifact_name(blob, context.graph.name): context.alone}


def unshared(pte: Pte, artifacts: Mapping[str, bytes]) -> Pte:
    """The program with each shared context replaced by the method's own."""
    if not any(name.endswith(_SUFFIX) for name in artifacts):
        return pte
    file = read_pte(pte.data)
    shared, own = file.program.backend_delegate_data, list[object]()
    for plan in file.program.execution_plan:
        for delegate in plan.delegates:
            blob = shared[delegate.processed.index].data
            delegate.processed = replace(delegate.processed, index=len(own))
            own.append(
                schema.BackendDelegateInlineData(
                    artifacts.get(_artifact_name(blob, plan.name), blob)
                )
            )
    file.program.backend_delegate_data = own
    return Pte(write_pte(file))


def _artifact_name(shared: bytes, method: str) -> str:
    digest = hashlib.sha256(shared)
    digest.update(method.encode())
    return digest.hexdigest()[:16] + _SUFFIX
