"""Lays out the mutable buffers of a program with several methods, in an arena of their own.

Runtimes let methods use the same memory for their arenas. State is safe from that only here, at
offsets that all methods agree on. It is what ExecuTorch's `share_mutable_buffers` does.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from lowerdeck import constants
from lowerdeck.errors import LoweringError
from lowerdeck.ir.program import inputs_with_specs
from lowerdeck.ir.state import SHARED_STATE

_ALIGNMENT = 64


@dataclass(frozen=True)
class StateArena:
    size: int = 0
    offsets: Mapping[str, int] = field(default_factory=dict)  # by the names of one method's buffers


def state_arenas(programs: Mapping[str, ExportedProgram]) -> dict[str, StateArena]:
    """For each method. A lone method keeps its state among its other tensors."""
    offsets: dict[str, dict[str, int]] = {method: {} for method in programs}
    places, size = {}, 0
    for method, program in programs.items() if len(programs) > 1 else ():
        written = constants.mutated_targets(program)
        for node, spec in inputs_with_specs(program):
            if spec.kind != InputKind.BUFFER or spec.target not in written:
                continue
            value, slot = node.meta["val"], node.meta.get(SHARED_STATE, (method, spec.target))
            if slot not in places:
                places[slot] = size, value.dtype, method
                size += -(-value.numel() * value.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
            offsets[method][spec.target], dtype, first = places[slot]
            if dtype != value.dtype:
                raise LoweringError(
                    f"{first} keeps the shared buffer {spec.target} as {dtype}, and {method} as "
                    f"{value.dtype}: give them targets of one kind",
                    "emit",
                )
    return {method: StateArena(size, own) for method, own in offsets.items()}
