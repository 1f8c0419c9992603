"""Which ops the host can run, and the kernel calls that each becomes."""

import math
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node

from lowerdeck.errors import Refusal
from lowerdeck.execute.own_kernels import is_users_kernel
from lowerdeck.formats.encodings import Encoding
from lowerdeck.forms.elementwise import cast
from lowerdeck.ir import ops
from lowerdeck.ir.nodes import aten, find_op, op_name
from lowerdeck.ir.opsets import SIZE_ASSERTIONS
from lowerdeck.ir.regions import MARKERS
from lowerdeck.ir.shapes import TensorType, is_static, same_shape, type_of
from lowerdeck.ir.tracer import Function, current_tracer, emit, emit_typed, result_of, unfolded
from lowerdeck.pipeline.host.faults import faults_of
from lowerdeck.pte import calls, kernel_of
from lowerdeck.pte.registered import CACHE_KERNELS

_decomposed = torch.ops.quantized_decomposed


class Host:
    """The processor beside the target. `kernels` holds names such as "aten::add.out".

    `check` raises `Refusal` for a node whose kernel is there, but cannot take its operands.
    """

    # Whether lowering may give it work that the model does not have, such as a cast.
    takes_new_ops = True

    def __init__(
        self,
        kernels: Container[str],
        check: Callable[[Node], None] = lambda node: None,
        takes_own_kernels: bool = False,
    ) -> None:
        """With `takes_own_kernels`, users are trusted to link the kernels of their own ops."""
        self._kernels, self._check, self._takes_own = kernels, check, takes_own_kernels

    def __contains__(self, kernel: object) -> bool:
        return kernel in self._kernels or (self._takes_own and is_users_kernel(str(kernel)))

    @property
    def reads_channels_last(self) -> bool:
        """Without this kernel, a program takes all of its inputs contiguous."""
        return calls.ROW_MAJOR_KERNEL in self._kernels

    @property
    def works_on_caches(self) -> bool:
        return all(kernel in self._kernels for kernel in CACHE_KERNELS)

    @property
    def dequantizes(self) -> bool:
        return kernel_of(_decomposed.dequantize_per_tensor.default) in self._kernels

    def refusal(self, node: Node) -> str | None:
        op = node.target
        if op in MARKERS or op in SIZE_ASSERTIONS or op in (ops.AS_STORED, ops.PIXELS):
            return None
        if op in (ops.ATTEND, ops.WRITE_CACHE) and self.works_on_caches:
            return None
        needed = _NEEDS.get(op) or [copying(op)]
        names = [kernel_of(kernel) for kernel in needed]
        if not all(name is not None and name in self for name in names):
            return f"the runtime has no kernel for {op_name(op)}"
        if fault := next(faults_of(node), None):
            return f"the runtime's {op_name(op)} {fault.text}"
        try:
            self._check(node)
        except Refusal as refusal:
            return str(refusal)
        return None


_NEEDS: dict[Any, list[OpOverload]] = {}


class _Forms(dict):
    """Tracer forms under which every op becomes kernel calls."""

    def get(self, op: Any, default: Any = None) -> Function:
        return self[op] if op in self else lambda *args, **kwargs: _kernel(op, *args, **kwargs)


HOST_FORMS = _Forms()


def _kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Kernels copy where PyTorch makes a view, and take no number in a tensor's place."""
    tensors = [a for a in args if isinstance(a, Tensor)]
    operands = [
        cast(value, torch.result_type(tensors[0], 0 * value) if tensors else torch.float32)
        if isinstance(formal.type, torch.TensorType) and isinstance(value, int | float)
        else value
        for formal, value in zip(op._schema.arguments, args, strict=False)
    ]
    return emit(copying(op), *operands, **kwargs)


def has_number_for_tensor(node: Node) -> bool:
    pairs = zip(node.target._schema.arguments, node.args, strict=False)  # type: ignore[union-attr]
    return any(
        isinstance(x.type, torch.TensorType) and isinstance(given, int | float)
        for x, given in pairs
    )


def copying(op: Any) -> Any:
    if not (isinstance(op, OpOverload) and op.is_view):
        return op
    return find_op(op.namespace, f"{op.overloadpacket.__name__}_copy", op._overloadname) or op


def _host_form(op: OpOverload, *needs: OpOverload) -> Any:
    def register(function: Function) -> Function:
        HOST_FORMS[op], _NEEDS[op] = function, list(needs)
        return function

    return register


@_host_form(aten.reshape.default, aten.view_copy.default)
def _reshape(x: Tensor, shape: list[Any]) -> Tensor:
    if is_static(x.shape) or any(isinstance(size, int) and size < 0 for size in shape):
        return emit(aten.view_copy.default, x, shape)
    # PyTorch's own rule would ask whether a dynamic size is 1.
    return emit_typed(TensorType(tuple(shape), x.dtype), aten.view_copy.default, x, shape)


@_host_form(aten.linear.default, aten.addmm.default, aten.mm.default)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    columns = weight.permute(1, 0)
    y = torch.mm(rows, columns) if bias is None else torch.addmm(bias, rows, columns)
    return y if x.ndim == 2 else y.reshape(*x.shape[:-1], weight.shape[0])


@_host_form(aten.matmul.default, aten.bmm.default, aten.mm.default, aten.expand_copy.default)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim == 2:
        return torch.mm(a, b)
    shape = result_of(aten.matmul.default, a, b).shape

    def stacked(x: Tensor) -> Tensor:
        full = (*shape[:-2], *x.shape[-2:])
        x = x if same_shape(x.shape, full) else x.expand(full)
        return x.reshape(math.prod(shape[:-2]), *x.shape[-2:])

    return torch.bmm(stacked(a), stacked(b)).reshape(shape)


@_host_form(aten.layer_norm.default, aten.native_layer_norm.default)
def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float, *_: Any) -> Tensor:
    return torch.native_layer_norm(x, shape, weight, bias, eps)[0]


@_host_form(aten.group_norm.default, aten.native_group_norm.default)
def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> Tensor:
    sizes = (x.shape[0], x.shape[1], math.prod(x.shape[2:]))
    return torch.native_group_norm(x, weight, bias, *sizes, groups, eps)[0]


@_host_form(aten.softmax.int, aten._softmax.default)
def _softmax(x: Tensor, dim: int, dtype: None) -> Tensor:
    return aten._softmax.default(x, dim, False)


@_host_form(aten.log_softmax.int, aten._log_softmax.default)
def _log_softmax(x: Tensor, dim: int, dtype: None) -> Tensor:
    return aten._log_softmax.default(x, dim, False)


@_host_form(aten.max_pool2d.default, aten.max_pool2d_with_indices.default)
def _max_pool(x: Tensor, *options: Any) -> Tensor:
    return aten.max_pool2d_with_indices.default(x, *options)[0]


def as_stored(x: Tensor) -> Tensor:
    copy = current_tracer().record(calls.row_major, (x,), {}, type_of(x))
    return copy.permute(ops.TO_CHANNELS_LAST)


def quantize(x: Tensor, encoding: Encoding) -> Tensor:
    return emit(_decomposed.quantize_per_tensor.default, x, *_parameters(encoding))


def dequantize(x: Tensor, encoding: Encoding) -> Tensor:
    return emit(_decomposed.dequantize_per_tensor.default, unfolded(x), *_parameters(encoding))


def dequantize_constant(data: Tensor, scale: Tensor, zero_point: int, bits: int) -> Tensor:
    """The file keeps the integers, and a kernel makes floats of them on each run."""
    if scale.numel() == 1:
        return dequantize(data, Encoding(data.dtype, scale.item(), zero_point))
    info = torch.iinfo(data.dtype)
    if (
        scale.numel() in scale.shape
        and scale.numel() == data.shape[axis := scale.shape.index(scale.numel())]
    ):
        options = (scale.reshape(-1), torch.zeros(scale.numel(), dtype=torch.int64), axis)
        per_channel = _decomposed.dequantize_per_channel.default
        return emit(per_channel, unfolded(data), *options, info.min, info.max, data.dtype)
    blocks, per_block = ops.in_blocks(data, scale.shape)
    return (cast(unfolded(blocks), torch.float32) * scale.reshape(per_block)).reshape(data.shape)


def _parameters(encoding: Encoding) -> tuple[Any, ...]:
    info = torch.iinfo(encoding.dtype)
    return encoding.scale, encoding.zero_point, info.min, info.max, encoding.dtype


HOST_FORMS[ops.AS_STORED] = as_stored
HOST_FORMS[ops.PIXELS] = lambda x, zero_point: x
