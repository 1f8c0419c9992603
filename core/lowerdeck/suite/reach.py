"""Estimates how close to PyTorch a quantized program can come, without Lowerdeck's quantizer.

The exported model runs with every tensor rounded on a grid that torchao chooses for it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Node
from torchao.quantization import quant_primitives as torchao

from lowerdeck.formats.schemes import Scheme, Weights
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.nodes import map_nested
from lowerdeck.ir.program import user_inputs
from lowerdeck.util import compare

# One run on each of these wider grids keeps a small output from being exact by luck.
_WIDENINGS = (1.0, 1.013, 1.029, 1.047)
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "einsum"}
_LAYERS = {"linear", "convolution", "conv1d", "conv2d", "conv3d", *_RECURRENT}
_TRANSPOSED = {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
_WEIGHTED = _LAYERS | _TRANSPOSED | _PRODUCTS
# These may become matrix products, whose factors are then 8-bit weights.
_RESAMPLING = ("upsample", "_upsample", "adaptive_avg_pool")


def reachable_db(
    program: ExportedProgram, inputs: Sequence[Any], schemes: Sequence[Scheme]
) -> list[float]:
    """Each output's lowest signal-to-noise ratio in a few runs. An integer output has none."""
    expected = Evaluator(program)(inputs)
    runs = [_RoundedRun(program, schemes, widening)(inputs) for widening in _WIDENINGS]
    return [
        min(compare.snr_db(run[index], exact) for run in runs) if _is_real(exact) else -math.inf
        for index, exact in enumerate(expected)
    ]


class _RoundedRun(Evaluator):
    def __init__(self, program: ExportedProgram, schemes: Sequence[Scheme], widening: float):
        super().__init__(program)
        self._schemes, self._widening = schemes, widening
        self._computed = set(user_inputs(program))

    def run_node(self, node: Node) -> Any:
        if self._computed.intersection(node.all_input_nodes):
            self._computed.add(node)
        if node not in self._computed or node.op == "output":
            return super().run_node(node)
        op = node.target
        if not isinstance(op, OpOverload) or op.is_view:
            value = super().run_node(node)
            return self._activation(value) if node.op == "placeholder" else value
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: self._operand(op, n))
        result = op(*args, **kwargs)
        if op.__name__.startswith(_RESAMPLING) and self._schemes[0].activations:
            result = self._rounded(result, 8, result.shape) if _is_real(result) else result
        if op._schema.is_mutable and _is_real(result):
            return result.copy_(self._activation(result))
        return map_nested(self._activation, result)

    def _operand(self, op: OpOverload, source: Node) -> Any:
        value, name = self.env[source], op.overloadpacket.__name__
        if not _is_real(value):
            return value
        if name == "embedding" and source not in self._computed:
            # It may be stored as a weight, or as the values that come out of it.
            return self._activation(self._weight(value))
        if name not in _WEIGHTED:
            return value if source in self._computed else self._activation(value)
        if source in self._computed:
            return self._rounded(value, 8, value.shape) if self._schemes[0].dynamic else value
        if value.ndim < 2:
            return value
        if name in _LAYERS:
            return self._weight(value)
        return self._weight(value.transpose(0, 1)).transpose(0, 1)

    def _activation(self, value: Any) -> Any:
        scheme = self._schemes[0]
        if not _is_real(value):
            return value
        if kind := scheme.activations:
            value = self._rounded(value, torch.iinfo(kind.dtype).bits, value.shape, kind.symmetric)
        return value.half().to(value.dtype) if scheme.half else value

    def _weight(self, value: Tensor) -> Tensor:
        """`value` has its output channels first. The first format that fits its shape is used."""
        for weights in filter(None, (scheme.weights for scheme in self._schemes)):
            if block := _block(weights, value.shape):
                # torchao takes a block of one weight for the whole tensor, so each is given twice.
                twice = torch.stack([value, value], -1)
                return self._rounded(twice, weights.bits, (*block, 2), symmetric=True)[..., 0]
        return value

    def _rounded(self, x: Tensor, bits: int, block: Sequence[int], symmetric: bool = False) -> Any:
        """Infinities and NaNs pass through, and do not count towards the range."""
        finite, block = x.float().nan_to_num(0, 0, 0).contiguous(), tuple(block)
        grid = (torch.int32, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        mapping = torchao.MappingType.SYMMETRIC if symmetric else torchao.MappingType.ASYMMETRIC
        scale, zero = torchao.choose_qparams_affine(finite * self._widening, mapping, block, *grid)
        steps = torchao.quantize_affine(finite, block, scale, zero, *grid)
        rounded = torchao.dequantize_affine(steps, block, scale, zero, *grid)
        # Writing into a copy keeps the strides, which later views depend on.
        return x.clone().copy_(torch.where(x.isfinite(), rounded, x))


def _block(weights: Weights, shape: Sequence[int]) -> Sequence[int] | None:
    """The shape of the weights that share one scale."""
    if weights.granularity == "block":
        return None if shape[1] % weights.block_size else (1, weights.block_size, *shape[2:])
    return shape if weights.granularity == "tensor" else (1, *shape[1:])


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0
