"""Lets a result lie over a dead operand, a slice in its source, and parts in their concatenation.

The instruction that would copy stays in the program, and copies bytes onto themselves.
"""

from dataclasses import dataclass, field

from lowerdeck.pte.memory import Block, Group


@dataclass(eq=False)
class _Overlay:
    offsets: Group
    size: int
    alive: list[Block] = field(default_factory=list)


class Overlays:
    """It is told of instructions in their order, once all lifetimes are known."""

    def __init__(self) -> None:
        self._of: dict[Block, _Overlay] = {}

    @property
    def groups(self) -> list[Group]:
        return [each.offsets for each in dict.fromkeys(self._of.values()) if len(each.offsets) > 1]

    def overwrite(self, result: Block, operand: Block, position: int) -> None:
        if result in self._of or operand.last != position or operand.size != result.size:
            return
        overlay = self._overlay(operand)
        overlay.alive = [each for each in overlay.alive if each.last >= position]
        start, at = overlay.offsets[operand], overlay.offsets
        others = (each for each in overlay.alive if each is not operand)
        if not any(start - each.size < at[each] < start + result.size for each in others):
            self._add(overlay, result, start)

    def slice(self, part: Block, whole: Block, offset: int) -> None:
        overlay = self._overlay(whole)
        self._add(overlay, part, overlay.offsets[whole] + offset)

    def join(self, whole: Block, part: Block, offset: int) -> None:
        """A part that lies in something larger has to be copied."""
        outer, inner = self._overlay(whole), self._overlay(part)
        if inner is not outer and inner.size == part.size:
            for block, at in inner.offsets.items():
                self._add(outer, block, offset + at)

    def _overlay(self, block: Block) -> _Overlay:
        if block not in self._of:
            self._add(_Overlay({}, block.size), block, 0)
        return self._of[block]

    def _add(self, overlay: _Overlay, block: Block, offset: int) -> None:
        overlay.offsets[block], self._of[block] = offset, overlay
        overlay.alive.append(block)
