"""Keeps apart the neighbouring operators that Vela 5.2 merges into a wrong command stream.

A fence is a copy that Vela cannot see through: a max pool over one pixel, or an operator with zero.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from lowerdeck_arm.tosa import PROPAGATE_NAN, Call, Tensor, scalar

_MAX_STRIDE, _MAX_DILATION = 3, 2
_CONVOLUTIONS = ("CONV2D", "DEPTHWISE_CONV2D")
_REDUCTIONS = ("REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL", "ARGMAX")
_JOINS = ("CONCAT", "PAD")
# Vela merges these into the operator before them.
_MERGED = ("RESHAPE", "RESCALE")
_BINARY = ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM")
# The U85 runs up to this many of these in one chain, besides the first operator.
_CHAINED, _LONGEST_CHAIN = (*_BINARY, "ABS", "NEGATE", "CLAMP", "SELECT", "CAST"), 3
Producers = Mapping[Tensor | tuple[int, ...], Call]


def fenced(calls: Sequence[Call], shares_table_ram: bool, u55: bool) -> list[Call]:
    producers: Producers = {call.result: call for call in calls}
    reshapes = [call for call in calls if call.kind == "RESHAPE"]
    reshaped = {x for call in reshapes for x in (call.operands[0], call.result)}
    confused = {found.result for call in calls if (found := _reads_twin(call, producers))}
    result: list[Call] = []
    for call in calls:
        if sliced := _slice_in_another_rank(call, producers):
            result += _sliced_as(call.result, sliced)
            continue
        operands = list(call.operands)
        misplaces_table = shares_table_ram and _joins_transpose(call, producers)
        misplaces_table |= not u55 and _joins_table(call, producers)
        if misplaces_table or _misreads_slice(call, producers) or call.result in confused:
            result += _copy(_source(call))
            operands[0] = result[-1].result
        for index, operand in enumerate(operands if call.kind in _JOINS else ()):
            if isinstance(operand, Tensor) and _cannot_write_a_part(operand, producers, u55):
                result += _copy(operand)
                operands[index] = result[-1].result
        # Vela takes a selection's operands in whichever of their shapes it saw last.
        for index, operand in enumerate(operands if call.kind == "SELECT" else ()):
            if isinstance(operand, Tensor) and operand in reshaped:
                result.append(_or_zero(operand))
                operands[index] = result[-1].result
        call = dataclasses.replace(call, operands=operands)
        is_from_one_value = call.kind in _BINARY and _source(call).size == 1 < call.result.size
        result += _at_rank_4(call) if is_from_one_value and call.result.rank > 4 else [call]
    return result


def _at_rank_4(call: Call) -> list[Call]:
    """At a higher rank, Vela gets it wrong when the first operand is a single value."""

    def flat(x: Tensor) -> Tensor:
        return Tensor((math.prod(x.shape[:-3]), *x.shape[-3:]), x.dtype, x.encoding)

    pairs = [(x, flat(x)) for x in call.operands[:2] if isinstance(x, Tensor)]
    operands, result = [*(y for _, y in pairs), *call.operands[2:]], flat(call.result)
    return [
        *(Call("RESHAPE", [x, y.shape], y) for x, y in pairs),
        dataclasses.replace(call, operands=operands, result=result),
        Call("RESHAPE", [result, call.result.shape], call.result),
    ]


def _slice_in_another_rank(call: Call, producers: Producers) -> Call | None:
    """Vela reads through a reshape that only adds or drops leading ones. If a slice of rank 5 or
    more is behind it, as when q, k and v are split, it reads the wrong values."""
    source = _producer(call, producers, "RESHAPE") if call.kind == "RESHAPE" else None
    if source is None or source.kind != "SLICE" or source.result.rank <= 4:
        return None
    if call.result.rank == 4 and call.result.shape[0] == 1:
        return None  # One image is read correctly, and sooner as it is.
    shorter, longer = sorted((source.result.shape, call.result.shape), key=len)
    return source if shorter and shorter != longer and longer[-len(shorter) :] == shorter else None


def _sliced_as(result: Tensor, call: Call) -> list[Call]:
    """The same slice, taken at the rank of `result`."""
    x, starts, inner = _source(call), call.operands[1], result.rank - 1
    assert isinstance(starts, tuple)
    shape, starts = (1,) * result.rank + x.shape, (0,) * result.rank + starts
    outer = len(shape) - inner
    first = int(np.ravel_multi_index(starts[:outer], shape[:outer]))
    whole = Tensor((math.prod(shape[:outer]), *shape[outer:]), x.dtype, x.encoding)
    return [
        Call("RESHAPE", [x, whole.shape], whole),
        Call("SLICE", [whole, (first, *starts[outer:]), result.shape], result),
    ]


def _source(call: Call) -> Tensor:
    assert isinstance(call.operands[0], Tensor)
    return call.operands[0]


def _misreads_slice(call: Call, producers: Producers) -> bool:
    """Vela splits a window that the NPU lacks into ones that it has. If it has folded a slice
    into the window first, the parts lose their padding, or start in the wrong place."""
    source = _producer(call, producers, "RESHAPE", "PAD")
    if source is None or source.kind != "SLICE":
        return False
    if call.kind in _CONVOLUTIONS:
        padding, strides, dilations, *_ = call.attributes
    elif call.kind == "MAX_POOL2D":
        (_, strides, padding, _), dilations = call.attributes, [1]
    elif call.kind == "MATMUL":
        return _source(call).shape[0] > 1
    else:
        return call.kind in _REDUCTIONS
    image = _source(call)
    is_split = (
        _multiplies_depth(call) or max(strides) > _MAX_STRIDE or max(dilations) > _MAX_DILATION
    )
    # Vela folds padding into a convolution too.
    behind = _producer(call, producers, "RESHAPE")
    is_padded = padding[0] or padding[2] or (behind and behind.kind == "PAD")
    batch_matters = image.shape[0] > 1 and (is_padded or max(dilations) > 1)
    return bool(is_split or batch_matters)


def _cannot_write_a_part(x: Tensor, producers: Producers, u55: bool) -> bool:
    """Vela has an operator write straight into its part of a concatenated or padded tensor.

    One that it then replaces by several, or gives another shape, loses the place of that part.
    """
    source = producers.get(x)
    if source and source.kind in _MERGED:
        source = _producer(source, producers, *_MERGED)
    if source is None:
        return False
    return (
        _multiplies_depth(source) or source.kind in _REDUCTIONS or (u55 and source.kind == "MATMUL")
    )


def _multiplies_depth(call: Call) -> bool:
    return call.kind == "DEPTHWISE_CONV2D" and call.result.shape[3] > _source(call).shape[3]


def _reads_twin(call: Call, producers: Producers) -> Call | None:
    """For an operator on one tensor in two shapes, as in `x + x.T` of a row, Vela reads both in
    one. This gives the call to fence: the operator, or the rescale that Vela merges into it."""
    first, second = call.operands[:2] if call.kind in _BINARY else (None, None)
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return None
    if first.shape == second.shape or _root(first, producers) is not _root(second, producers):
        return None
    source = _producer(call, producers, "RESHAPE")
    return source if source and source.kind == "RESCALE" else call


def _root(x: Tensor, producers: Producers) -> Tensor:
    while x in producers and producers[x].kind in ("RESHAPE", "RESCALE"):
        x = _source(producers[x])
    return x


def _joins_transpose(call: Call, producers: Producers) -> bool:
    """When a transpose applies a table, Vela leaves no RAM for it, and loads it past the end.

    Vela makes transposes of its own, for a depth multiplier and a maximum along the channels.
    """
    source = _producer(call, producers, "RESHAPE", "RESCALE") if call.kind == "TABLE" else None
    return bool(
        source and (_multiplies_depth(source) or source.kind in ("TRANSPOSE", "REDUCE_MAX"))
    )


def _joins_table(call: Call, producers: Producers) -> bool:
    """Vela loads all of a chain's tables before it starts, and one of 16 bits fills their RAM."""
    waiting = [(producers.get(_source(call)), _LONGEST_CHAIN)] if call.kind == "TABLE" else []
    while waiting:
        source, room = waiting.pop()
        if source is None or room < 0:
            continue
        if source.kind == "TABLE" and torch.int16 in (_source(source).dtype, _source(call).dtype):
            return True
        if source.kind in (*_CHAINED, "RESCALE", "RESHAPE"):
            left = room - (source.kind in _CHAINED)
            waiting += [(producers.get(x), left) for x in source.operands if isinstance(x, Tensor)]
    return False


def _producer(call: Call, producers: Producers, *passed_over: str) -> Call | None:
    source = producers.get(call.operands[0])
    if source and source.kind in passed_over:
        return _producer(source, producers, *passed_over)
    return source


def _or_zero(x: Tensor) -> Call:
    kind = "LOGICAL_OR" if x.dtype == torch.bool else "BITWISE_OR"
    return Call(kind, [x, scalar(0, x.dtype, x.rank)], Tensor(x.shape, x.dtype, x.encoding))


def _copy(x: Tensor) -> list[Call]:
    if x.dtype == torch.bool:
        return [_or_zero(x)]
    if x.dtype == torch.int32:
        return [Call("ADD", [x, scalar(0, x.dtype, x.rank)], Tensor(x.shape, x.dtype, x.encoding))]
    *outer, width, depth = (1, 1, *x.shape)
    shape = x.shape if x.rank == 4 else (1, math.prod(outer), width, depth)
    image, pooled, copy = (Tensor(s, x.dtype, x.encoding) for s in (shape, shape, x.shape))
    window = ([1, 1], [1, 1], [0, 0, 0, 0], PROPAGATE_NAN)
    if shape == x.shape:
        return [Call("MAX_POOL2D", [x], copy, window)]
    return [
        Call("RESHAPE", [x, shape], image),
        Call("MAX_POOL2D", [image], pooled, window),
        Call("RESHAPE", [pooled, x.shape], copy),
    ]
