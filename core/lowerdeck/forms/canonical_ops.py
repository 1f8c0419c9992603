"""Which ops a canonical graph can have, and what each of the others becomes."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from lowerdeck.errors import InputError, Refusal
from lowerdeck.forms import FORMS, KEPT
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import aten, is_composite, op_name, spell_out
from lowerdeck.ir.tracer import Tracer, from_pytorch

# Their forms only settle their arguments, or else rewrites make them.
_SETTLED = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _to_copy _upsample_bicubic2d_aa.vec
    _upsample_bilinear2d_aa.vec _upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec
    _upsample_nearest_exact3d.vec add.Tensor amax amin argmax argmin argsort avg_pool2d avg_pool3d
    batch_norm bmm cat ceil clamp clone constant_pad_nd convolution div.Tensor div.Tensor_mode
    embedding eq.Tensor expand flip floor fmod.Tensor full ge.Tensor gt.Tensor index.Tensor
    index_select le.Tensor leaky_relu linear log_softmax.int lt.Tensor matmul max_pool2d max_pool3d
    maximum mean.dim minimum mm mul.Tensor ne.Tensor permute pow.Tensor_Scalar rand randn
    remainder.Tensor reshape round select.int slice.Tensor softmax.int sub.Tensor sum.dim_IntList
    trunc upsample_bicubic2d.vec upsample_bilinear2d.vec upsample_linear1d.vec
    upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec upsample_trilinear3d.vec
    var.correction where.self
"""
_NAMED = (name.partition(".") for name in _SETTLED.split())
SETTLED = frozenset({*KEPT, *(getattr(getattr(aten, a), b or "default") for a, _, b in _NAMED)})
_SHAPES = [(2, 2, 2, 2), (2, 2), (2, 2, 2), (2, 2, 2, 2, 2), (2,)]


def is_canonical(op: OpOverload) -> bool:
    return op in SETTLED or not (op in FORMS or is_composite(op) or op._schema.is_mutable)


def require_canonical(op: Any) -> None:
    """A rule for any other op would never be called."""
    if isinstance(op, OpOverloadPacket):
        overloads = [getattr(op, name) for name in op.overloads()]
        names = [op_name(each) for each in overloads if is_canonical(each)]
        advice = f"such as {names[0]}" if names else _advice(overloads[0])
        raise InputError(f"{op} is a packet, and a rule is for one overload, {advice}")
    if isinstance(op, OpOverload) and not is_canonical(op):
        raise InputError(f"no canonical graph has {op_name(op)}, {_advice(op)}")


def _advice(op: OpOverload) -> str:
    if found := written_as(op):
        return f"so write the rule for {' and '.join(map(op_name, found))}, which it becomes"
    return "so write the rule for one of those in docs/support/canonical.md"


def written_as(op: OpOverload) -> list[Any]:
    """The canonical ops that one small call of it becomes, if such a call can be made up."""
    if op._schema.is_mutable:
        plain = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
        other = getattr(plain, op._overloadname, op)
        return (
            [] if other._schema.is_mutable else [other] * is_canonical(other) or written_as(other)
        )
    for arguments in _small_calls(op):
        with contextlib.suppress(Refusal, RuntimeError, TypeError, ValueError, IndexError):
            op(*arguments)
            return _traced(op, arguments)
    return []


def _small_calls(op: OpOverload) -> Iterator[list[Any]]:
    needed = [x.type for x in op._schema.arguments if not (x.has_default_value() or x.kwarg_only)]
    for shape, sizes in itertools.product(_SHAPES, ([1], [-1], [1, 1], [2, 2])):
        values = {"Tensor": torch.ones(shape), "List[Tensor]": [torch.ones(shape)] * 2}
        values |= {"List[int]": sizes, "int": 1, "float": 0.5, "number": 2, "bool": False}
        yield [values.get(str(each)) for each in needed]


def _traced(op: OpOverload, arguments: list[Any]) -> list[Any]:
    class Call(torch.nn.Module):
        def forward(self, *given: Any) -> Any:
            return op(*given)

    editor = Editor(torch.export.export(Call(), tuple(arguments)))
    for node in editor.graph.find_nodes(op="call_function", target=op):
        node.args, node.kwargs = spell_out(op, node.args, node.kwargs)
        _, pieces = Tracer(editor, FORMS).expand(node, FORMS.get(op) or from_pytorch(op.decompose))
        return list(dict.fromkeys(x.target for x in pieces if isinstance(x.target, OpOverload)))
    return []
