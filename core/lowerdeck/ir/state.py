"""Mutable buffers that several methods of one program share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor
from torch.fx import Node

# For each shared buffer of a method: its name in that method, and its name in the whole program.
Slots = Mapping[str, str]
SHARED_STATE = "shared_state"  # in the metadata of such a buffer's placeholder, the latter name


def is_shared(placeholder: Node) -> bool:
    return SHARED_STATE in placeholder.meta


@dataclass(frozen=True)
class Sharing:
    """Lets one method, run in PyTorch, see the others' writes. All are given the same `values`."""

    slots: Slots = field(default_factory=dict)
    values: dict[str, Tensor] = field(default_factory=dict)

    def written(self) -> dict[str, Tensor]:
        """By this method's names. A buffer that no call has touched yet is left out."""
        return {name: self.values[slot] for name, slot in self.slots.items() if slot in self.values}
