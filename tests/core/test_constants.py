import copy
import inspect

import pytest
import torch
from executorch.backends.transforms import utils as stock
from executorch.exir import to_edge
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.pass_manager import ExportedProgramPassManager
from executorch.runtime import Runtime
from torch import nn
from torch.export.graph_signature import InputKind
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from lowerdeck import InputError, PassManager, constants
from lowerdeck.constants import (
    create_constant_placeholder,
    delete_constant_placeholder,
    get_constant_tensor,
    is_constant_placeholder,
)
from toolkit import assert_matches, export

KINDS = [
    (InputKind.PARAMETER, None),
    (InputKind.BUFFER, True),
    (InputKind.BUFFER, False),
    (InputKind.CONSTANT_TENSOR, None),
]
MANAGERS = [PassManager, ExportedProgramPassManager]
X, DATA = torch.randn(2, 3), torch.tensor([1.0, 2.0, 3.0])


def linear():
    return export(nn.Linear(3, 3), X)


def node_named(program, name):
    return next(node for node in program.graph.nodes if node.name == name)


def create(
    program, name, kind=InputKind.CONSTANT_TENSOR, persistent=None, data=DATA, before="p_bias"
):
    with program.graph.inserting_before(node_named(program, before)):
        return create_constant_placeholder(program, program.graph, name, kind, data, persistent)


def state(program):
    specs = copy.deepcopy(program.graph_signature.input_specs)
    return str(program.graph), specs, list(program.state_dict), list(program.constants)


@pytest.mark.parametrize(("kind", "persistent"), KINDS)
@pytest.mark.parametrize("name", ["shift", "0.block.shift", "9", "input", "class"])
def test_created_constant_is_usable(kind, persistent, name, tmp_path):
    program = linear()
    expected = X @ program.state_dict["weight"].T + DATA
    node = create(program, name, kind, persistent)
    node_named(program, "linear").update_arg(2, node)
    program.graph_module.recompile()
    program.validate()

    placeholders = [n.name for n in program.graph.nodes if n.op == "placeholder"]
    assert [spec.arg.name for spec in program.graph_signature.input_specs] == placeholders
    assert placeholders.index(node.name) == 1
    assert is_constant_placeholder(program, node)
    assert torch.equal(get_constant_tensor(program, node), DATA)
    assert create(program, name, kind, persistent, DATA.clone()) is node
    assert_matches(program.graph_module(*program._graph_module_flat_inputs((X,), {})), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "a", "kind": InputKind.BUFFER}, "persistent_buffer"),
        ({"name": "a", "kind": InputKind.USER_INPUT}, "not a parameter"),
        ({"name": "a", "before": "linear"}, "after a user input"),
        ({"name": "a", "before": "output"}, "after a user input"),
        ({"name": "bias", "kind": InputKind.PARAMETER}, "other data"),
        ({"name": "bias"}, "another kind"),
    ],
)
def test_refused_creation_leaves_the_program_untouched(options, message):
    program = linear()
    before = state(program)
    with pytest.raises(InputError, match=message):
        create(program, **options)
    assert state(program) == before


def test_names_that_differ_only_by_dots_stay_apart():
    program = linear()
    assert create(program, "a.b") is not create(program, "a_b", data=DATA * 2)
    program.validate()


@pytest.mark.parametrize(("name", "message"), [("p_bias", "still used"), ("input", "user input")])
def test_refused_deletion(name, message):
    program = linear()
    before = state(program)
    with pytest.raises(InputError, match=message):
        delete_constant_placeholder(program, node_named(program, name))
    assert state(program) == before
    assert not is_constant_placeholder(program, node_named(program, "input"))


def test_tensor_stays_while_another_placeholder_shares_it():
    program = linear()
    twin = create(program, "twin", InputKind.PARAMETER)
    program.graph_signature.input_specs[1].target = "bias"
    delete_constant_placeholder(program, twin)
    assert "bias" in program.state_dict
    program.validate()


class DeleteFromHeldProgram(PassBase):
    def __init__(self, program, name):
        self.program, self.name = program, name

    def call(self, graph_module):
        delete_constant_placeholder(self.program, node_named(graph_module, self.name))
        return PassResult(graph_module, True)


class DeleteFromGivenProgram(ExportedProgramPassBase):
    def __init__(self, program, name):
        self.name = name

    def call(self, exported_program):
        delete_constant_placeholder(exported_program, node_named(exported_program, self.name))
        return ExportedProgramPassResult(exported_program, True)


@pytest.mark.parametrize("manager", MANAGERS)
@pytest.mark.parametrize("deleter", [DeleteFromHeldProgram, DeleteFromGivenProgram])
@pytest.mark.parametrize(("kind", "persistent"), KINDS)
def test_deletion_inside_a_pass(manager, deleter, kind, persistent):
    program = linear()
    expected = program.module()(X)
    node = create(program, "spare", kind, persistent)
    result = manager([deleter(program, node.name)])(program).exported_program
    for each in (result, program):
        each.validate()
        assert "spare" not in {*each.state_dict, *each.constants}
        assert_matches(each.module()(X), expected)


@pytest.mark.parametrize("manager", MANAGERS)
@pytest.mark.parametrize(("kind", "persistent"), KINDS)
def test_replacing_a_constant_inside_a_pass(manager, kind, persistent):
    program = linear()
    expected = X @ program.state_dict["weight"].T + DATA

    def swap_bias(graph_module):
        old = node_named(graph_module, "p_bias")
        old.replace_all_uses_with(create(program, "0.bias", kind, persistent))
        delete_constant_placeholder(program, old)
        return PassResult(graph_module, True)

    assert_matches(manager([swap_bias])(program).exported_program.module()(X), expected)


def test_every_stock_helper_is_here_with_its_arguments():
    helpers = [
        each
        for name, each in inspect.getmembers(stock, inspect.isfunction)
        if each.__module__ == stock.__name__ and not name.startswith("_")
    ]
    assert len(helpers) >= 8
    for theirs in helpers:
        ours = getattr(constants, theirs.__name__)
        assert list(inspect.signature(ours).parameters) == list(
            inspect.signature(theirs).parameters
        )


class EveryKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.plain = nn.Parameter(torch.ones(3)), torch.ones(3)
        self.register_buffer("kept", torch.ones(3))
        self.register_buffer("passing", torch.ones(3), persistent=False)

    def forward(self, x):
        return x * self.weight * self.plain * self.kept * self.passing


def test_get_and_set_every_kind_of_constant():
    model, x = EveryKind(), torch.randn(3)
    program = export(model, x)
    found = [node for node in program.graph.nodes if constants.is_param_node(program, node)]
    assert found == [node for node in program.graph.nodes if stock.is_param_node(program, node)]
    assert len(found) == 4 and constants.get_param_tensor(program, None) is None
    for node in found:
        assert constants.get_param_tensor(program, node) is stock.get_param_tensor(program, node)
        constants.set_param_tensor(program, node, torch.full([1], 2.0))
        assert node.meta["val"].shape == (1,)
    program.validate()
    assert_matches(program.module()(x), x * 16)
    assert_matches(model(x), x)
    with pytest.raises(InputError, match="a user input"):
        constants.set_param_tensor(program, program.graph.find_nodes(op="placeholder")[-1], x)


def test_get_and_set_an_attribute():
    program = export(nn.Sequential(nn.Linear(3, 3, bias=False)), x := torch.randn(3))
    module = program.module()
    (node,) = filter(constants.is_get_attr_node, module.graph.nodes)
    constants.set_param_tensor(program, node, torch.eye(3))
    assert isinstance(constants.get_param_tensor(program, node), nn.Parameter)
    assert_matches(module(x), x)


def test_reserved_names_are_not_given_again():
    program = export(lambda x: x.relu(), torch.randn(3))
    (x,) = program.graph.find_nodes(op="placeholder")
    x.name = "renamed"
    constants.reserve_node_names(program.graph_module)
    assert program.graph.create_node("placeholder", "other", name="renamed").name != "renamed"


@pytest.mark.filterwarnings("ignore:Mutation on a buffer")
def test_mutable_buffer_keeps_its_value_between_calls():
    x = torch.randn(3)
    program = export(EveryKind(), x)
    total = constants.create_mutable_buffer(program, "b_total", torch.zeros(3))
    program.validate()
    assert program.graph_signature.buffers_to_mutate == {"b_total": "total"}
    with pytest.raises(InputError, match="'total' already exists"):
        constants.create_mutable_buffer(program, "b_total", torch.zeros(3))
    with pytest.raises(InputError, match="not a usable name"):
        constants.create_mutable_buffer(program, " ", torch.zeros(3))

    def accumulate(program):
        output = program.graph.output_node()
        with program.graph.inserting_before(output):
            added = program.graph.call_function(torch.ops.aten.add.Tensor, output.args[0])
            shown = program.graph.call_function(torch.ops.aten.neg.default, (added,))
        added.meta["val"] = shown.meta["val"] = total.meta["val"]
        output.args = ((added, shown),)

    PassManager([accumulate], check_structure=True)(program)
    edge = to_edge(program)
    for node in edge.exported_program().graph.find_nodes(op="placeholder"):
        node.meta["et_init_buffer"] = node.name == "b_total"
    method = Runtime.get().load_program(edge.to_executorch().buffer).load_method("forward")
    assert_matches([method.execute([x])[0].clone() for _ in range(2)], [-x, -2 * x])
