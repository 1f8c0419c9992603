"""Hands host graphs to ExecuTorch's own compiler and tools.

Importing this takes seconds, so a plain lowering does not.
"""

import io
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager, memory
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.delegate import executorch_call_delegate as CALL_DELEGATE
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge, should_lower_to_edge
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch._prims_common import make_contiguous_strides_for
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from lowerdeck.ir.nodes import arg
from lowerdeck.passes.managing.dialects import graph_modules
from lowerdeck.pte import calls, notes
from lowerdeck.pte.container import Data
from lowerdeck.pte.emitter import Emitted
from lowerdeck.pte.flatbuffer import ALIGNMENT
from lowerdeck.pte.instructions import DebugInfo

__all__ = ["CALL_DELEGATE", "as_store_output", "edge_manager", "etrecord"]


def as_store_output(named_data: Mapping[str, Data]) -> Any:
    """Named data, as a backend's `preprocess` gives it."""
    store = NamedDataStore()
    for key, data in named_data.items():
        store.add_named_data(key, bytes(data), ALIGNMENT)
    return store.get_named_data_store_output()


def edge_manager(
    programs: Mapping[str, ExportedProgram], constant_methods: Mapping[str, Any] | None = None
) -> Any:
    """An `EdgeProgramManager` for host graphs, which are changed to the edge dialect."""
    # Every tensor is contiguous and every op has a kernel, so neither needs checking again.
    config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True)
    for program in programs.values():
        program._verifiers = [EXIREdgeDialectVerifier(config, class_only=True)]
        for store in (program.constants, program.state_dict):
            store.update({name: _row_major(data) for name, data in store.items()})
        for module in graph_modules(program.graph_module):
            for node in list(module.graph.nodes):
                _to_edge(module, node)
            module.recompile()
    manager = EdgeProgramManager(dict(programs), dict(constant_methods or {}) or None, config)
    manager._named_data_store.merge_named_data_store(as_store_output(notes.about(programs)))
    return manager


def _row_major(data: torch.Tensor) -> torch.Tensor:
    """ExecuTorch also reads the strides of unit dimensions, which `contiguous` leaves alone."""
    strides = make_contiguous_strides_for(data.shape)
    return data if data.stride() == strides else data.contiguous().as_strided(data.shape, strides)


def _to_edge(module: GraphModule, node: Node) -> None:
    if node.target is calls.scratch:
        node.target, node.args = memory.alloc, ((node.args, torch.uint8),)
    elif node.target is calls.row_major:
        node.target = torch.ops.dim_order_ops._to_dim_order_copy.default
        node.kwargs = {"dim_order": [0, 1, 2, 3]}
    elif node.target is calls.call_delegate:
        call, name = arg(node), f"lowered_module_{len(module._modules)}"
        specs = [CompileSpec(key, value) for key, value in call.compile_specs.items()]
        data = as_store_output(call.named_data)
        lowered = LoweredBackendModule(call.program, call.backend_id, call.blob, specs, data)
        lowered.meta = {"debug_handle_map": {}}
        module.add_module(name, lowered)
        with module.graph.inserting_before(node):
            node.update_arg(0, module.graph.get_attr(name))
        node.target = CALL_DELEGATE
    # As an edge op, one that only writes to a cache would be taken for dead code.
    writes = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
    if node.op == "call_function" and should_lower_to_edge(node.target) and not writes:
        node.target = aten_to_edge(node.target)


def etrecord(programs: Mapping[str, ExportedProgram], emitted: Emitted) -> bytes:
    """What the Inspector needs to tie an ETDump of the emitted program to these graphs."""
    from executorch.devtools.etrecord import ETRecord

    def by_call(describe: Callable[[DebugInfo], Any]) -> dict[str, dict[int, Any]]:
        return {
            method: {at: found for at, call in each.items() if (found := describe(call))}
            for method, each in emitted.debug.items()
        }

    maps = SimpleNamespace(
        debug_handle_map=by_call(lambda c: c.handles if c.backend_id else c.handles[0]),
        delegate_map=by_call(lambda c: c.backend_id and {"name": c.backend_id, "delegate_map": {}}),
        instruction_id_to_num_outs_map=by_call(lambda c: c.backend_id and c.output_count),
    )
    record, file = ETRecord(edge_dialect_program=dict(programs)), io.BytesIO()
    record.add_executorch_program(maps)
    record.save(file)
    return file.getvalue()
