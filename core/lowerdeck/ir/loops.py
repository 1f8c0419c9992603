"""Conditions and loops for rewrites and passes. Each function is traced once, as a region."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowerdeck.ir import regions
from lowerdeck.ir.shapes import TensorType, type_of
from lowerdeck.ir.tracer import Traced, current_tracer

Step = Callable[..., Sequence[Tensor]]
TOKEN = TensorType((), torch.bool)


def open_branch(test: Any, taken_if: bool, operands: Sequence[Any], is_skipped: bool) -> list[Any]:
    """The token, and the operands as the branch has them. Constants stay constants."""
    passed = [x for x in operands if isinstance(x, Traced)]
    arguments, types = (test, taken_if, passed, is_skipped), [TOKEN, *map(type_of, passed)]
    token, *inside = current_tracer().record(regions.branch, arguments, {}, types)
    return [token, *_in_place_of(operands, inside)]


def open_loop(test: Any, first: Sequence[Tensor], rows: Sequence[Tensor], fixed: Any) -> list[Any]:
    """The token, the carried values, one of each of the rows, and the fixed values."""
    passed = [x for x in fixed if isinstance(x, Traced)]
    each = [TensorType(type_of(x).shape[1:], x.dtype) for x in rows]
    types = [TOKEN, *map(type_of, first), *each, *map(type_of, passed)]
    inside = current_tracer().record(regions.loop, (test, [*first], [*rows], passed), {}, types)
    count = len(inside) - len(passed)
    return [*inside[:count], *_in_place_of(fixed, inside[count:])]


def only_if(test: Any, work: Step, instead: Step, operands: Sequence[Tensor]) -> list[Tensor]:
    """The results of one of two functions of the operands. Each may be calibrated on any."""
    arguments: list[Any] = []
    for taken_if, function in ((True, work), (False, instead)):
        token, *inside = open_branch(test, taken_if, operands, True)
        arguments += [token, list(function(*inside))]
    return current_tracer().record(regions.merge, arguments, {}, list(map(type_of, arguments[1])))


def while_loop(
    test: Callable[..., Tensor], step: Step, state: Sequence[Tensor], fixed: Sequence[Tensor]
) -> list[Tensor]:
    """Both functions take the state and then the fixed tensors. `step` gives the next state."""
    token, *inside = open_loop(test(*state, *fixed), state, [], fixed)
    following = list(step(*inside))
    arguments: Any = (token, test(*following, *inside[len(state) :]), following, [])
    return current_tracer().record(regions.end_loop, arguments, {}, list(map(type_of, state)))


def scan(step: Step, state: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    """`step` takes the state and one row, and gives the next state.

    Returns the last state, and then the state's first tensor as it was after each row.
    """
    token, *inside = open_loop(None, state, [rows], [])
    following = list(step(*inside))
    types = [*map(type_of, state), TensorType((rows.shape[0], *state[0].shape), state[0].dtype)]
    arguments = (token, None, following, following[:1])
    return current_tracer().record(regions.end_loop, arguments, {}, types)


def _in_place_of(operands: Sequence[Any], traced: Sequence[Tensor]) -> list[Any]:
    inside = iter(traced)
    return [next(inside) if isinstance(x, Traced) else x for x in operands]
