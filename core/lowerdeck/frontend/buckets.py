"""Exports a method for each of the sizes that `buckets` lists."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.errors import InputError
from lowerdeck.execute.batches import inputs_among
from lowerdeck.frontend.dims import Axes, dims_of, root_of
from lowerdeck.frontend.export import arguments_of, export, module_of, shapes_of
from lowerdeck.ir.buckets import BUCKETS, Sizes, bucket_name, resized
from lowerdeck.ir.guards import dynamic_sizes
from lowerdeck.ir.nodes import shape_of
from lowerdeck.ir.program import user_inputs
from lowerdeck.ir.signature import size_range
from lowerdeck.util.replay import replayable

_MOST_BUCKETS = 128


class Bucketed:
    """A model whose dynamic axes have names, with the sizes that are listed for those."""

    def __init__(
        self,
        model: Any,
        inputs: Any,
        keywords: Any,
        shapes: Any,
        buckets: Mapping[str, Sequence[int]],
    ) -> None:
        if isinstance(model, ExportedProgram):
            given = inputs is not None or keywords is not None
            self._arguments = arguments_of(inputs, keywords) if given else model.example_inputs
            if self._arguments is None:
                raise InputError("buckets needs example inputs, and the program has none")
            snapshot, shapes = module_of(model), shapes_of(model)
            self._source: Any = snapshot or model
            args, kwargs = self._arguments
            self._axes = dims_of(snapshot.module, args, kwargs, shapes) if snapshot else {}
            self._axes = self._axes or _axes_of(model, list(buckets))
        else:
            self._source, self._arguments = model, arguments_of(inputs, keywords)
            self._axes = dims_of(model, *self._arguments, shapes)
        roots = {
            root_of(dim).__name__: root_of(dim)
            for dim in self._axes.values()
            if isinstance(dim, Dim)
        }
        self.listed = {name: sorted(set(sizes)) for name, sizes in buckets.items() if name in roots}
        for name, sizes in self.listed.items():
            if not roots[name].min <= sizes[0] <= sizes[-1] <= roots[name].max:
                bounds = f"from {roots[name].min} to {roots[name].max}"
                raise InputError(f"buckets: {name} goes {bounds}, which leaves out some of {sizes}")
        if (count := math.prod(map(len, self.listed.values()))) > _MOST_BUCKETS:
            raise InputError(f"buckets makes {count:,} sizes, and the limit is {_MOST_BUCKETS}")
        values = itertools.product(*self.listed.values())
        self._buckets = [dict(zip(self.listed, each, strict=True)) for each in values]

    def each_size(self, method: str) -> Iterator[tuple[str, ExportedProgram, list[Sizes]]]:
        for dims in self._buckets:
            sizes = self._sizes(dims)
            left = {at: dim for at, dim in self._axes.items() if at not in sizes}
            yield bucket_name(method, dims), self._exported(sizes, left), [sizes]

    def all_sizes(self, method: str) -> Iterator[tuple[str, ExportedProgram, list[Sizes]]]:
        """One dynamic program, which is guarded against the sizes that are not listed."""
        every = list(map(self._sizes, self._buckets))
        spans = {at: sorted(sizes[at] for sizes in every) for at in every[0]}
        left = {
            at: dim
            for at, dim in self._axes.items()
            if at not in spans or spans[at][0] < spans[at][-1]
        }
        program = self._exported(every[-1], left)
        tests = (
            " and ".join(
                f"L['flat_args'][{at}].size()[{axis}] == {n}" for (at, axis), n in x.items()
            )
            for x in every
        )
        program._guards_code = [*program._guards_code, " or ".join(tests)]
        nodes = user_inputs(program)
        sizes = {at: shape_of(nodes[at[0]])[at[1]] for at in spans}
        program.graph_module.meta[BUCKETS] = [
            {size.node.expr: each[at] for at, size in sizes.items() if not isinstance(size, int)}
            for each in every
        ]
        yield method, program, every

    def _sizes(self, dims: Mapping[str, int]) -> Sizes:
        named = ((at, dim) for at, dim in self._axes.items() if isinstance(dim, Dim))
        return {
            at: getattr(dim, "fn", int)(dims[name])
            for at, dim in named
            if (name := root_of(dim).__name__) in dims
        }

    def _exported(self, sizes: Sizes, dynamic: Axes) -> ExportedProgram:
        flat, structure = pytree.tree_flatten(self._arguments)
        flat = [x.clone() if torch.is_tensor(x) else x for x in resized(flat, sizes)]
        shapes = torch.export.ShapesCollection()
        for position in {position for position, _ in dynamic}:
            shapes[flat[position]] = {
                axis: x for (at, axis), x in dynamic.items() if at == position
            }
        source, (args, kwargs) = self._source, pytree.tree_unflatten(flat, structure)
        if isinstance(source, ExportedProgram):
            source = source.module(check_guards=False)
        with contextlib.nullcontext(source) if callable(source) else source.in_place() as module:
            return export(module, args, kwargs, shapes if dynamic else None)


def _axes_of(program: ExportedProgram, names: Sequence[str]) -> Axes:
    """A program keeps no names of `Dim`s. An axis is "INPUT.AXIS", and a lone one has any name."""
    nodes, sizes = user_inputs(program), [x for x in dynamic_sizes(program) if x[1] is not None]
    symbols = dict.fromkeys(size for *_, size in sizes)
    called = {size: f"{nodes[at].name}.{axis}" for at, axis, size in sizes}
    called |= {
        size: name for at, axis, size in sizes if (name := f"{nodes[at].name}.{axis}") in names
    }
    called |= dict(zip(symbols, names, strict=True)) if len(symbols) == len(names) == 1 else {}
    dims: dict[Any, Any] = {}
    for at, axis, size in sizes:
        if size not in dims:
            low, high = size_range(shape_of(nodes[at])[axis or 0])
            dims[size] = Dim(
                "size", min=int(low) if low > 2 else 1, max=int(high) if high.is_Integer else None
            )
            dims[size].__name__ = called[size]
    return {(at, axis or 0): dims[size] for at, axis, size in sizes}


@dataclass(frozen=True)
class ResizedBatches:
    """Calibration data, with each batch cut or continued to the nearest of some sizes."""

    batches: Iterable[Any]
    program: ExportedProgram
    sizes: Sequence[Sizes]

    @classmethod
    def of(cls, batches: Any, program: ExportedProgram, sizes: Sequence[Sizes]) -> Any:
        is_data = isinstance(batches, Iterable) and not isinstance(batches, str | torch.Tensor)
        return cls(replayable(batches), program, sizes) if is_data and sizes else batches

    def __iter__(self) -> Iterator[Any]:
        nodes = user_inputs(self.program)
        for batch in self.batches:
            flat = inputs_among(batch, [node.name for node in nodes])
            ranks = ((flat[at], nodes[at]) for at, _ in self.sizes[0])
            if len(flat) != len(nodes) or any(
                getattr(x, "ndim", 0) < len(shape_of(n)) for x, n in ranks
            ):
                yield batch  # Calibration says what is wrong with it.
                continue
            # A stack of batches has one more axis before the others.
            shifted = [
                {
                    (at, axis + flat[at].ndim - len(shape_of(nodes[at]))): n
                    for (at, axis), n in x.items()
                }
                for x in self.sizes
            ]
            nearest = min(
                shifted,
                key=lambda x: sum(abs(flat[at].shape[axis] - n) for (at, axis), n in x.items()),
            )
            yield tuple(resized(flat, nearest))
