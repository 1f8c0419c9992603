"""What ExecuTorch's runtime can do and its emitter cannot: loops, and methods without tensors."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from executorch.exir import memory_planning, schema
from executorch.exir.emit._emitter import _Emitter
from executorch.exir.pass_base import ExportPass
from executorch.exir.tensor import TensorSpec
from torch.export import ExportedProgram
from torch.fx import GraphModule

from lowerdeck.ir.lengths import from_data
from lowerdeck.ir.nodes import leaves
from lowerdeck.ir.program import inputs_with_specs, is_text, results
from lowerdeck.pte.width import LinearMemoryPlanning
from lowerdeck.util import limits


class Planning(LinearMemoryPlanning):
    """ExecuTorch's check of the plan takes for granted that some output is a tensor.

    Nor does it ask whether a tensor's largest shape fits the file format.
    """

    def run(self, module: GraphModule, signature: Any = None) -> Any:
        for spec in leaves([node.meta.get("spec") for node in module.graph.nodes]):
            if isinstance(spec, TensorSpec) and all(isinstance(n, int) for n in spec.shape):
                limits.require_plannable("a tensor", spec.shape, spec.nbytes())
        meta = module.graph.output_node().meta
        if not any(isinstance(spec, TensorSpec) for spec in leaves(meta["spec"])):
            meta["spec"] = [TensorSpec.from_tensor(torch.empty(0), const=True)]
        return super().run(module, signature)


def drop_text(program: ExportedProgram) -> None:
    signature, output = program.graph_signature, program.graph.output_node()
    for node, spec in inputs_with_specs(program):
        if is_text(node.meta.get("val")):
            program.graph.erase_node(node)
            signature.input_specs.remove(spec)
    pairs = zip(results(program.graph), signature.output_specs, strict=True)
    kept = [(result, spec) for result, spec in pairs if not is_text(result)]
    output.args, signature.output_specs[:] = (tuple(r for r, _ in kept),), [s for _, s in kept]
    program.graph_module.recompile()


@contextlib.contextmanager
def emitting_loops() -> Iterator[None]:
    """The runtime has the jumps that `torch.while_loop` needs, and only the emitter lacks it."""
    loop, emit_other = torch.ops.higher_order.while_loop, _Emitter._emit_control_flow

    def emit(self: Any, target: Any, args: Any, kwargs: Any) -> Any:
        return _emit_loop(self, *args) if target is loop else emit_other(self, target, args, kwargs)

    with (
        mock.patch.object(_Emitter, "_emit_control_flow", emit),
        mock.patch.object(memory_planning, "exir_while", loop),
    ):
        yield


@contextlib.contextmanager
def writing_by_clone(wanted: bool) -> Iterator[None]:
    """A runtime without `copy_` can still write a buffer, as the `out` of a `clone`."""
    emit_other = _Emitter._emit_operator

    def emit(self: Any, target: Any, args: Any, kwargs: Any) -> Any:
        if wanted and target is torch.ops.aten.copy_.default:
            return emit_other(self, torch.ops.aten.clone.out, (args[1],), {"out": args[0]})
        return emit_other(self, target, args, kwargs)

    with mock.patch.object(_Emitter, "_emit_operator", emit):
        yield


@contextlib.contextmanager
def keeping_lengths() -> Iterator[None]:
    """ExecuTorch's passes retrace, which would give each length from the data a new symbol."""
    trace = ExportPass._fx

    def trace_or_keep(self: Any, kind: str, target: Any, args: Any, kwargs: Any, meta: Any) -> Any:
        known = meta.data.get("val")
        if not from_data([known, *(getattr(x, "data", None) for x in leaves(args))]):
            return trace(self, kind, target, args, kwargs, meta)
        with mock.patch.object(self.interpreter, kind, lambda *_: known):
            return trace(self, kind, target, args, kwargs, meta)

    with mock.patch.object(ExportPass, "_fx", trace_or_keep):
        yield


def _emit_loop(emitter: Any, test: GraphModule, body: GraphModule, first: Any, rest: Any) -> Any:
    """The loop's results hold the carried values, which each round copies its own into."""
    carried = [emitter._emit_spec(spec) for spec in emitter.node.meta["spec"]]
    instructions = emitter.chain.instructions
    clone, _ = emitter._get_operator("aten::clone", "out")
    nothing, never = (
        emitter._emit_evalue(schema.EValue(v)) for v in (schema.Null(), schema.Bool(False))
    )

    def here() -> int:
        return emitter.instruction_start_offset + len(instructions)

    def carry(values: Any) -> None:
        for value, slot in zip(values, carried, strict=True):
            call = schema.KernelCall(clone, [value.id, nothing.id, slot.id, slot.id])
            instructions.append(schema.Instruction(call))

    def inline(module: GraphModule) -> Any:
        states = emitter.emitter_state, emitter.program_state
        inner = _Emitter(module, *states, here(), binding_input_values=[*carried, *rest])
        inner.run()
        emitter._merge_chain(inner.chain)
        return inner.concrete_output_ids

    carry(first)
    top = here()
    leave = schema.JumpFalseCall(inline(test)[0].id, 0)
    instructions.append(schema.Instruction(leave))
    carry(inline(body))
    instructions.append(schema.Instruction(schema.JumpFalseCall(never.id, top)))
    leave.destination_instruction = here()
    return carried
