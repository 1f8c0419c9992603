"""Spares ExecuTorch's emitter work that changes nothing, which counts in a graph of many calls."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import xxhash
from executorch.exir import tensor
from executorch.exir._serialize import _program
from executorch.exir.emit import _emitter
from executorch.exir.pass_base import ExportPass
from executorch.exir.passes import replace_view_copy_with_view_pass as views
from executorch.exir.passes import spec_prop_pass
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from lowerdeck.ir.lengths import from_data
from lowerdeck.ir.nodes import map_nested

_sort_strides = tensor.dim_order_from_stride
_make_views, _may_be_view = views.ReplaceViewCopyWithViewPass.call, views.is_copy_to_view_safe


@contextlib.contextmanager
def taking_shortcuts() -> Iterator[None]:
    with (
        mock.patch.object(spec_prop_pass, "ExportPass", lambda: _retraced_if_needed),
        mock.patch.object(tensor, "dim_order_from_stride", _dim_order),
        mock.patch.object(views, "dim_order_from_stride", _dim_order),
        mock.patch.object(views.ReplaceViewCopyWithViewPass, "call", _views_in_linear_time),
        mock.patch.object(views, "pytree", SimpleNamespace(tree_map=map_nested)),
        # A view is checked against its base when it is made, and again on every read of it.
        mock.patch.object(views._ViewSpec, "_run_guards", lambda spec: None),
        # It hashes each constant and blob, only to store equal ones once.
        mock.patch.object(_emitter, "hashlib", SimpleNamespace(sha256=xxhash.xxh3_128)),
        mock.patch.object(_program, "copy", SimpleNamespace(deepcopy=_copy_to_write)),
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


def _views_in_linear_time(step: Any, module: GraphModule) -> PassResult:
    """For each reshape, ExecuTorch searches the whole graph for writes to either side of it."""
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    unwritten = {node for graph in graphs for node in _unwritten_reshapes(graph)}
    for node in unwritten:
        node.meta.pop("spec", None)  # It would search for the writes that share this, too.
    with mock.patch.object(
        views, "is_copy_to_view_safe", lambda node: node in unwritten or _may_be_view(node)
    ):
        return _make_views(step, module)


def _unwritten_reshapes(graph: Graph) -> list[Node]:
    """Those that are not returned, and whose memory nothing would write if all were views."""
    reshapes = list(filter(views._is_view_copy, graph.nodes))
    aliasing = frozenset({views._VIEW_OP, *(node.target for node in reshapes)})
    root = functools.partial(views._alias_root, aliasing_ops=aliasing, roots={})
    written = {root(each) for node in graph.nodes for each in views._mutated_inputs(node)}
    inner = (node for node in reshapes if all(user.op != "output" for user in node.users))
    return [node for node in inner if root(node) not in written]


def _copy_to_write(program: Any, memo: dict[int, Any]) -> Any:
    """Writing a file moves the program's data, and changes none of its values or instructions."""
    kept = (each for plan in program.execution_plan for each in (plan.values, plan.chains))
    return copy.deepcopy(program, memo | {id(each): each for each in kept})


def _dim_order(strides: Any, sizes: Any = None) -> Any:
    if _is_fixed(strides) and all(strides) and list(strides) == sorted(strides, reverse=True):
        return tuple(range(len(strides)))
    # It cannot sort strides that may be zero, and every such tensor is row-major.
    return tuple(range(len(strides))) if from_data(strides) else _sort_strides(strides, sizes)
