import copy

import pytest
import torch
from executorch.exir.pass_base import ExportedProgramPassResult, ExportPass
from executorch.exir.passes import dead_code_elimination_pass
from torch import nn
from torch.fx.passes.infra.pass_base import PassResult
from torch.fx.passes.infra.pass_manager import PassManager as FxPassManager
from torch.fx.passes.infra.pass_manager import pass_result_wrapper, this_before_that_pass_constraint

from lowerdeck import PassError, PassManager, passes
from lowerdeck.constants import delete_constant_placeholder
from lowerdeck.passes import fuse_batch_norm
from toolkit import assert_matches, export, ops

aten = torch.ops.aten
X = torch.randn(2, 3)


def three_negations():
    return export(lambda x: x.neg().neg().neg().relu(), X)


def named(name, log):
    def record(program):
        log.append(name)

    record.__name__ = name
    return record


def drop_one_negation(program):
    for node in program.graph.find_nodes(op="call_function", target=aten.neg.default)[:1]:
        node.replace_all_uses_with(node.args[0])
        program.graph.erase_node(node)


def explode(program):
    raise KeyError("boom")


def test_constraints_reorder_only_what_they_must():
    log = []
    a, b, c, d = (named(name, log) for name in "abcd")
    manager = PassManager([a, b, c], [(c, "a")])
    manager.add_pass(d)
    manager.add_constraint(this_before_that_pass_constraint(d, c))
    manager(three_negations())
    assert log == ["b", "d", "c", "a"]


def test_cycle_names_its_passes():
    a, b, c = (named(name, []) for name in ("first", "second", "bystander"))
    with pytest.raises(PassError, match="cycle") as error:
        PassManager([a, b, c], [(a, b), (b, a)])(three_negations())
    assert all(name in str(error.value) for name in ("first", "second"))
    assert "bystander" not in str(error.value)


@pytest.mark.parametrize(("steps", "left", "runs"), [(1, 2, 1), (2, 1, 2), (50, 0, 4)])
def test_steps_repeat_until_nothing_changes(steps, left, runs):
    result = PassManager([drop_one_negation], steps=steps)(three_negations())
    assert ops(result.program).count("neg") == left
    assert len(result.records) == runs
    assert result.records[0].nodes_before - result.records[0].nodes_after == 1
    assert result.modified and result.records[0].seconds > 0


def test_instances_share_nothing():
    given = [explode]
    first, second = PassManager(given), PassManager(given)
    first.add_pass(print), first.add_check(print), first.add_constraint(print, explode)
    assert (second.passes, second.checks, second.constraints) == ([explode], [], [])
    assert given == [explode] and not PassManager().passes


class NegToAbs(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        return super().call_operator(
            aten.abs.default if op is aten.neg.default else op, args, kwargs, meta
        )


@pytest.mark.parametrize(
    "each",
    [
        NegToAbs(),
        lambda graph_module: NegToAbs()(graph_module).graph_module,
        lambda program: export(lambda x: x.abs().relu(), X),
        PassManager([NegToAbs(), dead_code_elimination_pass]),
    ],
)
def test_kinds_of_pass(each):
    program = three_negations()
    assert PassManager([each], check_structure=True)(program).modified
    assert_matches(program.module()(X), X.abs())


def test_retracing_pass_that_changes_nothing_ends_the_steps():
    assert len(PassManager([ExportPass()], steps=9)(three_negations()).records) == 1


def test_bare_graph_module():
    module = torch.fx.symbolic_trace(lambda x: torch.relu(x) + 1)

    def relu_to_tanh(gm):
        gm.graph.find_nodes(op="call_function", target=torch.relu)[0].target = torch.tanh

    assert_matches(PassManager([relu_to_tanh])(copy.deepcopy(module)).graph_module(X), X.tanh() + 1)
    with pytest.raises(PassError, match="'relu_to_tanh' changed the result"):
        PassManager([relu_to_tanh], check_numerics=True, example_inputs=(X,))(module)
    with pytest.raises(PassError, match="needs an ExportedProgram"):
        PassManager([passes.canonicalize])(module)


@pytest.mark.parametrize("value", [True, 3, "done", (1, 2)])
def test_other_return_values_name_the_pass(value):
    def odd(program):
        return value

    with pytest.raises(PassError, match=f"'odd'.*returned {type(value).__name__}"):
        PassManager([odd])(three_negations())


def test_failure_names_the_pass_and_those_before_it():
    with pytest.raises(PassError, match="'explode' failed after 'a', 'b'") as error:
        PassManager([named("a", []), named("b", []), explode, named("c", [])])(three_negations())
    assert isinstance(error.value.__cause__, KeyError)


@pytest.mark.parametrize(("each_time", "ran"), [(True, "'a':"), (False, "'a', 'b':")])
def test_failed_check_names_the_passes(each_time, ran):
    manager = PassManager([named("a", []), named("b", [])], check_structure=each_time)
    manager.add_check(explode)
    with pytest.raises(PassError, match=f"check 'explode' failed after {ran}") as error:
        manager(three_negations())
    assert isinstance(error.value.__cause__, KeyError)


def test_structure_check_catches_a_broken_graph():
    def misorder(program):
        *_, last, _ = program.graph.nodes
        last.args[0].prepend(last)

    with pytest.raises(PassError, match="'misorder' failed"):
        PassManager([misorder], check_structure=True)(three_negations())


def test_numeric_check_names_the_first_wrong_pass():
    manager = PassManager([passes.canonicalize, drop_one_negation, explode], check_numerics=True)
    with pytest.raises(
        PassError, match="'drop_one_negation' changed the result after 'canonicalize'"
    ):
        manager(three_negations())


def test_dumps(tmp_path):
    PassManager([drop_one_negation, lambda p: None], dump_dir=tmp_path / "stages")(
        three_negations()
    )
    dumps = sorted((tmp_path / "stages").iterdir())
    assert [path.read_text().count("aten.neg") for path in dumps] == [3, 2, 2]


def test_structure_check_rejects_a_method_call():
    module = torch.fx.symbolic_trace(lambda x: x.relu())
    PassManager([named("a", [])])(module)
    with pytest.raises(PassError, match=r"'a' failed.*calls the method relu"):
        PassManager([named("a", [])], check_structure=True)(module)


def test_result_serves_as_executorchs():
    program = three_negations()
    result = PassManager([drop_one_negation])(program)
    module, modified = result
    assert module is result.graph_module is program.graph_module and modified is result.modified
    assert isinstance(result, PassResult) and isinstance(result, ExportedProgramPassResult)
    assert result.exported_program is copy.copy(result).program is program


def test_manager_is_a_pass_of_torch_fx():
    outer = FxPassManager([pass_result_wrapper(PassManager([NegToAbs()]))])
    result = outer(three_negations().graph_module)
    assert result.modified and ops(result.graph_module) == ["abs", "abs", "abs", "relu"]


def test_held_program_stays_current_after_a_retrace():
    held = export(nn.Linear(3, 3), X)

    def drop_bias(graph_module):
        bias = held.graph.find_nodes(op="placeholder")[1]
        next(iter(bias.users)).update_arg(2, None)
        delete_constant_placeholder(held, bias)
        return PassResult(graph_module, True)

    result = PassManager([ExportPass(), drop_bias, ExportPass()], check_structure=True)(
        copy.copy(held)
    )
    for program in (held, result.program):
        assert_matches(program.module()(X), X @ held.state_dict["weight"].T)


def test_numeric_check_lets_a_pass_remove_the_last_buffer():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).eval()
    program = torch.export.export(model, (torch.randn(3, 4),))
    PassManager([fuse_batch_norm], check_numerics=True)(program)
    assert not program.graph_signature.buffers
