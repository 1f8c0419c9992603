"""Turns data, as a DataLoader or a file has it, into calls that a model takes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.errors import InputError
from lowerdeck.execute.input_names import bind, named_values
from lowerdeck.ir.buckets import method_of
from lowerdeck.ir.program import user_inputs
from lowerdeck.ir.shapes import example_size
from lowerdeck.ir.signature import flatten_inputs, size_range, split_arguments


def calls_in(program: ExportedProgram, batch: Any) -> Iterator[list[Any]]:
    """The checked, flat inputs of each call that one batch makes, without its labels."""
    nodes = user_inputs(program)
    names = [node.name for node in nodes]
    values = inputs_among(batch, names)
    if isinstance(batch, Mapping) and bind(named_values(batch), names).matched < len(names):
        yield flatten_inputs(program, *split_arguments(batch))
    elif len(values) > len(nodes):
        raise InputError(
            f"expected {len(nodes)} inputs ({', '.join(names)}), but got {len(values)}: "
            "if the others are labels, leave them out, as in `[x for x, label in loader]`"
        )
    else:
        for call in cut(values, nodes) if len(values) == len(nodes) else [values]:
            yield flatten_inputs(program, call, {})


def choose_bucket(programs: Mapping[str, ExportedProgram], method: str, batch: Any) -> str:
    """The name of the one of a method's programs that is for this batch's sizes."""
    names = [name for name in programs if method in (name, method_of(name))]
    for name in names:
        with contextlib.suppress(InputError):
            if len(names) == 1 or len(list(calls_in(programs[name], batch))) == 1:
                return name
    for name in reversed(names):
        with contextlib.suppress(InputError):
            list(calls_in(programs[name], batch))
            return name
    shapes = [list(x.shape) for _, x in named_values(batch) if isinstance(x, Tensor)]
    raise InputError(
        f"inputs of sizes {', '.join(map(str, shapes))} fit none of {', '.join(names)}"
    )


def inputs_among(content: Any, names: Sequence[str], in_file: bool = False) -> list[Any]:
    """A nest's values, by name if it has the inputs' names, and without labels."""
    parts = content if isinstance(content, list | tuple) else ()
    if parts and isinstance(parts[0], Mapping):  # as in ({"ids": ..., "mask": ...}, label)
        given = named_values(parts[0]) + named_values(parts[1:])
    else:
        given = named_values(content)
    # A file's numbers and strings do not count: the model's were fixed at export.
    given = [each for each in given if isinstance(each[1], Tensor) or not in_file]
    bound = bind(given, names)
    if bound.matched < len(names):
        return without_labels([value for _, value in given], len(names))
    if in_file and len(names) == 1:  # Its other arrays may be more batches.
        return without_labels(bound.values, 1)
    return bound.values[: len(names)]


def without_labels(values: list[Any], count: int) -> list[Any]:
    """What follows `count` inputs is labels, if it differs from each in rank or kind of number."""

    def kinds(some: list[Any]) -> set[tuple[int, bool]]:
        return {(x.ndim, x.is_floating_point()) for x in some if isinstance(x, Tensor)}

    return values if kinds(values[:count]) & kinds(values[count:]) else values[:count]


def cut(values: Sequence[Any], inputs: Sequence[Node]) -> Iterator[Sequence[Any]]:
    """A tensor may be one batch, a stack of batches, any number of samples, or one bare sample."""
    columns = {
        at: _pieces(value, wanted)
        for at, (value, node) in enumerate(zip(values, inputs, strict=True))
        if isinstance(value, Tensor) and isinstance(wanted := node.meta.get("val"), Tensor)
    }
    counts = {len(column) for column in columns.values()} or {1}
    if len(counts) > 1:
        raise InputError("its arrays hold different numbers of samples")
    for piece in range(counts.pop()):
        yield [columns[at][piece] if at in columns else value for at, value in enumerate(values)]


def _pieces(array: Tensor, wanted: Tensor) -> Sequence[Tensor]:
    if array.is_floating_point() and wanted.is_floating_point():
        array = array.to(wanted.dtype)
    if not array.numel():
        return [array]
    if array.ndim == wanted.ndim + 1:
        return array.unbind()
    if array.ndim == wanted.ndim - 1 and example_size(wanted.shape[0]) == 1:
        return [array[None]]
    if not array.ndim or array.ndim != wanted.ndim or not _samples_fit(array, wanted):
        return [array]
    samples, size = len(array), example_size(wanted.shape[0])
    if isinstance(wanted.shape[0], torch.SymInt) and samples <= size_range(wanted.shape[0])[1]:
        return [array]
    # A short batch is filled up with samples that are used twice.
    if samples < size:
        return [array[torch.arange(size) % samples]]
    starts = [min(at, samples - size) for at in range(0, samples, size)]
    return [array[at : at + size] for at in starts]


def _samples_fit(array: Tensor, wanted: Tensor) -> bool:
    """An array that cutting cannot help stays whole, so that the error shows its own shape."""
    pairs = zip(array.shape[1:], wanted.shape[1:], strict=True)
    return all(isinstance(size, torch.SymInt) or given == size for given, size in pairs)
