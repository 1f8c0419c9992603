"""Recurrent layers, unrolled or as a loop. One matrix product projects all steps' inputs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.forms.lengths import cut_to, padded_to
from lowerdeck.ir.lengths import bounds_of
from lowerdeck.ir.loops import scan
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.opsets import RECURRENT
from lowerdeck.rewrites.table import REWRITES
from lowerdeck.util.limits import MAX_OPS

_OPS_PER_STEP = 15


def _step(op: Any, given: Tensor, recalled: Tensor, state: list[Tensor]) -> list[Tensor]:
    if op is aten.lstm.input:
        entry, forget, candidate, exit_ = (given + recalled).chunk(4, -1)
        cell = forget.sigmoid() * state[1] + entry.sigmoid() * candidate.tanh()
        return [exit_.sigmoid() * cell.tanh(), cell]
    if op is aten.gru.input:
        split = 2 * given.shape[-1] // 3
        reset, update = (given[:, :split] + recalled[:, :split]).sigmoid().chunk(2, -1)
        candidate = (given[:, split:] + reset * recalled[:, split:]).tanh()
        return [candidate + update * (state[0] - candidate)]
    return [(given + recalled).tanh() if op is aten.rnn_tanh.input else (given + recalled).relu()]


def _unrolled(
    op: Any, x: Tensor, state: list[Tensor], weights: list[Any], reverse: bool
) -> tuple[Tensor, list[Tensor]]:
    input_weight, state_weight, input_bias, state_bias, *projection = weights
    steps = F.linear(x, input_weight, input_bias).unbind(0)
    outputs = []
    for given in steps[::-1] if reverse else steps:
        state = _step(op, given, F.linear(state[0], state_weight, state_bias), state)
        if projection:
            state[0] = F.linear(state[0], *projection)
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if reverse else outputs), state


def _looped(
    op: Any, x: Tensor, state: list[Tensor], weights: list[Any], reverse: bool
) -> tuple[Tensor, list[Tensor]]:
    input_weight, state_weight, input_bias, state_bias, *projection = weights

    def step(*operands: Tensor) -> list[Tensor]:
        *before, given = operands
        after = _step(op, given, F.linear(before[0], state_weight, state_bias), before)
        return [F.linear(after[0], *projection), *after[1:]] if projection else after

    require(bounds_of(x.shape[0])[0], "it may have no steps: add torch._check(x.shape[DIM] >= 1)")
    # The runtime's loop cannot resize what it carries, so a dynamic batch is filled to its bound.
    batch, most = x.shape[1], bounds_of(x.shape[1])[1]
    require(most is not None, "its batch has no upper bound")
    steps = padded_to(F.linear(x, input_weight, input_bias), 1, most)
    first = [padded_to(each, 0, most) for each in state]
    *last, outputs = scan(step, first, steps.flip(0) if reverse else steps)
    outputs = cut_to(outputs.flip(0) if reverse else outputs, 1, batch)
    return outputs, [cut_to(each, 0, batch) for each in last]


@REWRITES.add(*RECURRENT, fragile=True)
def recurrent_unrolled(
    op: Any, x: Tensor, initial: Any, params: list[Tensor], *options: Any
) -> list[Tensor]:
    _, layers, _, _, bidirectional, batch_first = options
    steps = x.shape[int(batch_first)]
    require(isinstance(steps, int), "its number of steps is dynamic")
    unrolled = steps * layers * (1 + bidirectional) * _OPS_PER_STEP
    require(unrolled <= MAX_OPS, f"unrolled, it would have more than {MAX_OPS:,} ops")
    return _layers(_unrolled, op, x, initial, params, *options)


@REWRITES.add(*RECURRENT, for_host=True)
def recurrent_as_loop(
    op: Any, x: Tensor, initial: Any, params: list[Tensor], *options: Any
) -> list[Tensor]:
    return _layers(_looped, op, x, initial, params, *options)


def _layers(
    run: Callable[..., Any], op: Any, x: Tensor, initial: Any, params: list[Tensor], *options: Any
) -> list[Tensor]:
    has_bias, layers, dropout, training, bidirectional, batch_first = options
    require(not (training and dropout), "it drops out at random")
    x = x.transpose(0, 1) if batch_first else x
    initial = initial if op is aten.lstm.input else [initial]
    directions = 1 + bidirectional
    count = len(params) // (layers * directions)
    finals = []
    for layer in range(layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            weights: list[Any] = list(params[index * count : (index + 1) * count])
            weights[2:2] = [] if has_bias else [None, None]
            output, state = run(
                op, x, [s[index] for s in initial], weights, index % directions == 1
            )
            outputs.append(output)
            finals.append(state)
        x = torch.cat(outputs, -1)
    return [x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))]
