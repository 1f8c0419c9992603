"""The one place that touches ExecuTorch's private names."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import executorch.exir.passes.dim_order_ops_registry
import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager, schema
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.delegate import executorch_call_delegate as CALL_DELEGATE
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge, should_lower_to_edge
from executorch.exir.tensor import get_scalar_type
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

if TYPE_CHECKING:
    from lowerdeck.target import Delegate

__all__ = ["CALL_DELEGATE", "get_scalar_type", "schema"]

# The order matters: with the quantized kernels loaded first, XNNPACK misreads the processor's
# features and runs several times slower. They also bring their ops' out variants.
importlib.import_module("executorch.extension.pybindings.portable_lib")
importlib.import_module("executorch.kernels.quantized")

TO_DIM_ORDER = torch.ops.dim_order_ops._to_dim_order_copy.default
_DATA_ALIGNMENT = 16


class ShapeStub:
    """Stands for a partition's program while ExecuTorch retraces the graph around it.

    It computes nothing, which is what makes emission fast, so it must never reach a user.
    """

    def __init__(self, outputs: Sequence[tuple[Any, torch.dtype]]) -> None:
        self._outputs = outputs
        self.graph = Graph()
        self.graph.output([None] * len(outputs))

    def module(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        return lambda *_: tuple(torch.empty(shape, dtype=dtype) for shape, dtype in self._outputs)


def lowered_module(program: ExportedProgram | ShapeStub, delegate: "Delegate") -> torch.nn.Module:
    store = NamedDataStore()
    for key, data in delegate.named_data.items():
        store.add_named_data(key, data, _DATA_ALIGNMENT)
    specs = [CompileSpec(key, value) for key, value in delegate.compile_specs.items()]
    named_data = store.get_named_data_store_output()
    module = LoweredBackendModule(program, delegate.backend_id, delegate.blob, specs, named_data)
    module.meta = {"debug_handle_map": {}}
    return module


def edge_manager(programs: Mapping[str, ExportedProgram]) -> Any:
    """An `EdgeProgramManager` for programs that already consist of kernel and delegate calls."""
    # Every tensor is contiguous and every op has a kernel, so neither needs checking again.
    config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True)
    for program in programs.values():
        program._verifiers = [EXIREdgeDialectVerifier(config, class_only=True)]
        for module in program.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, GraphModule) else ():
                if node.op == "call_function" and should_lower_to_edge(node.target):
                    node.target = aten_to_edge(node.target)
    return EdgeProgramManager(dict(programs), compile_config=config)


def serialize(programs: Mapping[str, ExportedProgram]) -> bytes:
    return edge_manager(programs).to_executorch().buffer


def deserialize(pte: bytes) -> Any:
    """A `PTEFile`: its `program`, `mutable_data` and `named_data`."""
    return deserialize_pte_binary(pte)


def reserialize(file: Any) -> bytes:
    """The inverse of `deserialize`."""
    return bytes(serialize_pte_binary(file))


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
