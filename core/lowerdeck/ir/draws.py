"""Random ops, written with the two that ExecuTorch has kernels for: `rand` and `randn`.

The runtime's generator cannot be seeded. So that a program which draws can still be compared with
PyTorch, both are run with their draws *pinned* to one fixed sequence.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten, spell_out

GENERATORS = (aten.rand.default, aten.randn.default)
# Each function takes its op's arguments, and draws through `torch.rand` or `torch.randn`.
DRAWS: dict[Any, Callable[..., Tensor]] = {}
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def _draws(*ops: Any) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        DRAWS.update(dict.fromkeys(ops, function))
        return function

    return register


def _drawn_as(dtype: torch.dtype | None) -> torch.dtype:
    require(not (dtype and dtype.is_complex), "the host draws no complex numbers")
    return torch.float64 if dtype is torch.float64 else torch.float32


def _unit(shape: Sequence[Any], dtype: torch.dtype | None = None) -> Tensor:
    """Uniform numbers strictly between 0 and 1, so that their logarithms are finite."""
    gap = torch.finfo(_drawn_as(dtype)).eps / 2
    return torch.rand(shape, dtype=_drawn_as(dtype)).clamp(gap, 1 - gap)


@_draws(aten.rand_like.default)
def rand_like(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    dtype = dtype or x.dtype
    return _unit(x.shape, dtype).clamp(max=1 - torch.finfo(dtype).eps / 2).to(dtype)


@_draws(aten.randn_like.default)
def randn_like(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.randn(x.shape, dtype=_drawn_as(dtype or x.dtype)).to(dtype or x.dtype)


@_draws(aten.uniform.default, aten.uniform_.default)
def uniform(x: Tensor, low: float, high: float, **_: Any) -> Tensor:
    return (_unit(x.shape, x.dtype) * (high - low) + low).to(x.dtype)


@_draws(aten.normal_functional.default, aten.normal_.default)
def normal_like(x: Tensor, mean: float, deviation: float, **_: Any) -> Tensor:
    return normal_of_shape(mean, deviation, x.shape, dtype=x.dtype)


@_draws(aten.normal.float_float)
def normal_of_shape(mean: Any, deviation: Any, shape: Any, dtype: Any = None, **_: Any) -> Tensor:
    drawn = torch.randn(shape, dtype=_drawn_as(dtype))
    return (drawn * deviation + mean).to(dtype or torch.float32)


@_draws(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def normal(mean: Any, deviation: Any, **_: Any) -> Tensor:
    shape = torch.broadcast_shapes(*(x.shape for x in (mean, deviation) if isinstance(x, Tensor)))
    return normal_of_shape(mean, deviation, shape, dtype=torch.result_type(mean, deviation))


@_draws(aten.log_normal.default, aten.log_normal_.default)
def log_normal(x: Tensor, mean: float, deviation: float, **_: Any) -> Tensor:
    return normal_of_shape(mean, deviation, x.shape, dtype=_drawn_as(x.dtype)).exp().to(x.dtype)


@_draws(aten.exponential.default, aten.exponential_.default)
def exponential(x: Tensor, rate: float, **_: Any) -> Tensor:
    return (_unit(x.shape, x.dtype).log() / -rate).to(x.dtype)


@_draws(aten.cauchy.default, aten.cauchy_.default)
def cauchy(x: Tensor, median: float, scale: float, **_: Any) -> Tensor:
    return (((_unit(x.shape, x.dtype) - 0.5) * math.pi).tan() * scale + median).to(x.dtype)


@_draws(aten.geometric.default, aten.geometric_.default)
def geometric(x: Tensor, chance: float, **_: Any) -> Tensor:
    return (_unit(x.shape, x.dtype).log() / math.log1p(-chance)).ceil().to(x.dtype)


@_draws(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
@_draws(aten.bernoulli_.float, aten.bernoulli_.Tensor)
def bernoulli(x: Tensor, chance: Any = None, **_: Any) -> Tensor:
    return (_unit(x.shape) < (x if chance is None else chance)).to(x.dtype)


@_draws(aten.randint.low)
def randint(low: Any, high: Any, shape: Any, dtype: Any = None, **_: Any) -> Tensor:
    steps = (_unit(shape, torch.float64) * (high - low)).long()
    return (steps + low).to(dtype or torch.int64)


@_draws(aten.randint.default)
def randint_from_zero(high: Any, shape: Any, **options: Any) -> Tensor:
    return randint(0, high, shape, **options)


@_draws(aten.randint_like.low_dtype, aten.randint_like.default)
def randint_like(x: Tensor, *bounds: Any, dtype: Any = None, **_: Any) -> Tensor:
    low, high = (0, *bounds)[-2:]
    return randint(low, high, x.shape, dtype or x.dtype)


@_draws(aten.randperm.default)
def randperm(count: Any, dtype: Any = None, **_: Any) -> Tensor:
    return _unit([count], torch.float64).topk(count)[1].to(dtype or torch.int64)


@_draws(aten.multinomial.default)
def multinomial(weights: Tensor, count: Any, replacement: bool, **_: Any) -> Tensor:
    """Each class waits an exponential time at its own rate, and the first to arrive are drawn."""
    if not replacement:
        return (weights / -_unit(weights.shape).log()).topk(count)[1]
    times = -_unit([*weights.shape[:-1], count, weights.shape[-1]]).log()
    return (weights.unsqueeze(-2) / times).argmax(-1)


def has_draws(program: ExportedProgram) -> bool:
    graphs = (m.graph for m in program.graph_module.modules() if isinstance(m, GraphModule))
    return any(
        node.target in DRAWS or node.target in GENERATORS for g in graphs for node in g.nodes
    )


def pinned_draw(op: Any, shape: Sequence[Any], dtype: Any = None, **_: Any) -> Tensor:
    """What stands for `rand` or `randn` in a check: evenly spread numbers of that variance."""
    steps = aten.arange.start_step(1, math.prod(shape) + 1, dtype=torch.float32) * _GOLDEN_RATIO
    unit = (steps - steps.floor()).reshape(shape)
    drawn = unit if op is aten.rand.default else (unit - 0.5) * math.sqrt(12)
    return aten._to_copy.default(drawn, dtype=dtype or torch.float32)


def pinning(program: ExportedProgram) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Makes the context in which PyTorch runs this program, or its module, with pinned draws."""
    return _Pinned if has_draws(program) else contextlib.nullcontext


class _Pinned(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in GENERATORS:
            return pinned_draw(op, *args, **kwargs or {})
        if op is torch.ops.higher_order.cond:
            with self:
                return args[1 if args[0] else 2](*args[3])
        if isinstance(op, torch._ops.HigherOrderOperator):
            args = [functools.partial(self._within, x) if callable(x) else x for x in args]
        if op not in DRAWS:
            return op(*args, **kwargs or {})
        with self:
            args, kwargs = spell_out(op, args, kwargs or {})
            drawn = DRAWS[op](*args, **kwargs)
        return args[0].copy_(drawn) if op._schema.is_mutable else drawn

    def _within(self, body: Callable[..., Any], *operands: Any) -> Any:
        with self:
            return body(*operands)
