"""Chooses the mutable buffers that become Core ML's own state.

ExecuTorch's runtime makes one `MLState` for each delegate of each method, and fills it with zeros.
Nothing else can read or set it. Core ML itself has state from iOS18 on, in fp16 and of fixed shape.
"""

from collections.abc import Callable

from torch.export.graph_signature import OutputKind
from torch.fx import Node

from lowerdeck import constants
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import is_float
from lowerdeck.ir.program import inputs_with_specs, results
from lowerdeck.ir.state import is_shared
from lowerdeck.target import Partition

# In the metadata of a buffer's placeholder: the position of its new value among the results.
_WRITTEN_AT = "coreml_written_at"


def mark_private_buffers(editor: Editor) -> None:
    """Those that start as zeros, and that no other method uses."""
    program = editor.program
    written = {
        spec.target: position
        for position, spec in enumerate(program.graph_signature.output_specs)
        if spec.kind == OutputKind.BUFFER_MUTATION
    }
    for node, spec in inputs_with_specs(program):
        is_private = spec.target in written and is_float(node) and not is_shared(node)
        if is_private and not constants.stored_tensor(program, spec).any():
            node.meta[_WRITTEN_AT] = written[spec.target]


def buffers_within(partition: Partition, is_half: Callable[[Node], bool]) -> dict[Node, int]:
    """The private buffers that only this partition reads, and to which it writes fp16 values.

    Holding them changes no number, since they have only fp16's digits in the .pte too.
    """
    marked = [value.node for value in partition.inputs if _WRITTEN_AT in value.node.meta]
    if not marked:
        return {}
    inside, returned, held = partition.nodes, results(marked[0].graph), {}
    for buffer in marked:
        value = returned[buffer.meta[_WRITTEN_AT]]
        if inside.issuperset([*buffer.users, value]) and is_half(value):
            held[buffer] = buffer.meta[_WRITTEN_AT]
    # A Core ML model needs an output.
    return held if partition.without_state(held).outputs else {}
