"""Describes any .pte: its methods, its instructions, its bytes, and its memory at the peak."""

import pkgutil
from collections import Counter
from collections.abc import Iterator
from typing import Any

from lowerdeck import registry
from lowerdeck.errors import InputError, LowerdeckError
from lowerdeck.execute.hybrid import DelegateSite
from lowerdeck.pte import Pte, describe_value, is_built_in, notes, schema
from lowerdeck.pte.lifetimes import arguments_of, calls_of, kernel_called, lifetimes, tensors_among

VERSION = 1
_INSTRUCTIONS_SHOWN, _TENSORS_SHOWN = 40, 8


def describe(pte: Pte) -> dict[str, Any]:
    """The result is JSON data."""
    try:
        methods = [_method(pte, plan) for plan in pte.plans.values()]
    except LookupError as error:
        raise InputError(f"the program is corrupt: it refers to what it lacks ({error})") from None
    program, named = pte.file.program, pte.file.named_data
    distinct = {bytes(data) for key, data in named.items() if not key.startswith("lowerdeck.")}
    parts = {
        "constants": sum(len(each.storage) for each in program.constant_buffer),
        "first values of buffers": sum(len(each.storage) for each in pte.file.mutable_data),
        "delegates": sum(len(each.data) for each in program.backend_delegate_data),
        "weights of delegates": sum(map(len, distinct)),
    }
    parts["instructions, values and padding"] = len(pte.data) - sum(parts.values())
    cost = notes.read(pte.file, notes.COST, {})
    return {
        "version": VERSION,
        "bytes": len(pte.data),
        "parts": parts,
        "cost": cost,
        "methods": methods,
    }


def _method(pte: Pte, plan: Any) -> dict[str, Any]:
    calls = calls_of(plan)
    kernels = (kernel_called(plan, call) for call in calls)
    sites = (DelegateSite.of(pte, plan, x) for x in calls if isinstance(x, schema.DelegateCall))
    return {
        "name": plan.name,
        "inputs": [_shown(plan, index) for index in plan.inputs],
        "outputs": [_shown(plan, index) for index in plan.outputs],
        "arena_bytes": list(plan.non_const_buffer_sizes[1:]),
        "peak": _peak(plan),
        "kernels": dict(Counter(name for name in kernels if name and not is_built_in(name))),
        "delegates": [{"id": x.backend_id, "bytes": len(x.blob), "ops": _ops_in(x)} for x in sites],
        "instructions": [_instruction(plan, call) for call in calls],
    }


def _shown(plan: Any, index: int) -> str:
    value = plan.values[index].val
    return (
        f"%{index}: {describe_value(value)}"
        if isinstance(value, schema.Tensor)
        else str(describe_value(value))
    )


def _instruction(plan: Any, call: Any) -> str:
    if isinstance(call, schema.JumpFalseCall):
        return f"unless %{call.cond_value_index}, jump to {call.destination_instruction}"
    if isinstance(call, schema.MoveCall):
        return f"%{call.move_to} = %{call.move_from}"
    if isinstance(call, schema.FreeCall):
        return f"free %{call.value_index}"
    name = kernel_called(plan, call) or plan.delegates[call.delegate_index].id
    tensors = dict.fromkeys(tensors_among(plan, arguments_of(call)))
    return f"{name}({', '.join(_shown(plan, index) for index in tensors)})"


def _peak(plan: Any) -> dict[str, Any]:
    """A tensor that lies in another counts once."""
    lives, most = lifetimes(plan), {"bytes": 0, "instruction": 0, "tensors": list[str]()}
    alive: list[Any] = []
    for life in sorted(lives, key=lambda each: each.first):
        alive = [*(each for each in alive if each.last >= life.first), life]
        total, end = 0, (0, 0)
        for each in sorted(alive, key=lambda x: (x.arena, x.offset)):
            start = end[1] if end[0] == each.arena and end[1] > each.offset else each.offset
            total += max(each.offset + each.size - start, 0)
            end = max(end, (each.arena, each.offset + each.size))
        if total > most["bytes"]:  # type: ignore[operator]
            largest = sorted(alive, key=lambda each: -each.size)
            tensors = [f"{_shown(plan, x.indices[0])}, {x.size:,} bytes" for x in largest]
            most = {"bytes": total, "instruction": max(life.first, 0), "tensors": tensors}
    return most


def _ops_in(site: DelegateSite) -> dict[str, int] | None:
    """None if nothing installed can read the blob."""
    for backend in registry.backends():
        if site.backend_id in backend.blob_readers and not backend.missing:
            try:
                return dict(pkgutil.resolve_name(backend.blob_readers[site.backend_id])(site))
            except (LowerdeckError, ValueError, LookupError):
                return None
    return None


def as_text(found: dict[str, Any], in_full: bool) -> str:
    lines = [f"{found['bytes']:,} bytes"]
    lines += [f"{size:>14,}  {part}" for part, size in found["parts"].items() if size]
    lines += [
        f"{value:>14,}  {name}, by the vendor's estimate" for name, value in found["cost"].items()
    ]
    return "\n".join([*lines, *(x for each in found["methods"] for x in _lines(each, in_full))])


def _lines(method: dict[str, Any], in_full: bool) -> Iterator[str]:
    def some(items: list[str], most: int) -> list[str]:
        left = 0 if in_full else len(items[most:])
        return items[: len(items) - left] + [f"and {left:,} more; --all shows them"] * bool(left)

    yield f"\n{method['name']}({', '.join(method['inputs'])}) -> {', '.join(method['outputs'])}"
    if not method["instructions"]:
        return
    peak, arenas = method["peak"], " + ".join(f"{size:,}" for size in method["arena_bytes"])
    live = f"{peak['bytes']:,} are live at instruction {peak['instruction']}"
    yield f"  arena {arenas or 0} bytes, of which {live}:"
    yield from (f"    {each}" for each in some(peak["tensors"], _TENSORS_SHOWN))
    for each in method["delegates"]:
        ops = ", ".join(f"{n} {name}" for name, n in Counter(each["ops"]).most_common())
        yield f"  {each['id']}, {each['bytes']:,} bytes: {ops or 'its ops cannot be read'}"
    numbered = [f"{at:<4} {text}" for at, text in enumerate(method["instructions"])]
    yield from (f"  {each}" for each in some(numbered, _INSTRUCTIONS_SHOWN))


def figures(found: dict[str, Any]) -> dict[str, int]:
    """What `lowerdeck diff` compares, by name."""
    counts = Counter(
        {"bytes": found["bytes"]} | {f"bytes of {k}": n for k, n in found["parts"].items()}
    )
    counts.update(found["cost"])
    for method in found["methods"]:
        own = Counter({"methods of this name": 1, "arena bytes": sum(method["arena_bytes"])})
        own.update({"bytes live at the peak": method["peak"]["bytes"]})
        own.update({f"calls of {name}": n for name, n in method["kernels"].items()})
        for each in method["delegates"]:
            own[f"calls of {each['id']}"] += 1
            own.update({f"{op} in {each['id']}": n for op, n in (each["ops"] or {}).items()})
        for side in ("inputs", "outputs"):
            own.update(f"{side} of {each.partition(': ')[2] or each}" for each in method[side])
        counts.update({f"{method['name']}: {name}": n for name, n in own.items()})
    return counts
