"""Copies, builds and reads `ExportedProgram`s without retracing them or copying weights."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch._export.verifier import TrainingIRVerifier
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils import _pytree as pytree

from lowerdeck.ir.nodes import is_tensor

# In a graph module's `meta`: the `Treatment` of its ops, by their origins' names.
TREATMENTS = "lowerdeck.treatments"


def copy_program(program: ExportedProgram) -> ExportedProgram:
    """A copy whose graph, signature and dictionaries can be edited. Tensors are shared."""
    graph = Graph()
    graph.output(graph.graph_copy(program.graph, {}))
    signature = program.graph_signature
    clone = with_graph(program, graph, _copy_specs(signature.input_specs), signature.output_specs)
    clone._state_dict, clone._constants = dict(program.state_dict), dict(program.constants)
    return clone


def with_graph(
    program: ExportedProgram,
    graph: Graph,
    input_specs: list[InputSpec],
    output_specs: Sequence[OutputSpec],
    root: torch.nn.Module | None = None,
) -> ExportedProgram:
    """A program that is called like `program` but has another graph, and no tensors yet.

    This avoids the constructor, whose validation and code generation cost as much as a pass.
    """
    clone = copy.copy(program)
    clone._graph_module = _LazyGraphModule(root or program.graph_module, graph)
    meta = program.graph_module.meta
    clone._graph_module.meta = meta | {TREATMENTS: dict(meta.get(TREATMENTS, {}))}
    clone._graph_signature = ExportGraphSignature(input_specs, _copy_specs(output_specs))
    clone._state_dict, clone._constants = {}, {}
    clone._range_constraints = dict(program.range_constraints)
    clone._module_call_graph = program.module_call_graph[:1]
    clone._verifiers = [TrainingIRVerifier]
    return clone


def flat_program(
    like: ExportedProgram, graph: Graph, root: torch.nn.Module | None = None
) -> ExportedProgram:
    """A program in which all of the graph's placeholders and results are the user's."""
    inputs = [InputSpec(InputKind.USER_INPUT, _argument(n), None) for n in placeholders(graph)]
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, _argument(n), None) for n in results(graph)]
    program = with_graph(like, graph, inputs, outputs, root)
    in_spec = pytree.tree_structure(((0,) * len(inputs), {}))
    out_spec = pytree.tree_structure((0,) * len(outputs))
    program._module_call_graph = [
        ModuleCallEntry("", ModuleCallSignature([], [], in_spec, out_spec))
    ]
    program._example_inputs, program._guards_code = None, []
    return program


def adopt(program: ExportedProgram, result: ExportedProgram | GraphModule) -> None:
    """Make `program`, and so every shallow copy of it, hold what a pass returned."""
    if isinstance(result, ExportedProgram):
        mine, theirs = program.graph_signature, result.graph_signature
        mine.input_specs[:], mine.output_specs[:] = theirs.input_specs, theirs.output_specs
        for name in ("state_dict", "constants", "range_constraints"):
            store, fresh = getattr(program, name), dict(getattr(result, name))
            store.clear()
            store.update(fresh)
    module = result.graph_module if isinstance(result, ExportedProgram) else result
    adopt_module(program.graph_module, module)
    sync_signature(program)


def adopt_module(module: GraphModule, result: GraphModule) -> None:
    if result is module:
        return
    for name, child in result.named_children():
        setattr(module, name, child)
    for node in result.graph.find_nodes(op="get_attr"):
        root = node.target.split(".")[0]
        setattr(module, root, getattr(result, root))
    module.meta.update(result.meta)
    module.graph = result.graph


def sync_signature(program: ExportedProgram) -> None:
    """Follow renamed placeholders and replaced results, which the signature knows by name."""
    signature = program.graph_signature
    renamed = {}
    for spec, node in zip(signature.input_specs, placeholders(program.graph), strict=True):
        if not isinstance(spec.arg, ConstantArgument):
            renamed[spec.arg.name], spec.arg.name = node.name, node.name
    for output, result in zip(signature.output_specs, results(program.graph), strict=True):
        if not isinstance(result, Node):
            output.arg = _argument(result)
        elif output.arg.name != result.name:
            output.arg = dataclasses.replace(output.arg, name=result.name)
        if output.kind == OutputKind.USER_INPUT_MUTATION:
            output.target = renamed.get(output.target or "", output.target)


def placeholders(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def results(graph: Graph) -> list[Any]:
    returned = graph.output_node().args[0]
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def inputs_with_specs(program: ExportedProgram) -> list[tuple[Node, InputSpec]]:
    specs = program.graph_signature.input_specs
    return list(zip(placeholders(program.graph), specs, strict=True))


def user_inputs(program: ExportedProgram) -> list[Node]:
    return [node for node, spec in inputs_with_specs(program) if spec.kind == InputKind.USER_INPUT]


def user_outputs(program: ExportedProgram, values: Sequence[Any]) -> list[Any]:
    """Those of a graph's results that the model returns, without the writes to state."""
    specs = program.graph_signature.output_specs
    return [v for v, s in zip(values, specs, strict=True) if s.kind == OutputKind.USER_OUTPUT]


def written_inputs(program: ExportedProgram) -> list[int]:
    """The positions of the inputs that a functional program writes to, in its results' order."""
    names, specs = [n.name for n in user_inputs(program)], program.graph_signature.output_specs
    return [names.index(str(s.target)) for s in specs if s.kind == OutputKind.USER_INPUT_MUTATION]


def unchanged_buffers(program: ExportedProgram) -> set[int]:
    """The positions of the results that give a buffer back as it came, and so need no write."""
    buffers = {spec.target: node for node, spec in inputs_with_specs(program)}
    pairs = enumerate(
        zip(results(program.graph), program.graph_signature.output_specs, strict=True)
    )
    return {
        position
        for position, (result, spec) in pairs
        if spec.kind == OutputKind.BUFFER_MUTATION and result is buffers[spec.target]
    }


def is_text(value: Any) -> bool:
    """Export fixes a string argument or result, and the runtime passes none. A .pte omits it."""
    return isinstance(value, str)


def _copy_specs(specs: Sequence[Any]) -> list[Any]:
    return [dataclasses.replace(spec, arg=dataclasses.replace(spec.arg)) for spec in specs]


def _argument(value: Any) -> Any:
    if not isinstance(value, Node):
        return ConstantArgument("", value)
    return TensorArgument(value.name) if is_tensor(value) else SymIntArgument(value.name)


def is_channels_last(value: torch.Tensor) -> bool:
    """Whether a tensor's memory really is NHWC, and not also plain row-major."""
    return (
        value.ndim == 4
        and not value.is_contiguous()
        and value.is_contiguous(memory_format=torch.channels_last)
    )
