"""Holds a program to its target's `max_sram`."""

from lowerdeck.driver.program import Program
from lowerdeck.errors import LoweringError, Revise
from lowerdeck.ir.origin import Origin, origin_of
from lowerdeck.pipeline.method import LoweredMethod

_LAYERS_NAMED = 4


def hold_to_ram(program: Program) -> None:
    """Takes the excess from the room that strips or a vendor's compiler get, until it fits."""
    methods, ram = program.methods, program.report.cost.get("sram_bytes", 0)
    budget = min(
        filter(None, (m.pipeline.targets.main.max_sram for m in methods.values())), default=0
    )
    if not budget or ram <= budget:
        return
    used = {name: _used(program, method) for name, method in methods.items()}
    # One that took more than its room is at its least.
    rooms = {name: method.decisions.room for name, method in methods.items()}
    if open_ := [name for name, room in rooms.items() if room is None or used[name] <= room]:
        name = max(open_, key=used.__getitem__)
        raise Revise({name: methods[name].revised(room=max(used[name] - (ram - budget), -1))})
    origins = _at_peak(program, methods[max(used, key=used.__getitem__)])
    named = list(dict.fromkeys(f"{each.module or each.op} ({each.source})" for each in origins))
    named[_LAYERS_NAMED - 1 : -1] = ["..."] * (len(named) > _LAYERS_NAMED)
    raise LoweringError(
        f"the model needs at least {ram:,} bytes of RAM, which is {ram - budget:,} more than "
        f"max_sram ({budget:,}). At the peak it runs {', '.join(named) or 'no layer'}"
        + ". With integer_io, its inputs and outputs take less"
        * (not program.report.integer_io),
        "emit",
    )


def _used(program: Program, method: LoweredMethod) -> int:
    if method.pipeline.targets.main.kernel_traits.window_of:
        return program.peaks[method.name].bytes
    return max((x.cost.get("sram_bytes", 0) for x in method.plan.delegates.values()), default=0)


def _at_peak(program: Program, method: LoweredMethod) -> list[Origin]:
    costs = (method.pipeline.targets.of(x.scheme).layer_costs(x) for x, _ in method.plan.compiled())
    by_node = {node: size for each in costs for node, size in each.get("sram_bytes", {}).items()}
    most = max(by_node.values(), default=0)
    found = [origin_of(node) for node, size in by_node.items() if size == most]
    return found or program.peaks[method.name].origins
