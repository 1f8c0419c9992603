"""The rules, which both decide what is delegated and emit it."""

from dataclasses import dataclass

import torch

from lowerdeck.errors import require
from lowerdeck.formats.schemes import FP32, Scheme
from lowerdeck.rules import Op, Rules
from lowerdeck.target import Target
from lowerdeck_toy.builder import Builder

aten = torch.ops.aten
RULES = Rules()


@RULES.add(aten.linear.default)
def linear(op: Op, out: Builder) -> None:
    require(op.weight.data is not None, "the toy needs constant weights")
    out.call(op, "linear", op.input, op.weight, *([op.bias] if op.bias else []))


@RULES.add(aten.add.Tensor, aten.mul.Tensor)
def arithmetic(op: Op, out: Builder) -> None:
    out.call(op, "add" if op.target is aten.add.Tensor else "multiply", op.input, op.other)


@RULES.add(aten.clamp.default)
def clamp(op: Op, out: Builder) -> None:
    """ReLU, ReLU6 and hardtanh all arrive as this."""
    out.call(op, "clip", op.input, a_min=op.min, a_max=op.max)


@dataclass(frozen=True)
class ToyTarget(Target):
    name: str = "toy-fp32"

    rules = RULES
    executor = "toy-simulator"
    dynamic_shapes = False

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        return (FP32,)

    def builder(self) -> Builder:
        return Builder()
