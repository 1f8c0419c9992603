"""How each of the model's ops is to be placed. A copy of a graph has its own copy of this."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.fx import Node

from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.program import TREATMENTS


@dataclass(frozen=True)
class GivenWeights:
    """How torchao quantized a layer or a table, before it came to be lowered."""

    bits: int  # that hold its integers, once the zero points are taken off
    block_size: int | None  # None if each output channel has one scale
    dynamic: bool  # its input is quantized at run time

    def __str__(self) -> str:
        blocks = f" in blocks of {self.block_size}" if self.block_size else ""
        return f"{self.bits}-bit weights{blocks}"


@dataclass(frozen=True)
class Treatment:
    """What the user and the passes ask for one op, and why placing it departed from the usual."""

    keep_on_host: bool = False
    precision: str | None = None
    weight_scale: Tensor | None = None  # from a model that was already quantized
    given_weights: GivenWeights | None = None
    fallback_reason: str | None = None  # why the main target passed it on
    passed_over: Mapping[str, str] = field(default_factory=dict)  # why not each better scheme


_USUAL = Treatment()


def treatment_of(node: Node) -> Treatment:
    return _table(node).get(origin_of(node).name, _USUAL)


def treat(node: Node, **changes: Any) -> None:
    """Changes the treatment of every node that has this one's origin."""
    _table(node)[origin_of(node).name] = replace(treatment_of(node), **changes)


def suggest_precision(node: Node, precision: str | None) -> None:
    """Gives an op this precision, unless it has one."""
    treat(node, precision=treatment_of(node).precision or precision)


def _table(node: Node) -> dict[str, Treatment]:
    return node.graph.owning_module.meta.setdefault(TREATMENTS, {})  # type: ignore[union-attr]
