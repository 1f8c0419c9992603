"""Makes all methods store a shared buffer alike, where `integer_io` keeps it as integers."""

import dataclasses
from collections.abc import Collection

import torch

from lowerdeck.errors import Revise
from lowerdeck.formats.encodings import Encoding
from lowerdeck.formats.schemes import Activations
from lowerdeck.ir.program import placeholders
from lowerdeck.ir.state import SHARED_STATE, is_shared
from lowerdeck.pipeline.method import LoweredMethod, Methods


def agree_on_state(methods: Methods) -> None:
    """Asks for encodings that span each method's range. What still differs becomes float."""
    disputed, revised = _disputed(methods.values()), {}
    for method in methods.values():
        tuning, own = method.decisions.tuning, disputed.keys() & set(method.slots.values())
        wanted = {slot: grid for slot in own if (grid := _spanning(disputed[slot]))}
        if wanted.keys() - tuning.state_grids.keys():
            revised[method.name] = method.revised(
                tuning=dataclasses.replace(tuning, state_grids=wanted | tuning.state_grids)
            )
    if revised:
        raise Revise(revised)
    for method in (each for each in methods.values() if each.plan.boundary.held):
        if disputed.keys() - method.decisions.float_state:
            method.revise(float_state=method.decisions.float_state.union(disputed))


def _disputed(methods: Collection[LoweredMethod]) -> dict[str, set[Encoding | None]]:
    """Each shared buffer that methods store in several ways, with those. None stands for float."""
    ways: dict[str, set[Encoding | None]] = {}
    for plan in (method.plan for method in methods if method.slots):
        for node in filter(is_shared, placeholders(plan.editor.graph)):
            ways.setdefault(node.meta[SHARED_STATE], set()).add(plan.boundary.held.get(node))
    return {slot: grids for slot, grids in ways.items() if len(grids) > 1}


def _spanning(ways: set[Encoding | None]) -> Encoding | None:
    grids = list(filter(None, ways))
    if len(grids) < len(ways) or len({grid.dtype for grid in grids}) > 1:
        return None
    info = torch.iinfo(grids[0].dtype)
    ends = [grid.scale * (end - grid.zero_point) for grid in grids for end in (info.min, info.max)]
    # An op that needs a symmetric operand has got one, and must keep it.
    is_symmetric = any(grid.zero_point == (info.min + info.max + 1) // 2 for grid in grids)
    return Encoding.for_range(min(ends), max(ends), Activations(grids[0].dtype, is_symmetric))
