"""What a backend tells the core about one of its targets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, cast

from torch import Tensor
from torch.fx import Node

from lowerdeck.errors import LoweringError
from lowerdeck.execute import stock
from lowerdeck.formats.placement import with_fused
from lowerdeck.formats.schemes import Scheme
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.program import results
from lowerdeck.ir.tracer import Tracer
from lowerdeck.ir.treatments import GivenWeights
from lowerdeck.kernel_traits import KernelTraits
from lowerdeck.pte import Pte
from lowerdeck.pte.registered import CACHE_KERNELS
from lowerdeck.rewrites import REWRITES, Rewrites
from lowerdeck.rules import Op, Rules, Value
from lowerdeck.runners import Runner


@dataclass
class Partition:
    """Ops that become one delegate call, which takes `inputs` and returns `outputs` in order."""

    method: str
    ops: list[Op]
    inputs: list[Value]
    outputs: list[Value]
    room: int | None = None  # under `max_sram`, the bytes that its own memory should keep to

    @property
    def scheme(self) -> Scheme:
        """That of its first op, which is enough to tell a target's from its fallback's."""
        return self.ops[0].scheme

    @property
    def nodes(self) -> set[Node]:
        return {node for op in self.ops for node in with_fused(op.node)}

    def without_state(self, held: Mapping[Node, int]) -> "Partition":
        """As a delegate is called that itself holds these buffers, which are as in `Delegate`."""
        if not held:
            return self
        graph, inside = self.ops[0].node.graph, self.nodes
        returned = [node for at, node in enumerate(results(graph)) if at not in held.values()]

        def is_needed(node: Node) -> bool:
            return node in returned or any(u.op != "output" and u not in inside for u in node.users)

        return replace(
            self,
            inputs=[value for value in self.inputs if value.node not in held],
            outputs=[value for value in self.outputs if is_needed(value.node)],
        )


@dataclass
class Delegate:
    """A compiled partition, as the runtime's backend of that id reads it."""

    backend_id: str
    blob: bytes
    compile_specs: Mapping[str, bytes] = field(default_factory=dict)
    named_data: Mapping[str, bytes | memoryview] = field(default_factory=dict)
    cost: Mapping[str, int] = field(default_factory=dict)
    # Files to save beside the .pte, by relative path. Name them by content, to keep them apart.
    artifacts: Mapping[str, bytes] = field(default_factory=dict)
    # For a target with no delegate: records kernel calls on the partition's inputs, and gives its
    # outputs. `backend_id` is then the kernels' namespace, such as "cadence".
    kernel_calls: Callable[[Tracer, Sequence[Any]], Sequence[Any]] | None = None
    # Whether it takes its int64 inputs, which must then be indices, as int32.
    narrows_int64: bool = False
    # How many bytes it may read past the end of a tensor, which each arena then ends with.
    overread: int = 0
    # What the program calls in its place, if `Target.link` has made one that shares weights or
    # holds state. Checks that run one partition on given values still use this one.
    linked: "Delegate | None" = None
    # The buffers that `linked` holds, each with the position of its new value among the results.
    holds: Mapping[Node, int] = field(default_factory=dict)


class Rejected(LoweringError):
    """These ops looked supported and are not. Lowering starts again without them."""

    def __init__(self, ops: list[tuple[Op, str]]) -> None:
        super().__init__(f"{ops[0][0].origin}: {ops[0][1]}", "compile")
        self.ops = ops


class Builder(Protocol):
    """What rules write into. One that is only asked about an op is never finished."""

    def finish(self, partition: Partition) -> Delegate:
        """Compile, or raise `Refusal` with the vendor's message, or `Rejected` if it names ops."""


@dataclass(frozen=True)
class Target(ABC):
    """Subclasses add their options as fields."""

    name: str

    rules: ClassVar[Rules]
    rewrites: ClassVar[Rewrites] = REWRITES
    # What `run` really executes the program on.
    executor: ClassVar[str] = "executorch-runtime"
    # Whether `lower` proves the program by running it once, which suits a fast executor.
    trial_run: ClassVar[bool] = False
    # Whether it takes programs with bounded dynamic shapes.
    dynamic_shapes: ClassVar[bool] = True
    # Whether a cheap op between float neighbours is better left in float, if the target has float.
    keeps_cheap_ops_float: ClassVar[bool] = True
    # Whether one delegate serves all sizes of `buckets`, which are in the graph's metadata.
    enumerates_sizes: ClassVar[bool] = False
    # The most steps of a recurrent layer that it gets as one graph. More are a loop on the host.
    longest_unrolled: ClassVar[int] = 128
    # Whether it can be in one program with another target's delegate.
    mixes: ClassVar[bool] = True
    # Whether it runs on the host's own processor, so that a host op between its calls costs little.
    shares_processor: ClassVar[bool] = False
    # The only executors of other targets that it can mix with, if it is not any stock delegate's.
    partners: ClassVar[Collection[str] | None] = None
    # Whether the program's float inputs and outputs become integers. A field may override this.
    integer_io = False
    # The most RAM that a run may need, as `ram_bytes` counts it. A field may override this.
    max_sram = cast(int | None, None)
    kernel_traits: ClassVar[KernelTraits] = KernelTraits()
    # The options with which it stores once the weights that several methods have, if it needs any.
    # Each that the user left at None is then set.
    options_to_share_weights: ClassVar[Mapping[str, Any]] = {}

    @property
    @abstractmethod
    def schemes(self) -> tuple[Scheme, ...]:
        """The ways to compute an op, best first. Each op gets the first that its rule accepts."""

    @property
    def named_schemes(self) -> tuple[Scheme, ...]:
        """The schemes that users can ask for by name, with `precision=`."""
        return self.schemes

    def schemes_for(self, node: Node) -> Sequence[Scheme]:
        return self.schemes

    def schemes_keeping(self, given: GivenWeights) -> Sequence[Scheme]:
        """For a linear layer that came quantized, if the usual schemes would round it again."""
        return ()

    @abstractmethod
    def builder(self) -> Builder: ...

    def check(self, op: Op) -> None:
        """Raise `Refusal` unless the op is supported."""
        op.emit(self.builder())

    def time_of(self, ops: Sequence[Op]) -> float | None:
        """How long these ops take together, in any one unit, if the target can tell.

        The last gives the result. It is asked only about an op that has `by_cost` rewrites.
        """
        return None

    def time_on_host(self, node: Node) -> float | None:
        """The same for such an op on the host's kernel, if that could be quicker."""
        return None

    def prepare(self, editor: Editor) -> None:  # noqa: B027
        """The backend's own passes on the canonical graph, before any op is placed."""

    def prepare_as_fallback(self, editor: Editor) -> None:
        """Leave out any of `prepare` that would not suit the other target, which has most ops."""
        self.prepare(editor)

    def optimize(self, editor: Editor) -> None:  # noqa: B027
        """The backend's own passes on the laid-out graph. New nodes are placed afterwards."""

    def not_worth_delegating(self, ops: Sequence[Node]) -> str | None:
        """The reason to leave a whole partition on the host, if there is one."""
        return None

    def vendor_fault(self, delegate: Delegate, inputs: Sequence[Tensor]) -> str | None:
        """How a delegate departs from what its vendor's compiler was given, if that can be told."""
        return None

    def link(self, methods: Sequence[Sequence[Delegate]]) -> None:  # noqa: B027
        """Change the compiled partitions of all methods together, such as to share weights."""

    def total_cost(self, delegates: Sequence[Delegate]) -> dict[str, int]:
        names = dict.fromkeys(name for delegate in delegates for name in delegate.cost)
        return {name: sum(each.cost.get(name, 0) for each in delegates) for name in names}

    def layer_costs(self, partition: Partition) -> dict[str, dict[Node, int]]:
        """For `explain`: the vendor's estimates, by a name in `cost` and by each op's node."""
        return {}

    def memory_banks(self) -> Sequence[int]:
        """The sizes of the memories that tensors are planned in, best first, if limited."""
        return ()

    def accept(self, cost: Mapping[str, int]) -> None:  # noqa: B027
        """Raise `LoweringError` if the whole program is over one of the user's budgets."""

    def ram_bytes(self, pte: Pte, cost: Mapping[str, int]) -> int | None:
        """For a target with firmware, all that a run needs: arena, state, scratch and ports."""
        return None

    def firmware_runner(self) -> Runner | None:
        """What builds and runs its firmware, where the user names no runner."""
        return None

    def host_kernels(self, of_runner: Collection[str] | None) -> Collection[str]:
        """The kernels that the processor beside the target has, given the chosen runner's."""
        # Those for a cache may be loaded here, but a plain runtime does not have them.
        return stock.stock_kernels() - CACHE_KERNELS if of_runner is None else of_runner

    def reads_sizes(self, of_runner: Collection[str] | None) -> bool:
        """Whether a program can ask for a size while it runs, which firmware cannot."""
        return "aten::sym_size.int" in self.host_kernels(of_runner)

    def check_on_host(self, node: Node) -> None:  # noqa: B027
        """Raise `Refusal` if the host has the op's kernel, but it cannot take these operands."""

    def options(self) -> dict[str, Any]:
        """The options, for the report."""
        plain = (str, int, float, bool, type(None))
        given = {key: value for key, value in vars(self).items() if key != "name"}
        return {key: v if isinstance(v, plain) else str(v) for key, v in given.items()}
