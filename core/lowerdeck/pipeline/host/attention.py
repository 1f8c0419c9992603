"""Calls ExecuTorch's `llama::` kernels for the ops that work on a cache in place."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.ir.lengths import bounds_of
from lowerdeck.ir.loops import only_if
from lowerdeck.ir.nodes import arg, aten, dtype_of, shape_of
from lowerdeck.ir.ops import FAKE_QUANTIZE_ROWS, WRITE_CACHE
from lowerdeck.ir.shapes import Shape, TensorType, same_size, type_of
from lowerdeck.ir.tracer import Tracer
from lowerdeck.pte import calls
from lowerdeck.pte.registered import load_llm_kernels


class RoundedRows(NamedTuple):
    """Floats that a kernel is to get as int8, with a range for each row."""

    values: Tensor


class _Integers(NamedTuple):
    integers: Tensor
    zero_points: Tensor
    scales: Tensor


_TYPES = (torch.int8, torch.int8, torch.float32)


class CacheCalls:
    """The kernels take [batch, time, heads, width]. Heads that come first count as the batch."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._numbers: dict[Node, Node] = {}
        self._is_one_token: dict[Any, Node] = {}

    def write(self, cache: Tensor, rows: Any, positions: Tensor, axis: int) -> Any:
        """`cache` has its `stored_type`, and the result has the model's shape."""
        load_llm_kernels()
        if isinstance(rows, RoundedRows):
            given = _in_integers(self._tracer, _time_second(rows.values, axis))
            stored = _parts(self._tracer, cache, given.integers.shape)
            for part, new in zip(stored, given, strict=True):
                self._update(part, new, positions)
            return stored
        self._update(cache, _time_second(rows, axis), positions)
        shape = (*rows.shape[:axis], cache.shape[1], *rows.shape[axis + 1 :])
        return cache.reshape(shape) if axis == 2 else cache

    def _update(self, cache: Tensor, rows: Tensor, positions: Tensor) -> None:
        nothing = TensorType((1,), cache.dtype)
        if positions.ndim:
            each = positions.reshape(1, rows.shape[1]).expand(rows.shape[:2])
            self._call(torch.ops.llama.update_cache_with_indices, (rows, cache, 0, each), nothing)
        else:
            self._call(
                torch.ops.llama.update_cache, (rows, cache, self._number(positions)), nothing
            )

    def attend(
        self, query: Any, key: Any, value: Any, start: Any, bias: Any, scale: float, axis: int
    ) -> Tensor:
        load_llm_kernels()
        if isinstance(query, RoundedRows):
            operands = [*_in_integers(self._tracer, query.values), *key, *value]
        else:
            operands = [query, _time_second(key, axis), _time_second(value, axis)]
        (batch, length, heads, _), room = operands[0].shape, operands[-1].shape[1]
        # Without a mask the kernel reads as far as the start and the query's length add up to.
        first = room - length if start is None else self._number(start)

        def as_given(*given: Tensor) -> list[Tensor]:
            return [self._attend(given, first, bias, start is not None, scale)]

        def heads_as_rows(*given: Tensor) -> list[Tensor]:
            """One token's heads that share their keys read them once, as rows of one head."""
            count = len(given) // 3
            rows = [self._reshaped(x, (batch, heads, 1, x.shape[3])) for x in given[:count]]
            earlier = self._compute(operator.sub, first, heads - 1)
            found = self._attend([*rows, *given[count:]], earlier, None, False, scale)
            return [self._reshaped(found, (*given[0].shape[:3], found.shape[3]))]

        has_groups = heads > 1 and same_size(operands[-1].shape[2], 1)
        may_be_one = length == 1 if isinstance(length, int) else bounds_of(length)[0] <= 2
        if not (has_groups and may_be_one and isinstance(first, Node)):
            return as_given(*operands)[0]
        if (key := (first, heads, str(length))) not in self._is_one_token:
            one = self._compute(operator.eq, self._tracer.unwrap(length), 1)
            is_late = self._compute(operator.ge, first, heads - 1)
            self._is_one_token[key] = self._compute(torch.sym_ite, one, is_late, False)
        return only_if(self._is_one_token[key], heads_as_rows, as_given, operands)[0]

    def _attend(
        self, given: Sequence[Tensor], first: Any, bias: Any, is_causal: bool, scale: float
    ) -> Any:
        """`given` has the query, the keys and the values, and with integers their grids too."""
        count = len(given) // 3
        args = (*given[::count], first, bias, 0.0, is_causal, scale)
        result = TensorType(type_of(given[0]).shape, torch.float32)
        if count == 1:
            return self._call(torch.ops.llama.custom_sdpa, args, result)
        grids = [x for at, x in enumerate(given) if at % count]
        return self._call(torch.ops.llama.custom_quantized_sdpa, (*args, *grids, False), result)

    def _reshaped(self, x: Tensor, shape: Shape) -> Any:
        return self._tracer.record(
            aten.view_copy.default, (x, list(shape)), {}, TensorType(tuple(shape), x.dtype)
        )

    def _compute(self, function: Any, *operands: Any) -> Node:
        """Arithmetic on numbers that are known only as the program runs."""
        editor = self._tracer.editor
        assert editor.fake_mode.shape_env is not None
        unknown = editor.fake_mode.shape_env.create_unbacked_symint()
        return editor.call(function, operands, {}, self._tracer.like, unknown)

    def _call(self, op: Any, args: tuple[Any, ...], result: TensorType) -> Any:
        return self._tracer.record(op.default, args, {}, result)

    def _number(self, value: Any) -> Any:
        if not hasattr(value, "node"):
            return int(value)
        if value.node not in self._numbers:
            self._numbers[value.node] = self._compute(aten._local_scalar_dense.default, value.node)
        return self._numbers[value.node]


def _in_integers(tracer: Tracer, x: Tensor) -> _Integers:
    ops, shape = torch.ops.quantized_decomposed, type_of(x).shape
    each = [TensorType((*shape[:-1], 1), dtype) for dtype in (torch.float64, torch.int64)]
    grid = tracer.record(ops.choose_qparams_per_token_asymmetric.default, (x, torch.int8), {}, each)
    arguments, result = (x, *grid, -128, 127, torch.int8), TensorType(shape, torch.int8)
    integers = tracer.record(ops.quantize_per_token.default, arguments, {}, result)
    scales, zero_points = (
        tracer.record(aten._to_copy.default, (x,), {"dtype": to}, TensorType(each[0].shape, to))
        for x, to in zip(grid, (torch.float32, torch.int8), strict=True)
    )
    return _Integers(integers, zero_points, scales)


def _parts(tracer: Tracer, cache: Tensor, rows: Shape) -> _Integers:
    """An int8 cache is bytes: the scales of all rows, their integers, and their zero points."""
    count, shape = math.prod(cache.shape[:3]), tuple(cache.shape[:3])
    starts = (4 * count, (4 + rows[3]) * count, 0)
    types = (
        TensorType((*shape, width), dtype)
        for width, dtype in zip((rows[3], 1, 1), _TYPES, strict=True)
    )
    return _Integers(
        *(
            tracer.record(calls.part, (cache, at), {}, x)
            for at, x in zip(starts, types, strict=True)
        )
    )


def stored_type(placeholder: Node) -> TensorType:
    """A cache is kept in the kernel's shape, since ExecuTorch copies a view that is written to."""
    shape, dtype = shape_of(placeholder), dtype_of(placeholder)
    for write in (user for user in placeholder.users if writes_to(user, placeholder)):
        shape = tuple(_kernel_shape(shape)) if arg(write, 3) == 2 else shape
        if arg(write, 1).target is FAKE_QUANTIZE_ROWS:
            return TensorType((*shape[:3], shape[3] + 5), torch.uint8)
    return TensorType(shape, dtype)


def writes_to(node: Any, cache: Node) -> bool:
    return isinstance(node, Node) and node.target is WRITE_CACHE and arg(node) is cache


def _time_second(x: Tensor, axis: int) -> Tensor:
    return x if axis == 1 else x.reshape(_kernel_shape(x.shape))


def _kernel_shape(shape: Shape) -> Shape:
    return shape[0] * shape[1], shape[2], 1, shape[3]
