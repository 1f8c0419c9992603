"""Hands a program to ExecuTorch's emitter, and reads and writes its files."""

import functools
import hashlib
import importlib
import io
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import executorch.exir.passes.dim_order_ops_registry  # noqa: F401  (defines TO_DIM_ORDER)
import torch
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    schema,
)
from executorch.exir._serialize._cord import Cord, FileBackedData
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import (
    PTEFile,
    deserialize_pte_binary,
)
from executorch.exir._serialize.data_serializer import DataPayload
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.delegate import executorch_call_delegate as CALL_DELEGATE
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.passes import ToOutVarPass
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge, should_lower_to_edge
from executorch.exir.tensor import TensorSpec, contiguous_stride_from_shape, get_scalar_type
from executorch.exir.tensor_layout import TensorLayout
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from lowerdeck.ir.nodes import is_tensor, leaves
from lowerdeck.ir.program import user_inputs
from lowerdeck.pte import notes, shared_bytes
from lowerdeck.pte.emitter_gaps import (
    Planning,
    drop_text,
    emitting_loops,
    keeping_lengths,
    writing_by_clone,
)
from lowerdeck.pte.memory import ArenaPlanner
from lowerdeck.pte.shortcuts import taking_shortcuts
from lowerdeck.pte.state_arena import state_arenas
from lowerdeck.pte.width import SettledSignature

__all__ = ["CALL_DELEGATE", "TensorLayout", "get_scalar_type", "schema"]

# The order matters: with the quantized kernels loaded first, XNNPACK misreads the processor's
# features and runs several times slower. They also bring their ops' out variants.
importlib.import_module("executorch.extension.pybindings.portable_lib")
importlib.import_module("executorch.kernels.quantized")

TO_DIM_ORDER = torch.ops.dim_order_ops._to_dim_order_copy.default
DATA_ALIGNMENT = 16
# In a graph module's `meta`: whether its runtime has no `copy_` to write its buffers with.
LACKS_COPY = "lowerdeck.lacks_copy"


class ShapeStub:
    """Stands for a partition's program while ExecuTorch retraces the graph around it.

    It computes nothing, which is what makes emission fast, so it must never reach a user.
    """

    def __init__(self, outputs: Sequence[tuple[Any, torch.dtype]], handles: Iterable[int]) -> None:
        self._outputs = outputs
        self.graph = Graph()
        for handle in handles:  # The emitter collects a delegate's debug handles from its graph.
            self.graph.call_function(torch.empty).meta["debug_handle"] = handle
        self.graph.output([None] * len(outputs))

    def module(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        return lambda *_: tuple(torch.empty(shape, dtype=dtype) for shape, dtype in self._outputs)


class _Borrowed(FileBackedData):
    """Lets ExecuTorch write a tensor's own memory, where it would otherwise want a copy."""

    def __init__(self, data: memoryview) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def __deepcopy__(self, memo: Any) -> "_Borrowed":
        return self

    def prefix(self, size: int) -> bytes:
        return bytes(self._data[:size])

    def sha256(self) -> bytes:
        return hashlib.sha256(self._data).digest()

    def to_bytes(self) -> memoryview:
        return self._data

    def write_to_file(self, file: Any) -> None:
        file.write(self._data)


def as_store_output(named_data: Mapping[str, bytes | memoryview]) -> Any:
    store = NamedDataStore()
    for key, data in named_data.items():
        store.add_named_data(key, _Borrowed(memoryview(data)), DATA_ALIGNMENT)
    return store.get_named_data_store_output()


def lowered_module(
    program: ExportedProgram | ShapeStub,
    backend_id: str,
    blob: bytes,
    compile_specs: Mapping[str, bytes],
    named_data: Mapping[str, bytes | memoryview],
) -> torch.nn.Module:
    specs = [CompileSpec(key, value) for key, value in compile_specs.items()]
    module = LoweredBackendModule(program, backend_id, blob, specs, as_store_output(named_data))
    module.meta = {"debug_handle_map": {}}
    return module


def edge_manager(
    programs: Mapping[str, ExportedProgram], constant_methods: Mapping[str, Any] | None = None
) -> Any:
    """An `EdgeProgramManager` for programs that already consist of kernel and delegate calls."""
    # Every tensor is contiguous and every op has a kernel, so neither needs checking again.
    config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True)
    for program in programs.values():
        program._verifiers = [EXIREdgeDialectVerifier(config, class_only=True)]
        for module in program.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, GraphModule) else ():
                # As an edge op, one that only writes to a cache would be taken for dead code.
                writes = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
                if node.op == "call_function" and should_lower_to_edge(node.target) and not writes:
                    node.target = aten_to_edge(node.target)
    manager = EdgeProgramManager(dict(programs), dict(constant_methods or {}) or None, config)
    names = {k: [n.name for n in user_inputs(p) if is_tensor(n)] for k, p in programs.items()}
    if several := {method: each for method, each in names.items() if len(each) > 1}:
        notes.add(manager._named_data_store, notes.INPUT_NAMES, several)
    for key in (notes.INTEGER_IO, notes.GUARDS):
        found = {method: p.graph_module.meta.get(key) for method, p in programs.items()}
        if noted := {method: each for method, each in found.items() if each}:
            notes.add(manager._named_data_store, key, noted)
    return manager


class _ContiguousOutVariants(ToOutVarPass):
    """Kernels write row-major results, whatever strides PyTorch would give theirs."""

    def call(self, module: GraphModule) -> Any:
        given = {id(node.meta.get("spec")) for node in module.graph.find_nodes(op="placeholder")}
        for node in module.graph.nodes:
            for spec in leaves(node.meta.get("spec")):
                is_result = type(spec) is TensorSpec and id(spec) not in given
                if is_result and list(spec.dim_order) != sorted(spec.dim_order):
                    spec.dim_order = tuple(range(len(spec.shape)))
                    spec.stride = contiguous_stride_from_shape(spec.shape)
        return super().call(module)


def to_executorch(
    programs: Mapping[str, ExportedProgram],
    banks: Sequence[int] = (),
    constant_methods: Mapping[str, Any] | None = None,
) -> Any:
    """An `ExecutorchProgramManager`, whose `buffer` is the .pte."""
    config = ExecutorchBackendConfig(
        memory_planning_pass={
            name: Planning(ArenaPlanner(banks, state))
            for name, state in state_arenas(programs).items()
        },
        to_out_var_pass=_ContiguousOutVariants(),
    )
    for program in programs.values():
        drop_text(program)
        program._graph_signature = SettledSignature.of(program.graph_signature)
    lacks_copy = any(program.graph_module.meta.get(LACKS_COPY) for program in programs.values())
    with (
        warnings.catch_warnings(),
        emitting_loops(),
        keeping_lengths(),
        taking_shortcuts(),
        writing_by_clone(lacks_copy),
    ):
        # It is about buffers that start as garbage, and ours are marked to be initialized.
        warnings.filterwarnings("ignore", "Mutation on a buffer")
        return edge_manager(programs, constant_methods).to_executorch(config)


def file_of(manager: Any) -> Any:
    """What `deserialize` would make of the manager's buffer."""
    return PTEFile(
        manager.executorch_program, manager._emitter_output.mutable_data, manager._named_data
    )


def etrecord(programs: Mapping[str, ExportedProgram], manager: Any) -> bytes:
    """What the Inspector needs to tie an ETDump of the manager's program to these graphs."""
    from executorch.devtools.etrecord import ETRecord

    record, file = ETRecord(edge_dialect_program=dict(programs)), io.BytesIO()
    record.add_executorch_program(manager)
    record.save(file)
    return file.getvalue()


def named_data_store(contents: Any) -> Any:
    """A store that starts with a `PTEFile`'s named data."""
    store = NamedDataStore()
    if contents:
        store.merge_named_data_store(contents)
    return store


def write_ptd(store: Any) -> bytes:
    return bytes(FlatTensorSerializer().serialize(DataPayload(store.buffers, store.pte_data)))


def read_ptd(ptd: bytes) -> dict[str, bytes]:
    # The reader takes a file that is cut short, and gives less data than there should be.
    offset, size = (int.from_bytes(ptd[at : at + 8], "little") for at in (32, 40))
    if size and len(ptd) < offset + size:
        raise ValueError("truncated")
    payload = FlatTensorSerializer().deserialize(Cord(ptd))
    return {key: payload.buffers[entry.buffer_index] for key, entry in payload.named_data.items()}


def deserialize(pte: bytes) -> Any:
    """A `PTEFile`: its `program`, `mutable_data` and `named_data`."""
    file = deserialize_pte_binary(pte)
    # Segments that are all empty stay listed, and would take the place of those written later.
    file.program.segments = []
    return file


def reserialize(file: Any) -> bytes:
    """The inverse of `deserialize`."""
    return shared_bytes.serialize(file)


def bytes_of(manager: Any) -> bytes:
    """The manager's .pte, in which nothing is stored twice."""
    file = file_of(manager)
    return shared_bytes.serialize(file) if shared_bytes.shared_buffers(file) else manager.buffer


def kernel_name(op: Any) -> str | None:
    """The name of the kernel that would run `op`, if the op has an out variant."""
    try:
        return _out_variant_name(op) if isinstance(op, torch._ops.OpOverload) else None
    except (RuntimeError, AssertionError, AttributeError):
        return None


@functools.cache
def _out_variant_name(op: Any) -> str:
    variant = aten_to_edge(op).to_out_variant()._schema
    return f"{variant.name}.{variant.overload_name}"
