"""Random conditions and loops, which may nest, as steps of the fuzzer's programs.

Outside export each is plain Python, so the reference does not depend on PyTorch's own operators.
"""

import random
from collections.abc import Callable

import torch
from torch import Tensor
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan

# From a value and another that broadcasts to it, a new value of the first one's shape.
Function = Callable[[Tensor, Tensor], Tensor]
_PLAIN: tuple[Function, ...] = (
    lambda x, y: x.tanh() + y,
    lambda x, y: (x * y).sin() - x,
    lambda x, y: x.flip(-1) * 0.5 + y.cos(),
    lambda x, y: (x.reshape(-1) + 1).sigmoid().reshape(x.shape),
)


def draw_control_flow(dice: random.Random) -> Function:
    function = dice.choice((_cond, _cond, _cond, _while_loop, _while_loop, _scan, _map))(dice)
    # These operators take no operands that alias each other, and want equal strides of results.
    return lambda *pair: function(*map(_dense_copy, torch.broadcast_tensors(*pair)))


def _dense_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _body(dice: random.Random) -> Function:
    body = dice.choice((_cond, _while_loop))(dice) if dice.random() < 0.2 else dice.choice(_PLAIN)
    return lambda x, y: _dense_copy(body(x, y))


def _cond(dice: random.Random) -> Function:
    # The data decides, but so clearly that no rounding picks the other branch.
    then, otherwise, bar = _body(dice), _body(dice), dice.choice((-1.0, 1e4))

    def run(x: Tensor, y: Tensor) -> Tensor:
        test = x.abs().amax() > bar
        if torch.compiler.is_exporting():
            return torch.cond(test, then, otherwise, (x, y))
        return (then if test else otherwise)(x, y)

    return run


def _while_loop(dice: random.Random) -> Function:
    body, rounds = _body(dice), dice.randint(0, 3)

    def run(x: Tensor, y: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            first = torch.zeros((), dtype=torch.int64), x
            return torch.while_loop(
                lambda n, x: n < rounds, lambda n, x: (n + 1, body(x, y)), first
            )[1]
        for _ in range(rounds):
            x = body(x, y)
        return x.clone()

    return run


def _scan(dice: random.Random) -> Function:
    body = _body(dice)

    def step(carried: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        return body(carried, row), carried - row

    def run(x: Tensor, y: Tensor) -> Tensor:
        carried, rows = x[0].clone(), []
        if torch.compiler.is_exporting():
            carried, stacked = scan(step, carried, y)
            return stacked + carried
        for each in y.unbind():
            carried, row = step(carried, each)
            rows.append(row)
        return torch.stack(rows) + carried

    return run


def _map(dice: random.Random) -> Function:
    body = _body(dice)

    def run(x: Tensor, y: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return map_rows(body, x, y[0].clone())  # type: ignore[arg-type]
        return torch.stack([body(row, y[0]) for row in x.unbind()])

    return run
