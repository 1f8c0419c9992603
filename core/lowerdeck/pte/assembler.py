"""Collects one method's values and instructions, and notes when each tensor's memory is in use."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lowerdeck.errors import LoweringError
from lowerdeck.ir.lengths import bounds_of
from lowerdeck.ir.nodes import frozen
from lowerdeck.ir.shapes import example_size, is_static, type_of
from lowerdeck.pte.calls import DelegateCall
from lowerdeck.pte.container import DTYPES, SCALAR_TYPES, Data, PteFile, digest, schema
from lowerdeck.pte.flatbuffer import ALIGNMENT, aligned
from lowerdeck.pte.memory import Block, place
from lowerdeck.pte.overlays import Overlays
from lowerdeck.util import limits

_SCALARS = {bool: schema.Bool, int: schema.Int, float: schema.Double, str: schema.String}
_ENUMS: dict[Any, int] = {
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    **SCALAR_TYPES,
}
_DYNAMIC = schema.TensorShapeDynamism.DYNAMIC_BOUND


class Ref(int):
    """The index of one of a method's values."""


class Storage:
    """The data that all methods of a program share. Equal bytes are stored once."""

    def __init__(self) -> None:
        # Index 0 means that a tensor has no data.
        program = schema.Program(0, [], [schema.Buffer(b"")], [])
        self.file = PteFile(program, [schema.Buffer(b"")])
        self.overread = 0  # the most that a delegate so far reads past a tensor's end
        self._indices: dict[tuple[int, bytes], int] = {}

    def tensor(self, data: torch.Tensor, is_mutable: bool) -> int:
        flat = data.detach().resolve_conj().resolve_neg().contiguous().view(-1)
        # The runtime cannot load a segment of no bytes. One element may have any stride.
        raw = flat.as_strided(flat.shape, [1]).view(torch.uint8).numpy().data if len(flat) else b"0"
        buffers = self.file.mutable_data if is_mutable else self.file.program.constant_buffer
        return self._index(buffers, schema.Buffer, raw)

    def blob(self, data: bytes) -> int:
        blobs = self.file.program.backend_delegate_data
        return self._index(blobs, schema.BackendDelegateInlineData, data)

    def _index(self, entries: list[Any], entry: type, data: Data) -> int:
        index = self._indices.setdefault((id(entries), digest(data)), len(entries))
        if index == len(entries):
            entries.append(entry(data))
        return index


class Assembler:
    """Arguments are `Ref`s, or Python values, which become literals."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._values: list[Any] = []
        self._literals: dict[Any, Ref] = {}
        self._operators: dict[str, int] = {}
        self._delegates: list[Any] = []
        self._instructions: list[Any] = []
        self._planned: dict[int, Block] = {}  # of the tensors that have a place in an arena
        self._offsets: dict[int, int] = {}  # of those that do not start where their block does
        self._reached: dict[int, list[Block]] = {}  # through any value, such as a list or a view
        self._uses: list[Block] = []  # in the order of the instructions
        self._overlays = Overlays()
        self._offers: list[tuple[Callable[..., None], Block, Block, int]] = []
        self.is_tight = False  # whether the memory plan is worth several tries

    @property
    def position(self) -> int:
        """The index of the next instruction."""
        return len(self._instructions)

    def _add(self, value: Any, blocks: Sequence[Block] = ()) -> Ref:
        ref = Ref(len(self._values))
        self._values.append(value)
        self._reached[ref] = list(blocks)
        return ref

    def variable(self, first: Any = 0) -> Ref:
        """A number that instructions may write."""
        return self._add(schema.Null() if first is None else _SCALARS[type(first)](first))

    def literal(self, value: Any, formal: Any = None) -> Ref:
        """`formal` is the type that an op's schema gives the argument. A list needs one."""
        if isinstance(value, Ref):
            return value
        if isinstance(formal, torch.OptionalType) and value is not None:
            formal = formal.getElementType()
        if isinstance(formal, torch.ListType):
            items = value if isinstance(value, list | tuple) else [value]
            return self._list(items, formal.getElementType())
        if isinstance(formal, torch.TensorType):  # a result that the op does not have here
            return self.tensor(torch.empty(0, dtype=torch.uint8))
        value = float(value) if isinstance(formal, torch.FloatType) else _ENUMS.get(value, value)
        if value is not None and type(value) not in _SCALARS:
            raise LoweringError(f"a .pte cannot hold the argument {value!r}", "emit")
        if (key := frozen(value)) not in self._literals:
            self._literals[key] = self.variable(value)
        return self._literals[key]

    def _list(self, items: Sequence[Any], formal: Any) -> Ref:
        if isinstance(formal, torch.FloatType | torch.BoolType):
            kind = schema.DoubleList if isinstance(formal, torch.FloatType) else schema.BoolList
            return self._add(kind(list(items)))
        refs = [-1 if item is None else self.literal(item) for item in items]
        kinds = {torch.TensorType: schema.TensorList, torch.OptionalType: schema.OptionalTensorList}
        kind = kinds.get(type(formal), schema.IntList)
        if (key := (kind, *refs)) not in self._literals:
            blocks = [block for ref in refs for block in self._reached.get(ref, ())]
            self._literals[key] = self._add(kind(refs), blocks)
        return self._literals[key]

    def tensor(self, like: Any, block: Block | None = None, order: Sequence[int] = ()) -> Ref:
        """A tensor of the same type as `like`, with memory of its own unless it gets a `block`."""
        tensor = _describe(like, order)
        block = block or Block(aligned(_bytes_of(tensor), ALIGNMENT))
        ref = self._add(tensor, [block])
        self._planned[ref] = block
        return ref

    def constant(self, data: torch.Tensor) -> Ref:
        tensor = _describe(data)
        tensor.data_buffer_idx = self._storage.tensor(data, is_mutable=False)
        return self._add(tensor)

    def initialize(self, buffer: Ref, data: torch.Tensor) -> None:
        """Have the runtime fill a tensor as it loads the method."""
        self._values[buffer].data_buffer_idx = self._storage.tensor(data, is_mutable=True)

    def view(self, base: Ref, like: Any, shape: Sequence[Any]) -> Ref:
        """Another shape for the memory of `base`. A fixed one costs no instruction."""
        tensor, stored = _describe(like), self._values[base].data_buffer_idx
        if not tensor.shape_dynamism and base in self._planned:
            return self.part(base, 0, like)
        ref = self._add(tensor, self._reached[base])
        if not tensor.shape_dynamism and stored:
            tensor.data_buffer_idx = stored
        else:
            sizes = self.literal(shape, torch.ListType.ofInts())
            self.call("executorch_prim::et_view.default", base, sizes, ref)
        return ref

    def part(self, base: Ref, offset: int, like: Any) -> Ref:
        """A tensor in the planned memory of `base`, from that byte on."""
        ref = self.tensor(like, self._planned[base])
        self._offsets[ref] = self._offsets.get(base, 0) + offset
        return ref

    def alias(self, base: Any, like: Any) -> Any:
        """A dynamic input, as a tensor of the shape of `like` if that is fixed."""
        if not (
            self.is_tensor(base) and self._values[base].shape_dynamism and is_static(like.shape)
        ):
            return base
        return self.tensor(like, self._planned[base], list(self._values[base].dim_order))

    def may_overwrite(self, result: Ref, operand: Ref) -> None:
        """The next call can work in place, if nothing reads the operand later."""
        a, b = self._values[result], self._values[operand]
        if (a.sizes, a.scalar_type) == (b.sizes, b.scalar_type):
            self._offer(self._overlays.overwrite, result, operand, self.position)

    def may_slice(self, result: Ref, whole: Ref, axis: int, start: int) -> None:
        """`whole` must never be written again."""
        sizes = self._values[whole].sizes
        offset = _bytes_of(self._values[whole]) // max(sizes[axis], 1) * start
        if math.prod(sizes[:axis]) == 1 and offset % ALIGNMENT == 0:
            self._offer(self._overlays.slice, result, whole, offset)

    def may_join(self, result: Ref, parts: Sequence[Ref], axis: int, lasting: Any) -> None:
        """`lasting` holds those of the parts that are never written again."""
        whole, offset = self._values[result], 0
        is_plain = all(self._values[each].scalar_type == whole.scalar_type for each in parts)
        for at, part in enumerate(parts if is_plain and math.prod(whole.sizes[:axis]) == 1 else ()):
            size = _bytes_of(self._values[part])
            fits = offset % ALIGNMENT == 0 and (size % ALIGNMENT == 0 or at + 1 == len(parts))
            if fits and part in lasting:
                self._offer(self._overlays.join, result, part, offset)
            offset += size

    def _offer(self, overlay: Callable[..., None], result: Ref, other: Ref, number: int) -> None:
        for ref in (result, other):
            tensor = self._values[ref]
            is_own = ref in self._planned and not (
                self._planned[ref].arena or self._offsets.get(ref)
            )
            is_plain = list(tensor.dim_order) == sorted(tensor.dim_order) and all(tensor.sizes)
            if tensor.shape_dynamism or not (is_own and is_plain):
                return
            if self._planned[ref].size != aligned(_bytes_of(tensor), ALIGNMENT):
                return
        self._offers.append((overlay, self._planned[result], self._planned[other], number))

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Ref) and isinstance(self._values[value], schema.Tensor)

    def make_resizable(self, tensor: Ref) -> None:
        self._values[tensor].shape_dynamism = _DYNAMIC

    def call(self, kernel: str, *arguments: Any) -> None:
        """The last argument is where the kernel's returned value goes."""
        index, refs = self._operators.setdefault(kernel, len(self._operators)), self._use(arguments)
        self._instructions.append(schema.KernelCall(index, refs))

    def compute(self, operator: str, *operands: Any) -> Ref:
        """The result of one of the runtime's operators on numbers, such as "add"."""
        kernel = operator if "::" in operator else f"executorch_prim::{operator}.Scalar"
        self.call(kernel, *operands, result := self.variable())
        return result

    def size(self, tensor: Ref, dim: int) -> Any:
        if not (value := self._values[tensor]).shape_dynamism:
            return value.sizes[dim]
        return self.compute("aten::sym_size.int", tensor, dim)

    def copy(self, source: Any, destination: Ref) -> None:
        """A tensor takes the source's shape as well."""
        if self.is_tensor(destination):
            self.call("aten::clone.out", source, None, destination, destination)
        else:
            self._instructions.append(schema.MoveCall(self.literal(source), destination))

    def call_delegate(self, call: DelegateCall, arguments: Sequence[Any]) -> None:
        index, refs = len(self._delegates), self._use(arguments)
        blob = schema.BackendDelegateDataReference(index=self._storage.blob(call.blob))
        specs = [schema.CompileSpec(*pair) for pair in call.compile_specs.items()]
        self._delegates.append(schema.BackendDelegate(call.backend_id, blob, specs))
        self._storage.file.named_data.update(call.named_data)
        self._storage.overread = max(self._storage.overread, call.overread)
        self._instructions.append(schema.DelegateCall(index, refs))

    def jump(self, destination: int = 0, unless: Any = False) -> Any:
        """Returns the instruction, whose destination `land` can set later."""
        self._instructions.append(schema.JumpFalseCall(*self._use([unless]), destination))
        return self._instructions[-1]

    def land(self, jump: Any) -> None:
        jump.destination_instruction = self.position

    @contextlib.contextmanager
    def loop(self) -> Iterator[int]:
        """Gives the position of its start. What it reads from before must last for every round."""
        start, earlier = self.position, len(self._uses)
        yield start
        for block in self._uses[earlier:]:
            if block.first < start:
                block.last = max(block.last, self.position - 1)

    def _use(self, arguments: Sequence[Any]) -> list[Ref]:
        refs = list(map(self.literal, arguments))
        self.keep(refs, self.position)
        return refs

    def keep(self, refs: Sequence[Ref], position: float) -> None:
        """These values' memory is in use at that instruction."""
        for block in (block for ref in refs for block in self._reached[ref]):
            block.first, block.last = min(block.first, position), max(block.last, position)
            self._uses.append(block)

    def finish(
        self, name: str, inputs: list[Ref], outputs: list[Ref], banks: Sequence[int] = ()
    ) -> Any:
        """The method's `ExecutionPlan`, with its memory planned."""
        self.keep(outputs, self.position)
        for overlay, *arguments in self._offers:
            overlay(*arguments)
        blocks = list(dict.fromkeys(self._planned.values()))
        arenas = place(blocks, self.position, banks, self._overlays.groups, self.is_tight)
        overread = self._storage.overread if self._delegates else 0
        for ref, block in self._planned.items():
            high, low = divmod(block.offset + self._offsets.get(ref, 0), 2**32)
            self._values[ref].allocation_info = schema.AllocationDetails(block.arena, low, high)
        return schema.ExecutionPlan(
            name=name,
            container_meta_type=schema.ContainerMetadata("", ""),
            values=list(map(schema.EValue, self._values)),
            inputs=inputs,
            outputs=outputs,
            chains=[schema.Chain([], [], list(map(schema.Instruction, self._instructions)))],
            operators=[schema.Operator(*kernel.partition(".")[::2]) for kernel in self._operators],
            delegates=self._delegates,
            non_const_buffer_sizes=[0, *(size + overread for size in arenas)],
        )


def _describe(like: Any, order: Sequence[int] = ()) -> Any:
    shape, dtype = type_of(like)
    if dtype not in SCALAR_TYPES:
        raise LoweringError(f"a .pte cannot hold a tensor of {dtype}", "emit")
    tensor = schema.Tensor(
        scalar_type=SCALAR_TYPES[dtype],
        sizes=list(map(upper_bound, shape)),
        dim_order=bytes(order or range(len(shape))),
        shape_dynamism=0 if is_static(shape) else _DYNAMIC,
    )
    limits.require_plannable("a tensor", tensor.sizes, _bytes_of(tensor))
    return tensor


def _bytes_of(tensor: Any) -> int:
    return math.prod(tensor.sizes) * DTYPES[tensor.scalar_type].itemsize


def upper_bound(size: Any) -> int:
    """Where PyTorch finds none, the example's size stands in, and the runtime refuses more."""
    most = bounds_of(size)[1]
    return example_size(size) if most is None else most
