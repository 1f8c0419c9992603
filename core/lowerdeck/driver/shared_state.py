"""Makes all methods store a shared buffer alike, where `integer_io` keeps it as integers."""

import dataclasses
from collections.abc import Collection

import torch

from lowerdeck.formats.encodings import Encoding
from lowerdeck.formats.schemes import Activations
from lowerdeck.ir.program import placeholders
from lowerdeck.ir.state import SHARED_STATE, is_shared
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.quantize.boundary import integer_boundary


def agree_on_state(methods: Collection[LoweredMethod]) -> None:
    """Plans again on encodings that span each method's range. What still differs becomes float."""
    spanning = {slot: _spanning(grids) for slot, grids in _disputed(methods).items()}
    for method in methods:
        calibration = method.pipeline.calibration
        wanted = {s: grid for s, grid in spanning.items() if grid and s in method.slots.values()}
        if wanted.keys() - calibration.state_grids.keys():
            calibration.state_grids = wanted | dict(calibration.state_grids)
            repairs, method.plan = method.plan.repairs, method.pipeline.plan()
            method.plan.repairs = [each for each in repairs if each.remedy != "fence"]
    in_float = set[str]()
    while disputed := _disputed(methods):
        in_float |= disputed.keys()
        for method in (each for each in methods if each.plan.boundary.held):
            boundary = integer_boundary(method.plan.editor, in_float)
            method.plan = dataclasses.replace(method.plan, boundary=boundary)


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
