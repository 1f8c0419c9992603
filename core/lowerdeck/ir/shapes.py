"""Shapes, static or symbolic, and the `meta["val"]` of new nodes."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from lowerdeck.ir.nodes import frozen, leaves, map_nested

Size = Any  # an int, or a torch.SymInt for a dynamic dimension
Shape = Sequence[Size]

_CPU, _META = torch.device("cpu"), torch.device("meta")
_CACHE_LIMIT = 20_000


class TensorType(NamedTuple):
    shape: tuple[Size, ...]
    dtype: torch.dtype


def is_static(shape: Shape) -> bool:
    return all(isinstance(size, int) for size in shape)


def same_size(a: Size, b: Size) -> bool:
    """Whether two sizes are equal for every input. Asking adds no guard."""
    return statically_known_true(a == b)


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def settled(size: Size) -> Size:
    """A symbolic size that can only have one value, as that int."""
    if isinstance(size, torch.SymInt) and size.node.expr.is_number:
        return int(size.node.expr)
    return size


def example_size(size: Size) -> int:
    """The size that the example inputs gave, or 2 where it depends on their data."""
    return size if isinstance(size, int) else size.node.hint or 2


def example_numel(shape: Shape) -> int:
    return math.prod(map(example_size, shape))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def fake_mode_of(graph: Graph) -> FakeTensorMode:
    for node in graph.nodes:
        for value in leaves(node.meta.get("val")):
            if isinstance(value, FakeTensor):
                return value.fake_mode
    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


def make_fake(
    mode: FakeTensorMode, shape: Shape, dtype: torch.dtype, strides: Shape | None = None
) -> torch.Tensor:
    """A fake tensor. The static case skips the fake mode's dispatch, which costs far more."""
    if not is_static(shape):
        with _disable_current_modes(), mode, enable_python_dispatcher():
            if strides is None:
                return torch.empty(shape, dtype=dtype)
            return torch.empty_strided(shape, strides, dtype=dtype)
    with torch._C._DisableTorchDispatch():
        empty = torch.empty(shape, dtype=dtype, device=_META)
        if strides is not None:
            empty = torch.empty_strided(shape, strides, dtype=dtype, device=_META)
    return FakeTensor(mode, empty, _CPU)


def make_val(mode: FakeTensorMode, result: Any) -> Any:
    """The `meta["val"]` for what `infer` returned."""
    if isinstance(result, TensorType):
        return make_fake(mode, *result)
    if isinstance(result, list | tuple):
        return [make_val(mode, item) for item in result]
    return result


def type_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return TensorType(tuple(map(settled, value.shape)), value.dtype)
    return value


_inferred: dict[Any, Any] = {}


def infer(mode: FakeTensorMode, op: Any, args: Any, kwargs: Any) -> Any:
    """The `TensorType`s that `op` returns. Only the shapes and dtypes of its operands are read."""
    flat = [type_of(leaf) for leaf in leaves((args, kwargs))]
    dynamic = any(
        not is_static(leaf.shape)
        if isinstance(leaf, TensorType)
        else isinstance(leaf, torch.types.py_sym_types)
        for leaf in flat
    )
    if not dynamic:
        key = (op, frozen(map_nested(type_of, (args, kwargs))))
        if key in _inferred:
            return _inferred[key]
        # An op whose shape depends on data has no meta kernel; the fake mode knows those. It also
        # knows an empty batch, on which the meta kernels of the resizes raise a TypeError.
        with contextlib.suppress(NotImplementedError, RuntimeError, TypeError):
            meta_args, meta_kwargs = map_nested(_on_meta, (args, kwargs))
            if any(argument.name == "device" for argument in op._schema.arguments[len(args) :]):
                meta_kwargs["device"] = _META
            if len(_inferred) > _CACHE_LIMIT:
                _inferred.clear()
            _inferred[key] = map_nested(type_of, op(*meta_args, **meta_kwargs))
            return _inferred[key]
    fake_args, fake_kwargs = map_nested(
        lambda v: make_fake(mode, v.shape, v.dtype) if isinstance(v, torch.Tensor) else v,
        (args, kwargs),
    )
    with mode, enable_python_dispatcher():
        return map_nested(type_of, op(*fake_args, **fake_kwargs))


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty(tuple(map(settled, value.shape)), dtype=value.dtype, device=_META)
    return value


def squarest(count: int) -> tuple[int, int]:
    """Rows as an image. NPUs work on blocks of pixels, which one row would leave half empty."""
    height = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)
    return height, count // height
