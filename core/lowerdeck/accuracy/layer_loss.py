"""Measures how much each layer loses to quantization by itself."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.formats.encodings import encoding_of
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, is_float, map_nested
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.ir.origin import Origin, origin_of
from lowerdeck.quantize.masks import MASKED_BELOW
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.util.compare import snr_db

_MOST_VALUES = 2**14


class _FloatRun(UnroundedRun):
    """Runs a quantized graph in float, and each op once more on rounded copies of its inputs."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__(program)
        self._constants = Editor(program).constants
        self.losses: dict[Origin, float] = {}

    def run_node(self, node: Node) -> Any:
        exact = super().run_node(node)
        computes = node.target not in MOVEMENT and node.target not in placement.CONVERSIONS
        if computes and placement.is_op(node) and is_float(node):
            self._measure(node, exact)
        return exact

    def _measure(self, node: Node, exact: Any) -> None:
        if not any(s.target in placement.ATTACHED or encoding_of(s) for s in node.all_input_nodes):
            return
        call: Any = node.target
        rough = call(*map_nested(self._rounded, node.args), **node.kwargs)
        for member in placement.with_fused(node)[1:]:
            call = member.target
            rough = call(rough, *member.args[1:])
            exact = exact if call is ops.FAKE_QUANTIZE else call(exact, *member.args[1:])
        origin, ratio = origin_of(node), unmasked_snr_db(_sampled(rough), _sampled(exact))
        self.losses[origin] = min(ratio, self.losses.get(origin, float("inf")))

    def _rounded(self, source: Any) -> Any:
        if not isinstance(source, Node):
            return source
        if source.target is ops.DEQUANTIZE_CONSTANT:
            held = self._constants
            return ops.DEQUANTIZE_CONSTANT(
                held[arg(source)], held[arg(source, 1)], *source.args[2:]
            )
        if source.target is ops.FAKE_QUANTIZE_ROWS:
            return ops.FAKE_QUANTIZE_ROWS(self.env[source])
        grid, exact = encoding_of(source), self.env[source]
        return ops.FAKE_QUANTIZE(exact, grid.scale, grid.zero_point, grid.dtype) if grid else exact


def unmasked_snr_db(rough: Tensor, exact: Tensor) -> float:
    """The signal-to-noise ratio of one op's result, leaving out the entries of a mask."""
    real = exact > MASKED_BELOW
    return snr_db(rough[real], exact[real])


def _sampled(x: Tensor) -> Tensor:
    """Evenly spaced values. The step shares no factor with a size, so every channel is met."""
    step = max(x.numel() // _MOST_VALUES, 1)
    while math.gcd(step, x.numel() or 1) > 1:
        step += 1
    return x.take(torch.arange(0, x.numel(), step))


def layer_losses(program: ExportedProgram, inputs: Sequence[Any]) -> list[tuple[Origin, float]]:
    """Each quantized op of the model with its own signal-to-noise ratio, worst first."""
    run = _FloatRun(program)
    run(inputs)
    return sorted(run.losses.items(), key=lambda pair: pair[1])
