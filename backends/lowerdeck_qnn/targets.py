"""QNN's targets, and the number formats that each tries."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, get_args

import torch
from torch.fx import Node

from lowerdeck.errors import InputError, require
from lowerdeck.formats.placement import converts_an_edge
from lowerdeck.formats.schemes import FP16, Activations, Scheme, Weights
from lowerdeck.forms.layers import RESIZES
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.marks import is_marked
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.opsets import ADAPTIVE_AVERAGES
from lowerdeck.passes.layout.lone_movement import reshape_beside_host
from lowerdeck.rules import Op
from lowerdeck.target import Delegate, Target
from lowerdeck_qnn import BACKEND, options, passes, sharing
from lowerdeck_qnn.builder import Builder
from lowerdeck_qnn.compiler import compiler_for
from lowerdeck_qnn.graph import Graph
from lowerdeck_qnn.rewrites import REWRITES
from lowerdeck_qnn.rules import RULES
from lowerdeck_qnn.rules.layers import BLOCK_SCALE_STEPS

_BLOCK_MULTIPLE = 16
# These may become matrix products, whose few factors are far too coarse in 4 bits.
_FIXED_FACTORS = (*RESIZES, *ADAPTIVE_AVERAGES.values(), aten.cumsum.default)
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
    performance_mode: options.PerformanceMode = field(
        default="burst", metadata={"help": "the clocks that the runtime asks the HTP for"}
    )
    integer_io: bool = field(
        default=False, metadata={"help": "take and return integers, which the caller converts"}
    )
    share_weights: bool | None = field(
        default=None, metadata={"help": "compile methods together, to store their weights once"}
    )

    rules = RULES
    rewrites = REWRITES
    executor = "qnn-htp-x86-emulator"
    dynamic_shapes = False
    keeps_cheap_ops_float = False
    options_to_share_weights: ClassVar = {"share_weights": True}

    def __post_init__(self) -> None:
        BACKEND.require_target(self.name)
        if self.soc not in options.SOCS:
            raise InputError(f"unknown SoC {self.soc!r}; choose from {', '.join(options.SOCS)}")
        if self.block_size <= 0 or self.block_size % _BLOCK_MULTIPLE:
            raise InputError(f"block_size must be a positive multiple of {_BLOCK_MULTIPLE}")
        if not self.timeout > 0:
            raise InputError(f"timeout must be a positive number of seconds, not {self.timeout}")
        if self.performance_mode not in (modes := get_args(options.PerformanceMode)):
            raise InputError(
                f"performance_mode is {self.performance_mode!r}; choose from {', '.join(modes)}"
            )
        if self.integer_io and self.schemes[0].is_float:
            raise InputError(f"{self.name} has no integers, so it has no option integer_io")

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        weights = Weights(4, "block", self.block_size, scale_steps=BLOCK_SCALE_STEPS)
        blocks = Scheme("16a4w-block", _WIDE, weights)
        return {
            "qnn-fp16": (FP16,),
            "qnn-8a8w": (A8W8, FP16),
            "qnn-16a8w": (A16W8, FP16),
            "qnn-16a4w": (A16W4, A16W8, FP16),
            "qnn-16a4w-block": (blocks, A16W4, A16W8, FP16),
        }[self.name]

    @property
    def named_schemes(self) -> tuple[Scheme, ...]:
        wider = () if self.schemes[0].is_float else (A16W8,)
        return tuple(dict.fromkeys((*self.schemes, *wider)))

    def schemes_for(self, node: Node) -> Sequence[Scheme]:
        if is_marked(node, passes.NEEDS_FLOAT):
            return (FP16,)
        if node.target in _FIXED_FACTORS:
            return [each for each in self.schemes if not each.weights or each.weights.bits > 4]
        return self.schemes

    def prepare(self, editor: Editor) -> None:
        passes.prepare(editor)

    def optimize(self, editor: Editor) -> None:
        passes.optimize(editor)

    def builder(self) -> Builder:
        return Builder(self._compile)

    def _compile(self, graph: Graph) -> Delegate:
        specs = {options.SPEC_KEY: options.serialized(self.soc, self.performance_mode)}
        return replace(compiler_for(self.soc).compile(graph, self.timeout), compile_specs=specs)

    def link(self, methods: Sequence[Sequence[Delegate]]) -> None:
        if self.share_weights and options.architecture(self.soc) >= sharing.FIRST_ARCHITECTURE:
            compiler = compiler_for(self.soc)
            sharing.share_weights(
                methods, lambda graphs: compiler.compile_together(graphs, self.timeout)
            )

    def check(self, op: Op) -> None:
        require(not (self.integer_io and converts_an_edge(op.node)), "the caller converts it")
        builder = self.builder()
        op.emit(builder)
        compiler_for(self.soc).validate(builder.calls, self.timeout)

    def not_worth_delegating(self, ops: Sequence[Node]) -> str | None:
        return reshape_beside_host(ops)
