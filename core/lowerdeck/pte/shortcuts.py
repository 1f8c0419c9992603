"""Spares ExecuTorch's emitter work that changes nothing, which counts in a graph of many calls."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from executorch.exir import tensor
from executorch.exir.pass_base import ExportPass
from executorch.exir.passes import replace_view_copy_with_view_pass, spec_prop_pass
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from lowerdeck.ir.lengths import from_data

_sort_strides = tensor.dim_order_from_stride
_sort_fixed_strides = functools.lru_cache(1024)(_sort_strides)


@contextlib.contextmanager
def taking_shortcuts() -> Iterator[None]:
    with (
        mock.patch.object(spec_prop_pass, "ExportPass", lambda: _retraced_if_needed),
        mock.patch.object(tensor, "dim_order_from_stride", _dim_order),
        mock.patch.object(replace_view_copy_with_view_pass, "dim_order_from_stride", _dim_order),
    ):
        yield


def _retraced_if_needed(module: GraphModule) -> Any:
    """ExecuTorch traces the graph again to learn each result's type, which ours have already."""
    if not all(node.op == "output" or _has_plain_type(node) for node in module.graph.nodes):
        return ExportPass()(module)
    for node in module.graph.nodes:
        node.meta.setdefault("tensor_meta", None)  # It is handed on, and never looked into.
    return PassResult(module, False)


def _has_plain_type(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and _is_fixed(value.shape) and value.is_contiguous()


def _is_fixed(sizes: Any) -> bool:
    return all(type(size) is int for size in sizes)


def _dim_order(strides: Any, sizes: Any = None) -> Any:
    if _is_fixed(strides) and _is_fixed(sizes or ()):
        return _sort_fixed_strides(tuple(strides), None if sizes is None else tuple(sizes))
    # It cannot sort strides that may be zero, and every such tensor is row-major.
    return tuple(range(len(strides))) if from_data(strides) else _sort_strides(strides, sizes)
