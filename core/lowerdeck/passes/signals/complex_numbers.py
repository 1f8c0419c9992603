"""Carries each complex value as two real ones, since no target and few host kernels take it.

A value that has been taken apart stands in the graph as `complex(real, imaginary)`. Its readers
look through that node, which is left only where a complex value is returned.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from lowerdeck.errors import Refusal, require
from lowerdeck.forms import FORMS
from lowerdeck.forms.spectra import LONGEST_MATRIX
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, dtype_of, is_tensor, map_nested
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.shapes import squarest
from lowerdeck.ir.tracer import Tracer, emit, is_constant
from lowerdeck.ir.treatments import suggest_precision, treatment_of
from lowerdeck.passes.signals.transforms import keep_transforms_precise

_TRANSFORMS = (aten._fft_r2c.default, aten._fft_c2r.default, aten._fft_c2c.default)
_LONGEST_PRIME = 4096


@dataclass
class Pair:
    real: Tensor
    imag: Tensor | None  # None where it is known to be zero, which saves half of the work

    @property
    def full_imag(self) -> Tensor:
        return torch.zeros_like(self.real) if self.imag is None else self.imag

    def map(self, function: Callable[[Tensor], Tensor]) -> "Pair":
        return Pair(function(self.real), None if self.imag is None else function(self.imag))

    def times(self, other: "Pair", product: Any = torch.mul) -> "Pair":
        if self.imag is None:
            return other.map(lambda part: product(self.real, part))
        if other.imag is None:
            return self.map(lambda part: product(part, other.real))
        return Pair(
            product(self.real, other.real) - product(self.imag, other.imag),
            product(self.real, other.imag) + product(self.imag, other.real),
        )

    def conjugate(self) -> "Pair":
        return Pair(self.real, None if self.imag is None else -self.imag)

    def power(self) -> Tensor:
        """Its squared magnitude."""
        square = self.real * self.real
        return square if self.imag is None else square + self.imag * self.imag


def split_complex_values(editor: Editor, precision: str | None = None) -> None:
    """Spectra span more than 8 bits hold, so ops that make or read one get `precision`."""
    tracer, spectral = Tracer(editor, FORMS), set[Any]()
    for node in [n for n in editor.graph.nodes if n.op == "call_function" and _touches_complex(n)]:
        origin = origin_of(node)
        sources = {origin_of(s) for s in node.all_input_nodes if _is_complex(s)}
        if node.target in _TRANSFORMS or "stft" in origin.op or sources & spectral:
            spectral.add(origin)
            suggest_precision(node, precision)
        if node.target in _ON_PAIRS and not _suits_the_host(node):
            _take_apart(tracer, node)
    editor.remove_dead_code()
    if precision and spectral:
        keep_transforms_precise(editor, precision)


def _take_apart(tracer: Tracer, node: Node) -> None:
    def on_pairs(*args: Any, **kwargs: Any) -> Any:
        result = _ON_PAIRS[node.target](
            *map_nested(functools.partial(_as_pair, tracer), args), **kwargs
        )
        if not isinstance(result, Pair):
            return result
        return emit(aten.complex.default, *torch.broadcast_tensors(result.real, result.full_imag))

    try:
        result, _ = tracer.expand(node, on_pairs)
    except Refusal as refusal:
        node.meta["not_canonical"] = str(refusal)
        return
    is_root = node.target is aten.abs.default and result.target is aten.sqrt.default
    tracer.editor.replace(node, result)
    for user in list(result.users) if is_root else ():
        if user.target is aten.mul.Tensor and user.args[:2] == (result, result):
            suggest_precision(user, treatment_of(result).precision)
            tracer.editor.replace(user, arg(result))


def _is_complex(node: Node) -> bool:
    return is_tensor(node) and dtype_of(node).is_complex


def _touches_complex(node: Node) -> bool:
    return any(map(_is_complex, (node, *node.all_input_nodes)))


def _suits_the_host(node: Node) -> bool:
    """Taking apart a complex input, or a transform that is only returned, would gain nothing."""
    if node.target is aten._fft_r2c.default:
        return all(user.op == "output" for user in node.users)
    return node.target is aten.view_as_real.default and arg(node).target is not aten.complex.default


def _as_pair(tracer: Tracer, value: Any) -> Any:
    if not (isinstance(value, Tensor) and value.is_complex()):
        return value
    if is_constant(value):
        parts = torch.view_as_real(value.resolve_conj()).movedim(-1, 0).contiguous().unbind()
    elif value.node.target is aten.complex.default:  # type: ignore[attr-defined]
        parts = tuple(map(tracer.wrap, value.node.args))  # type: ignore[attr-defined]
    else:
        parts = emit(aten.view_as_real.default, value).unbind(-1)
    return Pair(parts[0], None if is_constant(parts[1]) and not parts[1].any() else parts[1])


def _pair(value: Any) -> Pair:
    return value if isinstance(value, Pair) else Pair(value, None)


def _each_part(op: Any) -> Callable[..., Pair]:
    return lambda z, *rest, **options: z.map(lambda part: op(part, *rest, **options))


def _both_parts(op: Any) -> Callable[..., Pair]:
    def apply(*args: Any) -> Pair:
        def pick(part: Callable[[Pair], Tensor]) -> Any:
            return map_nested(lambda z: part(z) if isinstance(z, Pair) else z, args)

        return Pair(op(*pick(lambda z: z.real)), op(*pick(lambda z: z.full_imag)))

    return apply


def _padded(z: Pair, amounts: Any, value: Any) -> Pair:
    require(value == 0, "it pads complex values with something other than zero")
    return z.map(lambda part: F.pad(part, amounts))


def _converted(z: Any, dtype: torch.dtype) -> Any:
    real = _pair(z).map(lambda part: part.to(dtype.to_real()))
    if dtype == torch.bool:
        return real.real | real.full_imag
    return real if dtype.is_complex else real.real


def _quotient(a: Pair, b: Pair) -> Pair:
    if b.imag is None:
        return a.map(lambda part: part / b.real)
    power = b.power()
    return a.times(b.conjugate()).map(lambda part: part / power)


def _polar(length: Tensor, angle: Tensor) -> Pair:
    return Pair(length * angle.cos(), length * angle.sin())


def _linear(x: Pair, weight: Pair, bias: Pair | None) -> Pair:
    y = x.times(weight, F.linear)
    return y if bias is None else _both_parts(torch.add)(y, bias)


def _roots(rows: int, columns: int, points: int, like: Tensor, sign: int, scale: Any = 1) -> Pair:
    """The matrix of exp(sign * 2 pi i * row * column / points), times `scale`."""
    turns = (torch.arange(rows)[:, None] * torch.arange(columns) % points).double() / points
    angles = sign * 2 * math.pi * turns
    return Pair(*((wave(angles) * scale).to(like.dtype) for wave in (torch.cos, torch.sin)))


def _along_last(z: Pair, points: int, count: int, sign: int, scale: Any) -> Pair:
    """The first `count` values of a transform of `points`, of which `z` has the first.

    `scale` is a number, or a column with a factor for each input.
    """
    given, (short, long) = z.real.shape[-1], squarest(points)
    if points <= LONGEST_MATRIX or short == 1:
        require(points <= _LONGEST_PRIME, f"{points} is a prime, and too many points for a matrix")
        return z.times(_roots(given, count, points, z.real, sign, scale), torch.matmul)
    # Cooley and Tukey's split: down the columns, a turn for each value, and along the rows.
    factors = torch.as_tensor(scale, dtype=z.real.dtype).flatten()
    z = z.map(lambda x: F.pad(x * factors, (0, points - given)).unflatten(-1, (short, long)).mT)
    z = _along_last(z, short, short, sign, 1).times(_roots(long, short, points, z.real, sign))
    z = _along_last(z.map(lambda x: x.mT), long, long, sign, 1)
    return z.map(lambda x: x.mT.flatten(-2)[..., :count])


def _along(z: Pair, dim: int, norm: int, sign: int, points: Any = None, count: Any = None) -> Pair:
    """With `points`, `z` is half of a real signal's spectrum, so most of its values count twice."""
    given = z.real.shape[dim]
    require(isinstance(given, int) and isinstance(points, int | None), "its length is dynamic")
    scale: Any = (points or given) ** (-norm / 2)
    if points:
        bins = torch.arange(given)[:, None]
        scale = torch.where((bins == 0) | (2 * bins == points), 1.0, 2.0).double() * scale
    points = points or given
    z = _along_last(z.map(lambda x: x.movedim(dim, -1)), points, count or points, sign, scale)
    return z.map(lambda x: x.movedim(-1, dim))


def _complex_transform(z: Pair, dims: Sequence[int], norm: int, forward: bool) -> Pair:
    return functools.reduce(lambda z, dim: _along(z, dim, norm, -1 if forward else 1), dims, z)


def _real_transform(x: Tensor, dims: Sequence[int], norm: int, onesided: bool) -> Pair:
    count = x.shape[dims[-1]] // 2 + 1 if onesided else None
    return _complex_transform(
        _along(_pair(x), dims[-1], norm, -1, count=count), dims[:-1], norm, True
    )


def _inverse_real_transform(z: Pair, dims: Sequence[int], norm: int, points: int) -> Tensor:
    return _along(_complex_transform(z, dims[:-1], norm, False), dims[-1], norm, 1, points).real


_LINEAR_IN_FIRST = (
    *(*MOVEMENT, aten.select.int, aten.index_select.default, aten.index.Tensor, aten.flip.default),
    *(aten.roll.default, aten.repeat.default, aten.unfold.default, aten.gather.default),
    *(aten.sum.dim_IntList, aten.mean.dim, aten.cumsum.default, aten.neg.default),
    *(aten.embedding.default, aten.diagonal.default),
)
_LINEAR_IN_ALL = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.cat.default, aten.where.self),
    *(aten.slice_scatter.default, aten.select_scatter.default, aten.index_put.default),
)
_ON_PAIRS: dict[Any, Callable[..., Any]] = {
    **{op: _each_part(op) for op in _LINEAR_IN_FIRST},
    **{op: _both_parts(op) for op in _LINEAR_IN_ALL},
    aten.view_as_complex.default: lambda x: Pair(*x.unbind(-1)),
    aten.view_as_real.default: lambda z: torch.stack([z.real, z.full_imag], -1),
    aten.polar.default: _polar,
    aten._to_copy.default: _converted,
    aten.constant_pad_nd.default: _padded,
    aten._conj.default: Pair.conjugate,
    aten._conj_physical.default: Pair.conjugate,
    aten.mul.Tensor: Pair.times,
    aten.div.Tensor: _quotient,
    aten.matmul.default: lambda a, b: a.times(b, torch.matmul),
    aten.linear.default: _linear,
    aten.abs.default: lambda z: z.power().sqrt(),
    aten.angle.default: lambda z: torch.atan2(z.full_imag, z.real),
    aten.exp.default: lambda z: _polar(z.real.exp(), z.full_imag),
    aten.log.default: lambda z: Pair(z.power().log() / 2, torch.atan2(z.full_imag, z.real)),
    aten._fft_r2c.default: _real_transform,
    aten._fft_c2c.default: _complex_transform,
    aten._fft_c2r.default: _inverse_real_transform,
}
