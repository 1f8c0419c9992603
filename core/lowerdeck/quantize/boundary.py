"""Integer inputs, outputs and buffers, for firmware that has no float."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.errors import LoweringError, Refusal, require
from lowerdeck.formats import placement
from lowerdeck.formats.encodings import Encoding, encoding_of
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, is_float, is_tensor
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.program import results, user_inputs, user_outputs, written_inputs
from lowerdeck.ir.state import SHARED_STATE
from lowerdeck.quantize import state


@dataclass
class Boundary:
    """The encodings of the inputs and outputs that the caller converts, by position."""

    inputs: dict[int, Encoding] = field(default_factory=dict)
    outputs: dict[int, Encoding] = field(default_factory=dict)
    # Those of the inputs again, and of the buffers that hold integers.
    held: dict[Node, Encoding] = field(default_factory=dict)
    # The conversions that the program therefore leaves out.
    skipped: set[Node] = field(default_factory=set)

    def quantized(self, inputs: list[Any]) -> list[Any]:
        return [self.inputs[i].quantize(x) if i in self.inputs else x for i, x in enumerate(inputs)]

    def dequantized(self, outputs: list[Tensor]) -> list[Any]:
        grids = self.outputs
        return [grids[i].dequantize(x) if i in grids else x for i, x in enumerate(outputs)]

    def note(self, program: ExportedProgram) -> dict[str, list[Any]]:
        """The scale and zero point, or None, of each tensor that the runtime takes and returns."""
        if not (self.inputs or self.outputs):
            return {}

        def listed(values: list[Any], grids: dict[int, Encoding]) -> list[Any]:
            found = (grids.get(at) for at, value in enumerate(values) if is_tensor(value))
            return [grid and [grid.scale, grid.zero_point] for grid in found]

        outputs = listed(user_outputs(program, results(program.graph)), self.outputs)
        return {
            "inputs": listed(user_inputs(program), self.inputs),
            "outputs": [None] * len(written_inputs(program)) + outputs,
        }


def integer_boundary(editor: Editor, float_state: Container[str] = ()) -> Boundary:
    """An input or an output that has to be float is an error. Such a buffer just stays float.

    `float_state` names shared buffers that another method has to keep in float.
    """
    program, boundary = editor.program, Boundary()
    inputs, outputs = user_inputs(program), user_outputs(program, results(editor.graph))
    if written := [inputs[at] for at in written_inputs(program) if is_float(inputs[at])]:
        raise LoweringError(
            f"input {written[0].name} is written to, so it has to be float", "quantize"
        )
    names = {node: f"input {node.name}" for node in inputs if is_float(node) and node.users}
    names = {node: f"output {at}" for at, node in enumerate(outputs) if is_float(node)} | names
    grids: dict[Node, Encoding] = {}
    for store in state.stores(editor, [*state.buffers(editor).values(), *((n, n) for n in names)]):
        try:
            is_wanted_float = any(node.meta.get(SHARED_STATE) in float_state for node in store)
            require(not is_wanted_float, "another method needs the buffer that holds it in float")
            conversions = _conversions_around(editor, store)
        except Refusal as refusal:
            if name := next((names[node] for node in store if node in names), None):
                message = f"{name} cannot be an integer tensor: {refusal}"
                raise LoweringError(message, "quantize") from None
            continue
        boundary.skipped.update(conversions)
        grids |= dict.fromkeys(store, _grid_of(conversions[0]))
    boundary.held = {node: grid for node, grid in grids.items() if node.op == "placeholder"}
    for side, values in ((boundary.inputs, inputs), (boundary.outputs, outputs)):
        side.update({at: grids[n] for at, n in enumerate(values) if is_float(n) and n in grids})
    return boundary


def _conversions_around(editor: Editor, store: list[Node]) -> list[Node]:
    """What writes and reads these values, if the host only converts them to or from one grid."""
    writers = [node for node in store if not state.only_holds(editor, node)]
    users = (user for node in store for user in node.users if user.op != "output")
    readers = [user for user in users if user not in store]
    for nodes, op in ((writers, ops.DEQUANTIZE), (readers, ops.FAKE_QUANTIZE)):
        for node in nodes:
            require(node.op == "call_function", "a float constant is a part of it")
            if node.target is not op or placement.on_target(node):
                raise Refusal(f"{origin_of(node)} needs it in float")
    require(writers or readers, "no op of the target's touches it")
    require(len(set(map(_grid_of, writers + readers))) == 1, "it is needed in two encodings")
    return writers + readers


def _grid_of(conversion: Node) -> Encoding:
    grid = encoding_of(arg(conversion) if conversion.target is ops.DEQUANTIZE else conversion)
    assert grid is not None
    return grid
