"""Every patch that we make to PyTorch or torchvision, each with its reason.

None outlasts its `with` block, and none has a public interface that would do instead.
"""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes import shape_prop
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode

from lowerdeck.errors import InputError
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.opsets import NMS, RECURRENT

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@contextlib.contextmanager
def exportable() -> Iterator[None]:
    """Meanwhile, recurrent layers export with any length, and `batched_nms` with any count."""
    with contextlib.ExitStack() as stack:
        for op in RECURRENT:
            # PyTorch finds these ops' shapes by unrolling them, and looks in both tables for how.
            stack.callback(op._dispatch_cache.clear)
            shapes = _not_unrolled(op)
            places: Any = (op.py_kernels, _COMPOSITE), (decomposition_table, op)
            for table, key in places:
                stack.callback(table.__setitem__, key, table[key])
                table[key] = shapes
            op._dispatch_cache.clear()
        # Export fails deep inside a packed sequence, with an error that does not name it.
        stack.enter_context(_replaced(rnn, "_packed_sequence_init", _refuse_packing))
        stack.enter_context(_one_nms_for_all_classes())
        stack.enter_context(_layouts_unguarded())
        yield


@contextlib.contextmanager
def _layouts_unguarded() -> Iterator[None]:
    """PyTorch would guard on sizes only to choose a CPU kernel, or to note a layout."""
    choose, ask = "_select_conv_backend", "is_contiguous_for_memory_format_or_false"
    with (
        _replaced(torch._C, choose, _without_guards(getattr(torch._C, choose))),
        _replaced(shape_prop, ask, _without_guards(getattr(shape_prop, ask))),
    ):
        yield


def _without_guards(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        environment = getattr(getattr(x, "fake_mode", None), "shape_env", None)
        with environment.suppress_guards() if environment else contextlib.nullcontext():
            return function(x, *args, **kwargs)

    return call


@contextlib.contextmanager
def answering(environment: ShapeEnv, evaluate: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, `evaluate` gets PyTorch's questions about dynamic sizes."""
    with (
        # PyTorch proves little from the sizes' bounds, and has no hook for a better prover.
        _replaced(environment, "evaluate_expr", evaluate),
        # It would print a traceback for each open question, which is only a refusal to us.
        _replaced(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
        _layouts_unguarded(),
    ):
        yield


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    is_inherited = name not in getattr(owner, "__dict__", ()) and callable(before)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if is_inherited else setattr(owner, name, before)


@contextlib.contextmanager
def detections_cut(most: int | None) -> Iterator[None]:
    """Meanwhile, `nms` gives no more than the best `most` boxes, as it does in the program."""
    with _one_nms_for_all_classes(), _Cut(most):
        yield


@contextlib.contextmanager
def _one_nms_for_all_classes() -> Iterator[None]:
    """torchvision branches on the number of boxes, which only the data decides."""
    with contextlib.ExitStack() as stack:
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            # Models hold the function itself, under names of their own.
            stack.enter_context(_replaced(boxes.batched_nms, "__code__", _batched_nms.__code__))
        yield


def _not_unrolled(op: Any) -> Any:
    """PyTorch finds the result's shape by running each step, which fixes their number."""
    unrolled = op.py_kernels[_COMPOSITE]

    def shapes(x: Tensor, initial: Any, params: Any, *options: Any) -> Any:
        *_, bidirectional, batch_first = options
        if isinstance(x.shape[int(batch_first)], int):
            return unrolled(x, initial, params, *options)
        state = initial if op is aten.lstm.input else [initial]
        width = state[0].shape[-1] * (1 + bidirectional)
        return x.new_empty(*x.shape[:2], width), *map(torch.empty_like, state)

    return shapes


def _refuse_packing(*_: Any) -> None:
    raise InputError(
        "a packed sequence cannot be exported. Give the layer the padded batch, and read each "
        "sequence's last step as output[torch.arange(batch), lengths - 1] (with batch_first=True). "
        "For a bidirectional layer, run one sequence at a time, with a dynamic length."
    )


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Moves the classes apart, as torchvision does for few boxes. For many it loops over them.

    This runs with the globals of torchvision's module.
    """
    corners = torch.cat([boxes.flatten(), boxes.new_zeros(1)])
    offsets = idxs.to(boxes.dtype) * (corners.max() - corners.min() + 1)
    return torch.ops.torchvision.nms(boxes + offsets[:, None], scores, iou_threshold)


class _Cut(TorchFunctionMode):
    def __init__(self, most: int | None) -> None:
        self._most = most

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        is_nms = isinstance(op, OpOverload | OpOverloadPacket) and getattr(op, "default", op) == NMS
        return result[: self._most] if is_nms else result
