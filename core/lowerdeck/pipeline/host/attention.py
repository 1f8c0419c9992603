"""Calls ExecuTorch's `llama::` kernels for the ops that work on a cache in place."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.ir.nodes import arg, aten, shape_of
from lowerdeck.ir.ops import WRITE_CACHE
from lowerdeck.ir.shapes import Shape, TensorType, type_of
from lowerdeck.ir.tracer import Tracer
from lowerdeck.pte.registered import load_llm_kernels


class CacheCalls:
    """The kernels take [batch, time, heads, width]. Heads that come first count as the batch."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._numbers: dict[Node, Node] = {}

    def write(self, cache: Tensor, rows: Tensor, positions: Tensor, axis: int) -> Tensor:
        """`cache` has its `stored_shape`, and the result has the model's."""
        load_llm_kernels()
        shape = (*rows.shape[:axis], cache.shape[1], *rows.shape[axis + 1 :])
        rows, nothing = _time_second(rows, axis), TensorType((1,), cache.dtype)
        args: tuple[Any, ...] = (rows, cache)
        if positions.ndim:
            each = positions.reshape(1, rows.shape[1]).expand(rows.shape[:2])
            self._call(torch.ops.llama.update_cache_with_indices, (*args, 0, each), nothing)
        else:
            self._call(torch.ops.llama.update_cache, (*args, self._number(positions)), nothing)
        return cache.reshape(shape) if axis == 2 else cache

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        start: Any,
        bias: Any,
        scale: float,
        axis: int,
    ) -> Tensor:
        load_llm_kernels()
        key, value = _time_second(key, axis), _time_second(value, axis)
        # Without a mask the kernel reads as far as the start and the query's length add up to.
        first = key.shape[1] - query.shape[1] if start is None else self._number(start)
        args = (query, key, value, first, bias, 0.0, start is not None, scale)
        return self._call(torch.ops.llama.custom_sdpa, args, type_of(query))

    def _call(self, op: Any, args: tuple[Any, ...], result: TensorType) -> Any:
        return self._tracer.record(op.default, args, {}, result)

    def _number(self, value: Any) -> Any:
        if not hasattr(value, "node"):
            return int(value)
        if value.node not in self._numbers:
            editor = self._tracer.editor
            assert editor.fake_mode.shape_env is not None
            unknown = editor.fake_mode.shape_env.create_unbacked_symint()
            read = aten._local_scalar_dense.default
            self._numbers[value.node] = editor.call(
                read, (value.node,), {}, self._tracer.like, unknown
            )
        return self._numbers[value.node]


def stored_shape(placeholder: Node) -> Shape:
    """A cache is kept in the kernel's shape, since ExecuTorch copies a view that is written to."""
    axes = [arg(user, 3) for user in placeholder.users if writes_to(user, placeholder)]
    return _kernel_shape(shape_of(placeholder)) if axes == [2] else shape_of(placeholder)


def writes_to(node: Any, cache: Node) -> bool:
    return isinstance(node, Node) and node.target is WRITE_CACHE and arg(node) is cache


def _time_second(x: Tensor, axis: int) -> Tensor:
    return x if axis == 1 else x.reshape(_kernel_shape(x.shape))


def _kernel_shape(shape: Shape) -> Shape:
    return shape[0] * shape[1], shape[2], 1, shape[3]
