"""Create, read, change and delete the placeholders that stand for a program's constant tensors.

Everything here edits the signature's lists and the state dictionaries in place, so a program and
its shallow copies stay in agreement.
"""

import itertools
import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node

from lowerdeck.errors import InputError
from lowerdeck.ir.shapes import fake_mode_of, make_fake

__all__ = [
    "create_constant_placeholder",
    "create_mutable_buffer",
    "delete_constant_placeholder",
    "get_constant_tensor",
    "get_param_tensor",
    "is_constant_placeholder",
    "is_get_attr_node",
    "is_param_node",
    "reserve_node_names",
    "set_param_tensor",
]

CONSTANT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def is_constant_placeholder(exp_program: ExportedProgram, node: Node) -> bool:
    """Whether `node` stands for a parameter, a buffer or a lifted constant."""
    spec = _spec_of(exp_program, node)
    return spec is not None and spec.kind in CONSTANT_KINDS


def get_constant_tensor(exp_program: ExportedProgram, node: Node) -> torch.Tensor:
    """The tensor that a constant placeholder stands for."""
    return stored_tensor(exp_program, _constant_spec(exp_program, node))


def is_get_attr_node(node: Node) -> bool:
    """Whether `node` reads an attribute of its module, as constants of an unlifted graph do."""
    return isinstance(node, Node) and node.op == "get_attr"


def is_param_node(exp_prog: ExportedProgram, node: Node) -> bool:
    """Whether `node` is a constant placeholder, or reads an attribute."""
    return is_get_attr_node(node) or is_constant_placeholder(exp_prog, node)


def get_param_tensor(exp_prog: ExportedProgram, node: Node | None) -> torch.Tensor | None:
    """The tensor of a node for which `is_param_node` holds. An absent operand gives None."""
    if node is None:
        return None
    if is_get_attr_node(node):
        return getattr(*_attribute_of(exp_prog, node))
    return get_constant_tensor(exp_prog, node)


def set_param_tensor(exp_prog: ExportedProgram, node: Node, data: torch.Tensor) -> None:
    """Make a node for which `is_param_node` holds stand for `data`. The old tensor is untouched."""
    _require_tensor(node.name, data)
    old = get_param_tensor(exp_prog, node)
    if isinstance(old, torch.nn.Parameter):
        data = torch.nn.Parameter(data, old.requires_grad and data.is_floating_point())
    if is_get_attr_node(node):
        setattr(*_attribute_of(exp_prog, node), data)
        holders = [node]
    else:
        spec = _constant_spec(exp_prog, node)
        store_of(exp_prog, spec)[spec.target] = data
        specs = exp_prog.graph_signature.input_specs
        names = {other.arg.name for other in specs if other.target == spec.target}
        holders = [other for other in node.graph.nodes if other.name in names]
    for holder in holders:
        holder.meta["val"] = _fake_like(node.graph, data)


def reserve_node_names(graph_module: GraphModule) -> None:
    """Keep new nodes from taking the names that export gave to nodes behind the graph's back."""
    graph = graph_module.graph
    graph._graph_namespace._used_names.update(node.name for node in graph.nodes)


def create_mutable_buffer(exp_program: ExportedProgram, name: str, data: torch.Tensor) -> Node:
    """Add a buffer that the program writes back, at first with its own value.

    Its placeholder and its output get their places here. "b_cache" is stored as "cache".
    """
    _require_tensor(name, data)
    target = name.removeprefix("b_")
    graph, signature = exp_program.graph, exp_program.graph_signature
    _require_usable(name, target.strip())
    if target in exp_program.state_dict or target in exp_program.constants:
        raise InputError(f"{target!r} already exists in the program")
    placeholders, output = _placeholders(exp_program, graph), graph.output_node()
    position = _first_of(signature.input_specs, InputKind.CONSTANT_TENSOR, InputKind.USER_INPUT)
    reserve_node_names(exp_program.graph_module)
    with graph.inserting_before(placeholders[position - 1].next if position else None):
        node = graph.create_node("placeholder", name, name=name.replace(".", "_"))
    node.meta["val"] = _fake_like(graph, data)
    spec = InputSpec(InputKind.BUFFER, TensorArgument(""), target, persistent=True)
    register(exp_program, node, spec, data, position)

    slot = _first_of(signature.output_specs, OutputKind.USER_INPUT_MUTATION, OutputKind.USER_OUTPUT)
    written = OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(node.name), target)
    signature.output_specs.insert(slot, written)
    returned = list(output.args[0])
    output.args = ((*returned[:slot], node, *returned[slot:]),)
    return node


def create_constant_placeholder(
    exp_program: ExportedProgram,
    graph: Graph,
    name: str,
    kind: InputKind,
    data: torch.Tensor,
    persistent_buffer: bool | None = None,
) -> Node:
    """Add a constant at the graph's insertion point, or return the node that already holds it."""
    if kind not in CONSTANT_KINDS:
        raise InputError(f"{name!r}: {kind} is not a parameter, buffer or constant tensor")
    if kind == InputKind.BUFFER and persistent_buffer is None:
        raise InputError(f"{name!r} is a buffer, so persistent_buffer must be True or False")
    _require_tensor(name, data)
    _require_usable(name, name)
    persistent = persistent_buffer if kind == InputKind.BUFFER else None
    specs = exp_program.graph_signature.input_specs
    for node, spec in zip(_placeholders(exp_program, graph), specs, strict=True):
        if spec.target == name:
            if (spec.kind, spec.persistent) != (kind, persistent):
                raise InputError(f"{name!r} already exists as another kind of constant")
            _require_same_data(name, stored_tensor(exp_program, spec), data)
            return node
    spec = InputSpec(kind, TensorArgument(""), name, persistent)
    for store in (exp_program.state_dict, exp_program.constants):
        if name in store:
            if store is not store_of(exp_program, spec):
                raise InputError(f"{name!r} already exists as another kind of constant")
            _require_same_data(name, store[name], data)

    node = graph.create_node("placeholder", name, name=name.replace(".", "_"))
    earlier = list(itertools.takewhile(lambda other: other is not node, graph.nodes))
    if any(other.op != "placeholder" for other in earlier) or any(
        before.kind == InputKind.USER_INPUT for before in specs[: len(earlier)]
    ):
        graph.erase_node(node)
        raise InputError(
            f"cannot create {name!r} after a user input or an op: "
            "move the graph's insertion point before the first user input"
        )
    node.meta["val"] = _fake_like(graph, data)
    if kind == InputKind.PARAMETER and not isinstance(data, torch.nn.Parameter):
        data = torch.nn.Parameter(data, requires_grad=False)
    register(exp_program, node, spec, data, len(earlier))
    return node


def delete_constant_placeholder(exp_program: ExportedProgram, node: Node) -> None:
    """Remove an unused constant, and its tensor unless another placeholder shares it."""
    spec = _constant_spec(exp_program, node)
    if node.users:
        users = ", ".join(user.name for user in node.users)
        raise InputError(f"cannot delete {node.name!r}: it is still used by {users}")
    if spec.target in mutated_targets(exp_program):
        raise InputError(f"cannot delete {node.name!r}: the program writes to it")
    node.graph.erase_node(node)
    unregister(exp_program, {spec.arg.name})


def register(
    program: ExportedProgram, node: Node, spec: InputSpec, data: torch.Tensor, position: int
) -> None:
    """Enter a new placeholder in the signature and store its tensor, without any check."""
    # The target becomes an argument name in generated code, and fx has made the name a legal one.
    node.target = spec.arg.name = node.name
    program.graph_signature.input_specs.insert(position, spec)
    store_of(program, spec)[spec.target] = data


def unregister(program: ExportedProgram, names: set[str]) -> None:
    """Drop erased placeholders from the signature, with the tensors that only they used."""
    specs = program.graph_signature.input_specs
    dropped = [spec for spec in specs if spec.arg.name in names]
    specs[:] = [spec for spec in specs if spec.arg.name not in names]
    shared = {spec.target for spec in specs}
    for spec in dropped:
        if spec.target not in shared:
            store_of(program, spec).pop(spec.target, None)


def stored_tensor(program: ExportedProgram, spec: InputSpec) -> torch.Tensor:
    assert spec.target is not None
    store = program.state_dict if spec.target in program.state_dict else program.constants
    return store[spec.target]


def mutated_targets(program: ExportedProgram) -> set[str]:
    """The buffers, parameters and inputs that a functional program writes back."""
    return {spec.target for spec in program.graph_signature.output_specs if spec.target}


def store_of(program: ExportedProgram, spec: InputSpec) -> dict:
    in_state = spec.kind == InputKind.PARAMETER or spec.persistent
    return program.state_dict if in_state else program.constants


def _placeholders(program: ExportedProgram, graph: Graph) -> list[Node]:
    found = [node for node in graph.nodes if node.op == "placeholder"]
    if len(found) != len(program.graph_signature.input_specs):
        raise InputError("the graph's placeholders do not match the program's signature")
    return found


def _first_of(specs: list[Any], *kinds: InputKind | OutputKind) -> int:
    return next((index for index, spec in enumerate(specs) if spec.kind in kinds), len(specs))


def _fake_like(graph: Graph, data: torch.Tensor) -> torch.Tensor:
    return make_fake(fake_mode_of(graph), data.shape, data.dtype, data.stride())


def _attribute_of(program: ExportedProgram, node: Node) -> tuple[torch.nn.Module, str]:
    """The module that holds what a `get_attr` node reads, and its name there."""
    path, _, name = str(node.target).rpartition(".")
    root = node.graph.owning_module
    if not hasattr(root, str(node.target).partition(".")[0]):
        root = program.graph_module
    return operator.attrgetter(path)(root) if path else root, name  # type: ignore[return-value]


def _require_tensor(name: str, data: object) -> None:
    if not isinstance(data, torch.Tensor):
        raise InputError(f"{name!r}: data must be a tensor, not {type(data).__name__}")


def _require_usable(name: str, target: str) -> None:
    if not all(target.split(".")):
        raise InputError(f"{name!r} is not a usable name: it has an empty part")


def _spec_of(program: ExportedProgram, node: Node) -> InputSpec | None:
    if node.op != "placeholder":
        return None
    specs = program.graph_signature.input_specs
    return next((spec for spec in specs if spec.arg.name == node.name), None)


def _constant_spec(program: ExportedProgram, node: Node) -> InputSpec:
    spec = _spec_of(program, node)
    if spec is None or spec.kind not in CONSTANT_KINDS:
        what = "a user input" if spec and spec.kind == InputKind.USER_INPUT else "not a constant"
        raise InputError(f"{node.name!r} is {what}; expected a parameter, buffer or constant")
    return spec


def _require_same_data(name: str, stored: torch.Tensor, data: torch.Tensor) -> None:
    alike = stored.shape == data.shape and stored.dtype == data.dtype
    if not (alike and ((stored == data) | (stored.isnan() & data.isnan())).all()):
        raise InputError(f"{name!r} already exists with other data")
