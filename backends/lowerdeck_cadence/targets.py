"""The Cadence target and its options."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

import torch
from torch.fx import Node

from lowerdeck.errors import InputError, require
from lowerdeck.formats.placement import converts_an_edge
from lowerdeck.formats.schemes import Activations, Scheme, Weights
from lowerdeck.ir.editor import Editor
from lowerdeck.pte import Pte
from lowerdeck.rules import Op
from lowerdeck.runners import Runner
from lowerdeck.target import Target
from lowerdeck_cadence import BACKEND, host, passes
from lowerdeck_cadence.builder import Builder
from lowerdeck_cadence.cores import Core, kernels_of
from lowerdeck_cadence.rewrites import REWRITES
from lowerdeck_cadence.rules import RULES
from lowerdeck_cadence.runner.xtensa import XtensaRunner
from lowerdeck_cadence.traits import TRAITS
from lowerdeck_runners.baremetal.generate import ram_bytes

# HiFi's convolution reads one weight scale, whatever it is given.
INT8 = Scheme("int8", Activations(torch.int8), Weights(8, "tensor"))


@dataclass(frozen=True)
class CadenceTarget(Target):
    name: str = "cadence-int8"
    core: Core = field(default="hifi", metadata={"help": "whose runtime's kernels to keep to"})
    memory_bank: tuple[int, ...] = field(
        default=(), metadata={"help": "one bank's size, such as 256K; repeat it, fastest first"}
    )
    integer_io: bool = field(
        default=False, metadata={"help": "take and return integers, for firmware without float"}
    )
    max_sram: int | None = field(
        default=None, metadata={"help": "all the RAM that a run may need, such as 256K"}
    )

    rules = RULES
    rewrites = REWRITES
    executor = "lowerdeck-c-kernels"
    dynamic_shapes = False
    longest_unrolled = 32
    mixes = False
    kernel_traits = TRAITS

    def __post_init__(self) -> None:
        BACKEND.require_target(self.name)
        if self.core not in get_args(Core):
            raise InputError(f"core must be one of {', '.join(get_args(Core))}, not {self.core!r}")
        if not isinstance(self.memory_bank, tuple | list) or min(self.memory_bank, default=1) <= 0:
            raise InputError(f"memory_bank must be positive sizes, not {self.memory_bank!r}")

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        return (INT8,)

    def ram_bytes(self, pte: Pte, cost: Mapping[str, int]) -> int:
        return ram_bytes(pte, XtensaRunner.library)

    def firmware_runner(self) -> Runner:
        return XtensaRunner()

    def builder(self) -> Builder:
        return Builder(kernels_of(self.core))

    def check(self, op: Op) -> None:
        require(not (self.integer_io and converts_an_edge(op.node)), "the caller converts it")
        super().check(op)

    def optimize(self, editor: Editor) -> None:
        passes.optimize(editor)

    def memory_banks(self) -> Sequence[int]:
        return self.memory_bank

    def host_kernels(self, of_runner: Collection[str] | None) -> Collection[str]:
        own = kernels_of(self.core)
        return own if of_runner is None else own.intersection(of_runner)

    def check_on_host(self, node: Node) -> None:
        host.check(node)
