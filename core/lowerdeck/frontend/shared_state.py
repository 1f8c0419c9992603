"""Finds the mutable buffers that methods share."""

from collections.abc import Mapping

from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from lowerdeck import constants
from lowerdeck.errors import InputError
from lowerdeck.ir.program import inputs_with_specs
from lowerdeck.ir.state import SHARED_STATE, Slots
from lowerdeck.passes.canonical.mutation import write_back


def shared_slots(programs: Mapping[str, ExportedProgram]) -> dict[str, Slots]:
    """`programs` have no mutation, and still hold the model's own tensors."""
    if len(programs) == 1:
        return {method: {} for method in programs}
    written = {method: constants.mutated_targets(each) for method, each in programs.items()}
    users: dict[int, list[tuple[str, str, Tensor]]] = {}
    for method, program in programs.items():
        for node, spec in inputs_with_specs(program):
            is_used = node.users or spec.target in written[method]
            if spec.kind in constants.CONSTANT_KINDS and is_used:
                data = constants.stored_tensor(program, spec)
                storage = data.untyped_storage().data_ptr()
                users.setdefault(storage, []).append((method, str(spec.target), data))
    slots: dict[str, dict[str, str]] = {method: {} for method in programs}
    for uses in users.values():
        for writer, name, data in (use for use in uses if use[1] in written[use[0]]):
            others = [use for use in uses if use[0] != writer and _overlap(use[2], data)]
            for method, alias, seen in others:
                if _layout(seen) != _layout(data) or alias not in _buffers(programs[method]):
                    raise InputError(
                        f"{writer} writes to the buffer {name}, which {method} reads as {alias}: "
                        "to share it, both must register the very same tensor as a buffer"
                    )
                slot = slots[writer].setdefault(name, f"{writer}.{name}")
                slots[method].setdefault(alias, slot)
    return dict(slots)


def hold_state(program: ExportedProgram, slots: Slots) -> None:
    """A buffer that only another method writes is no constant, so this one writes it back as is."""
    written, only_read = constants.mutated_targets(program), {}
    for node, spec in inputs_with_specs(program):
        if spec.target and spec.target in slots:
            node.meta[SHARED_STATE] = slots[spec.target]
            if spec.target not in written:
                only_read[spec.target] = node
    write_back(program, only_read)


def _buffers(program: ExportedProgram) -> set[str | None]:
    return {s.target for s in program.graph_signature.input_specs if s.kind == InputKind.BUFFER}


def _layout(data: Tensor) -> tuple[object, ...]:
    return data.data_ptr(), data.dtype, data.shape, data.stride()


def _overlap(first: Tensor, second: Tensor) -> bool:
    def end(data: Tensor) -> int:
        last = sum((size - 1) * step for size, step in zip(data.shape, data.stride(), strict=True))
        return data.data_ptr() + (last + 1) * data.itemsize

    is_empty = not (first.numel() and second.numel())
    return not is_empty and first.data_ptr() < end(second) and second.data_ptr() < end(first)
