"""Lays out the mutable buffers of a program with several methods, in an arena of their own.

Runtimes let methods use the same memory for their arenas. State is safe from that only here, at
offsets that all methods agree on. It is what ExecuTorch's `share_mutable_buffers` does.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from lowerdeck import constants
from lowerdeck.errors import LoweringError
from lowerdeck.ir.buckets import by_method, method_of
from lowerdeck.ir.program import inputs_with_specs, placeholders
from lowerdeck.ir.state import SHARED_STATE, is_shared
from lowerdeck.pte.calls import INITIALIZED
from lowerdeck.pte.flatbuffer import aligned

_ALIGNMENT = 64


@dataclass
class StateArena:
    size: int = 0
    offsets: dict[Node, int] = field(default_factory=dict)  # by the buffers' placeholders


def has_flag(buffer: Node) -> bool:
    """Whether a byte after the buffer says that some method has given it its first value.

    Loading a method must not do that for a shared one, which others may have written by then.
    """
    return is_shared(buffer) and buffer.meta[INITIALIZED]


def keep_own_state_private(programs: Mapping[str, ExportedProgram]) -> None:
    """A buffer that only the buckets of one method have in common is that method's own."""
    held = [
        (method_of(k), n)
        for k, x in programs.items()
        for n in placeholders(x.graph)
        if is_shared(n)
    ]
    users = Counter(slot for _, slot in {(name, node.meta[SHARED_STATE]) for name, node in held})
    for _, node in held if len(by_method(programs)) < len(programs) else ():
        if users[node.meta[SHARED_STATE]] == 1:
            del node.meta[SHARED_STATE]
            node.meta[INITIALIZED] = True


def state_arena(programs: Mapping[str, ExportedProgram]) -> StateArena:
    """It is empty for a lone method, which keeps its state among its other tensors."""
    arena, places = StateArena(), {}
    for method, program in programs.items() if len(by_method(programs)) > 1 else ():
        written = constants.mutated_targets(program)
        for node, spec in inputs_with_specs(program):
            if spec.kind != InputKind.BUFFER or spec.target not in written:
                continue
            value, slot = (
                node.meta["val"],
                node.meta.get(SHARED_STATE, (method_of(method), spec.target)),
            )
            if slot not in places:
                places[slot] = arena.size, value.dtype, method
                arena.size += aligned(value.nbytes + has_flag(node), _ALIGNMENT)
            arena.offsets[node], dtype, first = places[slot]
            if dtype != value.dtype:
                raise LoweringError(
                    f"{first} keeps the shared buffer {spec.target} as {dtype}, and {method} as "
                    f"{value.dtype}: give them targets of one kind",
                    "emit",
                )
    return arena
