"""Data movement: one reshape, one permute, one slice, and no op that does nothing."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lowerdeck.errors import Refusal, require
from lowerdeck.forms.elementwise import cast, promoted
from lowerdeck.forms.table import FORMS, form, form_each
from lowerdeck.ir import regions
from lowerdeck.ir.lengths import from_data
from lowerdeck.ir.loops import open_branch, open_loop
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import Shape, TensorType, is_static, same_shape, same_size, settled
from lowerdeck.ir.tracer import emit, emit_typed, is_constant, result_of


@form(aten.clone.default, aten.contiguous.default, aten.alias.default, aten.detach.default)
@form(aten.lift_fresh.default, aten.lift_fresh_copy.default)
def identity(x: Tensor, memory_format: Any = None) -> Tensor:
    return x


def reshape(x: Tensor, shape: Shape) -> Tensor:
    if same_shape(x.shape, shape):
        return x
    return emit_typed(TensorType(tuple(shape), x.dtype), aten.reshape.default, x, list(shape))


# The last argument of these is a list of sizes, in which -1 stands for the rest.
_INFERRING = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.reshape.default,
    aten.unflatten.int,
)


@form_each(*_INFERRING, aten.flatten.using_ints, aten.unsqueeze.default)
@form_each(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def any_reshape(op: Any, x: Tensor, *args: Any) -> Tensor:
    if op in _INFERRING and {-1, 0} <= {n for n in args[-1] if isinstance(n, int)}:
        raise Refusal("it has no elements to infer a size from")
    # Working out a view's strides would ask whether a dynamic size is 1.
    if op is aten.unflatten.int and _is_spelt_out(args[1]) and not is_static(x.shape):
        dim = args[0] % x.ndim
        return reshape(x, [*x.shape[:dim], *args[1], *x.shape[dim + 1 :]])
    if (
        op in (aten.view.default, aten.reshape.default)
        and _is_spelt_out(args[0])
        and not is_static(x.shape)
    ):
        return reshape(x, args[0])
    return reshape(x, result_of(op, x, *args).shape)


def _is_spelt_out(sizes: Shape) -> bool:
    return not any(isinstance(size, int) and size == -1 for size in sizes)


@form(aten.permute.default)
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    order = [dim % x.ndim for dim in dims]
    if order == sorted(order):
        return x
    shape = tuple(x.shape[dim] for dim in order)
    return emit_typed(TensorType(shape, x.dtype), aten.permute.default, x, order)


@form(aten.transpose.int)
def transpose(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(x, order)


FORMS[aten.t.default] = lambda x: transpose(x, 0, -1)


@form(aten.slice.Tensor)
def slice_(x: Tensor, dim: int, start: Any, end: Any, step: int = 1) -> Tensor:
    dim %= x.ndim
    size = x.shape[dim]
    start, end = (0 if start is None else start), (sys.maxsize if end is None else end)
    if all(isinstance(value, int) for value in (size, start, end, step)):
        picked = range(size)[start:end:step]
        if len(picked) == size:
            return x
        start, end = picked.start, (picked[-1] + 1 if picked else picked.start)
        shape = (*x.shape[:dim], len(picked), *x.shape[dim + 1 :])
        step = step if len(picked) > 1 else 1
        return emit_typed(TensorType(shape, x.dtype), aten.slice.Tensor, x, dim, start, end, step)
    # PyTorch's own rule would ask whether the part is the whole, which varies with the size.
    first, last = (_place(bound, size) for bound in (start, end))
    if (
        first is not None
        and last is not None
        and step == 1
        and statically_known_true(first <= last)
    ):
        shape = (*x.shape[:dim], settled(last - first), *x.shape[dim + 1 :])
        if same_shape(shape, x.shape):
            return x
        return emit_typed(TensorType(shape, x.dtype), aten.slice.Tensor, x, dim, start, end, step)
    if same_shape(result_of(aten.slice.Tensor, x, dim, start, end, step).shape, x.shape):
        return x
    return emit(aten.slice.Tensor, x, dim, start, end, step)


def _place(bound: Any, size: Any) -> Any:
    """Where a slice's bound falls, if that can be said without knowing the size."""
    if isinstance(bound, int) and bound == sys.maxsize:
        return size
    if isinstance(bound, int) and bound > 0 and from_data(size):
        return torch.sym_min(bound, size)
    if not isinstance(bound, int) or not statically_known_true(abs(bound) <= size):
        return None
    return size + bound if bound < 0 else bound


@form(aten.select.int)
def select(x: Tensor, dim: int, index: Any) -> Tensor:
    dim %= x.ndim
    if not (isinstance(index, int) and isinstance(x.shape[dim], int)):
        return emit(aten.select.int, x, dim, index)
    index %= x.shape[dim]
    return reshape(slice_(x, dim, index, index + 1), (*x.shape[:dim], *x.shape[dim + 1 :]))


@form(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def split_with_sizes(x: Tensor, sizes: Shape, dim: int) -> list[Tensor]:
    ends = [0, *itertools.accumulate(sizes)]
    return [slice_(x, dim, start, end) for start, end in itertools.pairwise(ends)]


@form_each(aten.split.Tensor, aten.unsafe_split.Tensor, aten.chunk.default)
def split(op: Any, x: Tensor, amount: int, dim: int) -> list[Tensor]:
    return split_with_sizes(x, [part.shape[dim] for part in result_of(op, x, amount, dim)], dim)


@form(aten.unbind.int)
def unbind(x: Tensor, dim: int) -> list[Tensor]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


@form(aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    dtype = promoted(*tensors)
    # An empty vector may be joined to a tensor of any rank.
    ranked = [x for x in tensors if not same_shape(x.shape, [0])] or [tensors[0]]
    dim %= ranked[0].ndim
    parts = [cast(x, dtype) for x in ranked if not same_size(x.shape[dim], 0)]
    if len(parts) < 2:
        return parts[0] if parts else cast(ranked[0], dtype)
    shape = list(parts[0].shape)
    shape[dim] = sum(x.shape[dim] for x in parts)
    return emit_typed(TensorType(tuple(shape), dtype), aten.cat.default, parts, dim)


@form(aten.stack.default)
def stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return cat([x.unsqueeze(dim) for x in tensors], dim)


@form(aten.expand.default)
def expand(x: Tensor, shape: Shape, implicit: bool = False) -> Tensor:
    result = result_of(aten.expand.default, x, shape)
    x = reshape(x, [1] * (len(shape) - x.ndim) + list(x.shape))
    if same_shape(x.shape, result.shape):
        return x
    return emit_typed(result, aten.expand.default, x, list(result.shape))


@form(aten.flip.default)
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    moved = sorted(dim % x.ndim for dim in dims if x.ndim and not same_size(x.shape[dim], 1))
    return emit(aten.flip.default, x, moved) if moved else x


def pad_pairs(rank: int, pad: Shape) -> list[tuple[Any, Any]]:
    """PyTorch's padding list, which starts at the last dimension, as one pair per dimension."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (rank - len(pairs)) + pairs[::-1]


def pad_list(pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
    return [amount for pair in reversed(pairs) for amount in pair]


@form(aten.constant_pad_nd.default)
def constant_pad(x: Tensor, pad: Shape, value: Any) -> Tensor:
    if not all(isinstance(amount, int) for amount in pad):
        return emit(aten.constant_pad_nd.default, x, pad, value)
    pairs = pad_pairs(x.ndim, pad)
    for dim, (before, after) in enumerate(pairs):
        if before < 0 or after < 0:
            x = slice_(x, dim, max(-before, 0), after if after < 0 else None)
    pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if not any(map(any, pairs)):
        return x
    value = value if x.is_floating_point() else int(value)
    return emit(aten.constant_pad_nd.default, x, pad_list(pairs), value)


@form(aten.pad.default)
def pad(x: Tensor, amounts: Shape, mode: str, value: float | None) -> Tensor:
    if mode == "constant":
        return constant_pad(x, amounts, value or 0)
    if mode != "circular":
        return aten.pad.default.decompose(x, amounts, mode, value)
    for dim, (before, after) in enumerate(pad_pairs(x.ndim, amounts)):
        x = slice_(x, dim, max(-before, 0), after if after < 0 else None)
        head = [slice_(x, dim, -before, None)] if before > 0 else []
        tail = [slice_(x, dim, 0, after)] if after > 0 else []
        x = cat([*head, x, *tail], dim)
    return x


@form(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return emit(aten.index_select.default, x, dim % x.ndim, index.reshape(-1)) if x.ndim else x


@form(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    given = [(dim, item) for dim, item in enumerate(indices) if item is not None]
    dim, only = given[0]
    if len(given) > 1 or not is_constant(only) or not isinstance(x.shape[dim], int):
        return emit(aten.index.Tensor, x, list(indices))
    if only.dtype in (torch.bool, torch.uint8):
        return emit(aten.index.Tensor, x, list(indices))
    picked = index_select(x, dim, only % x.shape[dim])
    return reshape(picked, (*x.shape[:dim], *only.shape, *x.shape[dim + 1 :]))


@form(aten.embedding.default)
def embedding(table: Tensor, indices: Tensor, *training_options: Any) -> Tensor:
    return emit(aten.embedding.default, table, indices)


@form(aten.sym_size.int)
def size(x: Tensor, dim: int) -> Any:
    return x.shape[dim]


@form(aten.sym_numel.default)
def numel(x: Tensor) -> Any:
    return x.numel()


@form(torch.ops.higher_order.wrap_with_set_grad_enabled)
def without_grad_mode(enabled: bool, body: torch.fx.GraphModule, *args: Any) -> Any:
    return body(*args)


@form(torch.ops.higher_order.wrap_with_autocast)
def without_autocast(
    device: str, dtype: Any, enabled: bool, cache: Any, body: Any, *args: Any
) -> Any:
    require(not enabled or device != "cpu", "autocast regions are not supported")
    return body(*args)


@form(aten._linalg_check_errors.default)
@form(aten._assert_tensor_metadata.default, aten._assert_async.default, aten._assert_async.msg)
def dropped_assertion(*args: Any, **kwargs: Any) -> None:
    """ExecuTorch has no kernels for these, and drops them too."""


form(regions.branch)(open_branch)
form(regions.loop)(open_loop)
