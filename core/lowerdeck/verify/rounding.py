"""Shows how far rounding alone can move a program's results, by rounding at random in PyTorch."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.formats.half import HALF_MAX
from lowerdeck.ir import ops
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.nodes import arg, aten, map_nested
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.util.compare import local_level

RUNS = 16
# Each is a few times what one op really errs by, so that a right device stays within these runs.
_FP32, _FP16, _BF16 = 1e-5, 3e-3, 2e-2
_STEPS = {1: 0.75, 2: 16.0}  # by an integer's bytes: 16-bit kernels use tables, which are coarser
_SMALLEST_HALF = 2.0**-14

_EXACT = {
    *(*MOVEMENT, *placement.CONVERSIONS, *placement.ATTACHED, ops.AS_STORED, operator.getitem),
    ops.WRITE_CACHE,
    *(aten.cat.default, aten.clone.default, aten.flip.default, aten.constant_pad_nd.default),
    *(aten.index_select.default, aten.index.Tensor, aten.gather.default, aten.embedding.default),
    *(aten.index_put.default, aten.where.self, aten.clamp.default, aten._to_copy.default),
    *(aten.maximum.default, aten.minimum.default, aten.amax.default, aten.amin.default),
    *(aten.max_pool2d.default, aten.topk.default, aten.abs.default, aten.neg.default),
    *(aten.floor.default, aten.ceil.default, aten.round.default, aten.trunc.default),
    *(aten.sign.default, aten.div.Tensor_mode),
}
# These err in proportion to their result. Others also err by a share of their result's neighbours.
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


class RandomRounding(Evaluator):
    """Runs come in pairs with opposite errors, so a value at a boundary falls on both sides."""

    def __init__(self, program: ExportedProgram, run: int) -> None:
        super().__init__(program)
        self._dice, self._sign = torch.Generator().manual_seed(run // 2), (-1) ** run

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        if node.op != "call_function" or ops.plain_op(node.target) in _EXACT:
            return value
        return map_nested(lambda x: self._result(node, x) if _is_float(x) else x, value)

    def fetch_args_kwargs_from_env(self, node: Node) -> tuple[Any, Any]:
        args, kwargs = super().fetch_args_kwargs_from_env(node)
        if node.target is ops.FAKE_QUANTIZE:
            return (self._dithered(args[0], arg(node, 1), arg(node, 3).itemsize), *args[1:]), kwargs
        if node.target is ops.FAKE_QUANTIZE_ROWS:
            span = args[0].amax(-1, True).clamp(min=0) - args[0].amin(-1, True).clamp(max=0)
            return (self._dithered(args[0], span / 255, 1),), kwargs
        if placement.is_half(node) and node.target not in MOVEMENT:
            return map_nested(lambda x: self._as_half(x) if _is_float(x) else x, args), kwargs
        return args, kwargs

    def _noise(self, like: Tensor) -> Tensor:
        return (torch.rand(like.shape, generator=self._dice) * 2 - 1) * self._sign

    def _dithered(self, x: Any, step: Any, itemsize: int) -> Tensor:
        return (x + self._noise(x) * (x != 0) * step * _STEPS[itemsize]).to(x.dtype)

    def _as_half(self, x: Tensor) -> Tensor:
        """What fp16 holds exactly stays as it is, so a tie in the inputs is still a tie."""
        moved = (x * (1 + self._noise(x) * _FP16 / 4)).to(x.dtype)
        return _overflowed(torch.where(x.half().to(x.dtype) == x, x, moved))

    def _result(self, node: Node, x: Tensor) -> Tensor:
        half = placement.is_half(node) or x.dtype == torch.float16
        share = _BF16 if x.dtype == torch.bfloat16 else _FP16 if half else _FP32
        size = x.float().abs().nan_to_num(0, 0, 0)
        if node.target in _ARITHMETIC:
            size = size * (size != size.round()) + size * (size > 2048)
        elif torch.Tag.pointwise in getattr(node.target, "tags", ()):
            size = size + local_level(size).clamp(max=1)
        else:
            size = size + local_level(size)
        error = size * share + (size > 0) * _SMALLEST_HALF * half
        moved = (x + self._noise(x) * error).to(x.dtype)
        return _overflowed(moved) if half else moved


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _overflowed(x: Tensor) -> Tensor:
    return torch.where(x.abs() > HALF_MAX, x * torch.inf, x)
