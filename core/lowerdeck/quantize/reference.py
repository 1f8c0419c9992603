"""Runs a quantized graph as the float graph that it was made from."""

from typing import Any

from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.ir import ops
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.nodes import arg


class UnroundedRun(Evaluator):
    """Weights are exact, and activations pass through their quantizes."""

    def run_node(self, node: Node) -> Any:
        if node.target is ops.DEQUANTIZE_CONSTANT:
            return node.meta["exact"]
        if node.target in (*placement.CONVERSIONS, ops.FAKE_QUANTIZE_ROWS):
            return self.env[arg(node)]
        return super().run_node(node)
