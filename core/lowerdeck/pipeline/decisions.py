"""What the attempts at lowering one method have decided, beyond the user's options."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lowerdeck.formats.schemes import Scheme
from lowerdeck.ir.origin import Origin
from lowerdeck.passes.managing.manager import OwnPass
from lowerdeck.quantize.tuning import Tuning
from lowerdeck.report import Evaluation, RecoveryStep

# A scheme, or one kind of piece in a scheme.
Excluded = Scheme | tuple[Scheme, Any]
# By the name of one of the model's ops, what it may not be placed in, and why.
Exclusions = Mapping[str, Mapping[Excluded, str]]


@dataclass(frozen=True)
class Fault:
    """A piece of one of the model's ops that gave wrong results in some scheme."""

    origin: Origin
    piece: Any
    scheme: Scheme
    problem: str
    is_miscompile: bool = True  # or else the format is too narrow for it
    is_fenced: bool = False


@dataclass(frozen=True)
class Barrier:
    """A fusion barrier, which keeps the vendor's compiler from merging an op with earlier ones."""

    node: str  # its name in the final graph
    cuts: bool
    fault: Fault

    def __str__(self) -> str:
        if self.cuts:
            return "the partition is cut before it"
        return "its operands are also outputs of the partition"


@dataclass(frozen=True)
class Decisions:
    """With the method's canonical graph and its calibration data, these determine its plan."""

    # By an op such as "aten.linear", the formats that the canonical graph was made for.
    formats: Mapping[str, str] = field(default_factory=dict)
    # By `Origin.selector`, the formats of single ops.
    precision: Mapping[str, str] = field(default_factory=dict)
    in_float: frozenset[str] = frozenset()  # the names of ops that cannot be in integers
    exact: frozenset[str] = frozenset()  # and of those that cannot be in fp16 either
    excluded: Exclusions = field(default_factory=dict)
    rewrites: tuple[OwnPass, ...] = ()  # of the canonical graph, by recovery
    tuning: Tuning = field(default_factory=Tuning)
    # These apply to the compiled plan.
    barriers: tuple[Barrier, ...] = ()
    float_state: frozenset[str] = frozenset()  # shared buffers that another method keeps in float
    room: int | None = None  # the bytes that strips, or a delegate's scratch, have to fit in
    # These record what was found.
    faults: tuple[Fault, ...] = ()
    recovery: tuple[RecoveryStep, ...] = ()
    accuracy: Evaluation | None = None  # on held-out calibration data, once it is mended

    def excluding(self, more: Iterable[tuple[Origin, Excluded, str]]) -> Exclusions:
        """The exclusions with these added. An earlier reason stays."""
        excluded = {name: dict(each) for name, each in self.excluded.items()}
        for origin, what, why in more:
            excluded.setdefault(origin.name, {}).setdefault(what, why)
        return excluded
