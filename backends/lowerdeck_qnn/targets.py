"""QNN's targets, and the number formats that each tries."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from lowerdeck.errors import InputError
from lowerdeck.ir.nodes import aten
from lowerdeck.quantize.schemes import FP16, Activations, Scheme, Weights
from lowerdeck.rewrites import REWRITES
from lowerdeck.rules import Op
from lowerdeck.target import Delegate, Target
from lowerdeck_qnn import BACKEND, options, partitioner, passes
from lowerdeck_qnn.builder import Builder
from lowerdeck_qnn.compiler import compiler_for
from lowerdeck_qnn.rules import RULES

_WIDE = Activations(torch.uint16)
A8W8 = Scheme("8a8w", Activations(torch.uint8), Weights(8))
A16W8 = Scheme("16a8w", _WIDE, Weights(8))
A16W4 = Scheme("16a4w", _WIDE, Weights(4))


@dataclass(frozen=True)
class QnnTarget(Target):
    name: str = "qnn-8a8w"
    soc: str = field(default="SM8650", metadata={"help": "the chip, such as SM8550 or SM8750"})
    block_size: int = field(default=32, metadata={"help": "input channels in a 4-bit block"})
    timeout: float = field(default=600.0, metadata={"help": "seconds for each call of QNN's tools"})

    rules = RULES
    rewrites = passes.REWRITES + REWRITES
    executor = "qnn-htp-x86-emulator"
    dynamic_shapes = False

    def __post_init__(self) -> None:
        if self.name not in BACKEND.targets:
            raise InputError(f"{self.name!r} is not one of {', '.join(BACKEND.targets)}")
        if self.soc not in options.SOCS:
            raise InputError(f"unknown SoC {self.soc!r}; choose from {', '.join(options.SOCS)}")

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        blocks = Scheme("16a4w-block", _WIDE, Weights(4, "block", self.block_size))
        return {
            "qnn-fp16": (FP16,),
            "qnn-8a8w": (A8W8, FP16),
            "qnn-16a8w": (A16W8, FP16),
            "qnn-16a4w": (A16W4, A16W8, FP16),
            "qnn-16a4w-block": (blocks, A16W4, A16W8, FP16),
        }[self.name]

    def builder(self) -> Builder:
        return Builder(functools.partial(compiler_for(self.soc).compile, timeout=self.timeout))

    def check(self, op: Op) -> None:
        builder = self.builder()
        op.emit(builder)
        compiler_for(self.soc).validate(builder.calls, self.timeout)

    def not_worth_delegating(self, ops: Sequence[Node]) -> str | None:
        return partitioner.not_worth_delegating(ops)

    def total_cost(self, delegates: Sequence[Delegate]) -> dict[str, int]:
        """Unlike the default, this keeps a zero: no spill is worth knowing."""
        names = dict.fromkeys(name for delegate in delegates for name in delegate.cost)
        return {name: sum(d.cost.get(name, 0) for d in delegates) for name in names}
