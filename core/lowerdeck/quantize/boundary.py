"""Integer inputs and outputs, for firmware that has no float."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.errors import LoweringError
from lowerdeck.formats import placement
from lowerdeck.formats.encodings import Encoding, encoding_of
from lowerdeck.ir import ops
from lowerdeck.ir.nodes import arg, is_float
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.program import results, user_inputs, user_outputs, written_inputs


@dataclass
class Boundary:
    """The encodings of the inputs and outputs that the caller converts, by position."""

    inputs: dict[int, Encoding] = field(default_factory=dict)
    outputs: dict[int, Encoding] = field(default_factory=dict)
    # The conversions that the program therefore leaves out.
    skipped: set[Node] = field(default_factory=set)

    def quantized(self, inputs: list[Any]) -> list[Any]:
        return [self.inputs[i].quantize(x) if i in self.inputs else x for i, x in enumerate(inputs)]

    def dequantized(self, outputs: list[Tensor]) -> list[Any]:
        grids = self.outputs
        return [grids[i].dequantize(x) if i in grids else x for i, x in enumerate(outputs)]


def integer_boundary(program: ExportedProgram) -> Boundary:
    boundary = Boundary()
    for position, node in enumerate(user_inputs(program)):
        if is_float(node) and position in written_inputs(program):
            raise LoweringError(
                f"input {node.name} is written to, so it has to be float", "quantize"
            )
        if is_float(node) and node.users:
            for user in node.users:
                _require_conversion(user, ops.FAKE_QUANTIZE, f"input {node.name}")
            grid, *others = dict.fromkeys(map(encoding_of, node.users))
            if grid is None or others:
                raise LoweringError(
                    f"input {node.name} is needed in two encodings, so it has to be float",
                    "quantize",
                )
            boundary.inputs[position] = grid
            boundary.skipped.update(node.users)
    for position, node in enumerate(user_outputs(program, results(program.graph))):
        if is_float(node):
            _require_conversion(node, ops.DEQUANTIZE, f"output {position}")
            for reader in (user for user in node.users if user.op != "output"):
                _require_conversion(reader, None, f"output {position}")
            grid = encoding_of(arg(node))
            assert grid is not None
            boundary.outputs[position] = grid
            boundary.skipped.add(node)
    return boundary


def _require_conversion(node: Node, op: Any, what: str) -> None:
    if node.target is not op or placement.on_target(node):
        cause = (
            f"{origin_of(node)} needs it in float"
            if node.op == "call_function"
            else "no op of the target's touches it"
        )
        raise LoweringError(f"{what} cannot be an integer tensor: {cause}", "quantize")
