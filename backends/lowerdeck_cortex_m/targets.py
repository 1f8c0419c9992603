"""The Cortex-M target and its options."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import get_args

import torch

from lowerdeck import registry
from lowerdeck.errors import InputError
from lowerdeck.formats.schemes import Activations, Scheme, Weights
from lowerdeck.ir.editor import Editor
from lowerdeck.kernel_traits import KernelTraits
from lowerdeck.passes.layout.lone_movement import release_lone_movement
from lowerdeck.pte import Pte
from lowerdeck.pte.calls import ROW_MAJOR_KERNEL
from lowerdeck.runners import Runner
from lowerdeck.target import Target
from lowerdeck_cortex_m import BACKEND, Cpu
from lowerdeck_cortex_m.builder import Builder
from lowerdeck_cortex_m.rewrites import REWRITES
from lowerdeck_cortex_m.rules import RULES
from lowerdeck_cortex_m.traits import traits_for
from lowerdeck_runners.baremetal.generate import ram_bytes
from lowerdeck_runners.baremetal.kernels.cortex_m import KERNELS

INT8 = Scheme("int8", Activations(torch.int8), Weights(8, "channel"))


@dataclass(frozen=True)
class CortexMTarget(Target):
    name: str = "cortex-m-int8"
    cpu: Cpu = field(default="cortex-m55", metadata={"help": "whose scratch memory to plan"})
    integer_io: bool = field(
        default=False, metadata={"help": "take and return integers, for firmware without float"}
    )
    max_sram: int | None = field(
        default=None, metadata={"help": "all the RAM that a run may need, such as 256K"}
    )

    rules = RULES
    rewrites = REWRITES
    executor = "lowerdeck-c-kernels"
    partners = ("ethos-u-simulator",)
    dynamic_shapes = False
    longest_unrolled = 32

    def __post_init__(self) -> None:
        BACKEND.require_target(self.name)
        if self.cpu not in get_args(Cpu):
            raise InputError(f"cpu must be one of {', '.join(get_args(Cpu))}, not {self.cpu!r}")

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        return (INT8,)

    @property
    def kernel_traits(self) -> KernelTraits:  # type: ignore[override]
        return traits_for(self.cpu)

    def ram_bytes(self, pte: Pte, cost: Mapping[str, int]) -> int:
        return ram_bytes(pte, KERNELS)

    def firmware_runner(self) -> Runner:
        """The board with Helium belongs to the Arm backend."""
        if self.cpu in ("cortex-m55", "cortex-m85"):
            return registry.runner_class("corstone-300")()
        return registry.runner_class("mps2")(cpu=self.cpu)

    def builder(self) -> Builder:
        return Builder(self.cpu, converts_floats=not self.integer_io)

    def optimize(self, editor: Editor) -> None:
        release_lone_movement(editor)

    def host_kernels(self, of_runner: Collection[str] | None) -> Collection[str]:
        """Inputs are taken contiguous: turning one in int8 costs a quarter of doing so in float."""
        own = set(KERNELS.kernels) - {ROW_MAJOR_KERNEL}
        return own if of_runner is None else own.intersection(of_runner)
