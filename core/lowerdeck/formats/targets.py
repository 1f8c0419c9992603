"""A method's target with its fallback, and which of the two each scheme and node is on."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch.fx import Node

from lowerdeck.formats.placement import scheme_of
from lowerdeck.formats.schemes import Scheme

if TYPE_CHECKING:
    from lowerdeck.rules import Rule
    from lowerdeck.target import Target


@dataclass(frozen=True)
class Targets:
    main: "Target"
    fallback: "Target | None" = None  # takes what the main one does not, before the host does

    def __iter__(self) -> Iterator["Target"]:
        return filter(None, (self.main, self.fallback))

    def __str__(self) -> str:
        return " with ".join(target.name for target in self)

    def of(self, scheme: Scheme) -> "Target":
        return self.fallback if scheme.on_fallback and self.fallback else self.main

    def rule(self, node: Node) -> "Rule":
        """For a node that has been placed."""
        return self.of(scheme_of(node)).rules[node.target]

    def sides(self) -> Iterator[tuple["Target", bool]]:
        """Each target, and whether it is the fallback."""
        return zip(self, (False, True), strict=False)

    @property
    def named_schemes(self) -> list[Scheme]:
        return [s for each, side in self.sides() for s in on_side(each.named_schemes, side)]


def on_side(schemes: Iterable[Scheme], on_fallback: bool) -> list[Scheme]:
    """A target's own schemes, as a node's placement records them."""
    return [dataclasses.replace(s, on_fallback=True) if on_fallback else s for s in schemes]
