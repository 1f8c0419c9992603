"""`lower` checks and repairs what it made, without being asked and without crying wolf."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowerdeck
from lowerdeck import InputError, VerificationError
from lowerdeck.driver.program import Program
from lowerdeck.errors import MissingExecutor
from lowerdeck.execute import loading
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db
from toolkit import assert_matches, export, host_ops, mlp, target_or_skip

aten = torch.ops.aten
pytestmark = pytest.mark.defaults


def drops_tanh(program):
    for node in program.graph.find_nodes(op="call_function", target=aten.tanh.default):
        node.replace_all_uses_with(node.args[0])


class Changed:
    """An executor whose first output goes through `change`, from the call numbered `start` on."""

    def __init__(self, lowered, change, start=0):
        self._executor, self._change, self._left = lowered._load(), change, start

    def run(self, method, inputs):
        first, *rest = self._executor.run(method, inputs)
        self._left -= 1
        return [self._change(first) if self._left < 0 else first, *rest]


def test_wrong_program_is_not_returned():
    x = torch.randn(4, 8)
    with pytest.raises(VerificationError, match="drops_tanh") as raised:
        lowerdeck.lower(mlp(), (x,), passes=[drops_tanh])
    assert raised.value.report.verification[0].cause.name == "drops_tanh"
    unchecked = lowerdeck.lower(mlp(), (x,), passes=[drops_tanh], verify=False)
    assert unchecked.report.verification is None and "verify" not in unchecked.report.seconds


def test_later_verify_runs_nothing_again(monkeypatch):
    x = torch.randn(4, 8)
    lowered = lowerdeck.lower(mlp(), (x,), "xnnpack-int8", calibration=[(x,)])
    (first,) = lowered.report.verification
    monkeypatch.setattr(loading, "load", None)
    assert lowered.verify() == [first] and first.calls == 3 and first.worst_layers


def test_check_on_given_calls():
    calls = [(torch.randn(4, 8),)]
    assert lowerdeck.lower(mlp(), calls[0], verify=calls).report.verification[0].calls == 1
    with pytest.raises(InputError, match="verify must be"):
        lowerdeck.lower(mlp(), calls[0], verify="yes")


def test_program_without_examples_is_checked_on_made_up_inputs():
    program = export(mlp(), torch.randn(4, 8))
    program._example_inputs = None
    assert lowerdeck.lower(program).report.verification[0].calls == 2
    with pytest.raises(VerificationError, match="drops_tanh"):
        lowerdeck.lower(program, passes=[drops_tanh])


@pytest.mark.parametrize("target", ["xnnpack-fp32", "xnnpack-fp16", "xnnpack-int8"])
@pytest.mark.parametrize(
    "damage", [lambda y: y * 0.7, lambda y: y.index_fill(1, torch.tensor(3), 0)]
)
def test_damage_that_only_the_last_call_shows(target, damage):
    batches = [(torch.randn(32, 8),) for _ in range(3)]
    lowered = lowerdeck.lower(nn.Linear(8, 16), batches[0], target, calibration=batches)
    with pytest.raises(VerificationError, match="on a calibration batch"):
        lowered._running_on(lambda: Changed(lowered, damage, start=4)).verify()


def norm(x):
    return (x * x).sum(-1).sqrt()


@pytest.mark.parametrize("target", ["xnnpack-fp16", "qnn-fp16", "coreml-fp16"])
@pytest.mark.parametrize("shown_by", ["example", "calibration"])
def test_overflow_of_fp16_is_widened(target, shown_by):
    large, small = torch.randn(4, 70) + 100, torch.randn(4, 70)
    example, data = (large, None) if shown_by == "example" else (small, [(large,)])
    model = Lambda(lambda x: norm(x).sigmoid() * norm(x))
    lowered = lowerdeck.lower(model, (example,), target_or_skip(target), calibration=data)
    assert_matches(lowered.run(large), [model(large)], 35)
    assert_matches(lowered.run(large * 3), [model(large * 3)], 35)
    assert all("fp16 ends at 65,504" in repair.problem for repair in lowered.report.repairs)
    assert "sigmoid" not in " ".join(repair.op for repair in lowered.report.repairs)


def test_overflow_at_the_greatest_size_is_widened():
    shapes = [({1: torch.export.Dim("n", min=2, max=400)},)]
    model, x = Lambda(norm), torch.randn(2, 400) + 20
    lowered = lowerdeck.lower(model, (x[:, :8],), "xnnpack-fp16", dynamic_shapes=shapes)
    assert_matches(lowered.run(x), [model(x)], 35)


def test_rounding_that_adds_up_in_fp16_is_widened():
    def chaotic(x):
        for _ in range(14):
            x = x * (1 - x) * 3.9
        return x

    x = torch.rand(16, 16) * 0.8 + 0.1
    lowered = lowerdeck.lower(Lambda(chaotic), (x,), "xnnpack-fp16")
    assert snr_db(lowered.run(x)[0], chaotic(x)) > 35 and not host_ops(lowered)
    assert 0 < len(lowered.report.repairs) < 42


def test_without_an_executor_the_graph_is_checked_and_the_report_says_so(monkeypatch):
    def lacking(*_):
        raise MissingExecutor("it needs a board")

    monkeypatch.setattr(loading, "load", lacking)
    x = torch.randn(4, 8)
    with pytest.warns(UserWarning, match="only its final graph ran.*needs a board"):
        lowered = lowerdeck.lower(mlp(), (x,))
    assert "not run     forward" in str(lowered.report)
    with pytest.raises(VerificationError, match="drops_tanh"):
        lowerdeck.lower(mlp(), (x,), passes=[drops_tanh])


def test_without_the_hosts_kernels_the_partitions_still_run(monkeypatch):
    def lacking(*_):
        raise MissingExecutor("the runtime here has no kernel my::op.out")

    monkeypatch.setattr(Program, "_load", lacking)
    with pytest.warns(UserWarning, match="its partitions ran"):
        lowered = lowerdeck.lower(mlp(), (torch.randn(4, 8),), "xnnpack-fp16")
    assert 35 < lowered.report.verification[0].outputs[0].snr_db < 100


TIED = {
    "argsort": lambda x: x.argsort(-1),
    "descending": lambda x: x.sort(0, descending=True)[1].int()[:5],
    "topk": lambda x: x.topk(9)[1],
    "gathered": lambda x: torch.linspace(0, 1, 40)[x.argsort(-1)] + x,
}


@pytest.mark.parametrize("name", TIED)
@pytest.mark.parametrize("target", ["xnnpack-fp32", "xnnpack-int8"])
def test_ties_may_fall_either_way(name, target):
    x = torch.randint(4, (40, 40)).float()
    lowered = lowerdeck.lower(Lambda(TIED[name]), (x,), target, calibration=[(x,)])
    assert not lowered.report.repairs


@pytest.mark.parametrize("damage", [lambda y: y.flip(-1), lambda y: y[:, :1].expand_as(y).clone()])
def test_ties_hide_no_wrong_order(damage):
    lowered = lowerdeck.lower(Lambda(TIED["argsort"]), (torch.randint(2, (4, 40)).float(),))
    with pytest.raises(VerificationError):
        lowered._running_on(lambda: Changed(lowered, damage)).verify()


def test_stable_sort_has_no_ties():
    x = torch.zeros(2, 8)
    lowered = lowerdeck.lower(Lambda(lambda x: x.argsort(stable=True)), (x,))
    with pytest.raises(VerificationError):
        lowered._running_on(lambda: Changed(lowered, lambda y: y.flip(-1))).verify(x)


ROWS_OF_ZEROS = torch.randn(6, 8) * torch.tensor([0, 1, 1, 0, 1, 1])[:, None]
UNDERFLOWS = {
    "subnormal": (torch.exp, torch.tensor([[-93.0] * 8, [0.5] * 8])),
    "all subnormal": (torch.exp, torch.full([2, 8], -93.0)),
    "softmax": (lambda x: x.softmax(0), torch.tensor([[-93.0] * 8, [0.0] * 8])),
    "norm": (lambda x: x.norm(dim=-1, keepdim=True).expand_as(x), ROWS_OF_ZEROS),
    "norm of zeros": (lambda x: x.norm(dim=-1), torch.zeros(6, 8)),
    "normalize": (lambda x: F.normalize(x), ROWS_OF_ZEROS),
}


@pytest.mark.parametrize("name", UNDERFLOWS)
def test_underflow_is_no_mismatch(name):
    function, x = UNDERFLOWS[name]
    assert not lowerdeck.lower(Lambda(function), (x,)).report.repairs


def test_tiny_values_are_still_judged():
    lowered = lowerdeck.lower(Lambda(lambda x: x.tanh() * 1e-25), (torch.randn(4, 8),))
    with pytest.raises(VerificationError):
        lowered._running_on(lambda: Changed(lowered, torch.zeros_like)).verify()


def test_one_example_for_two_inputs_is_refused():
    x = torch.randn(3)
    program = export(torch.sub, x, x)
    with pytest.raises(InputError, match="one tensor was the example for both"):
        lowerdeck.lower(program)
    lowered = lowerdeck.lower(Lambda(torch.sub), (x, x))
    assert lowered.run(x, x + 1)[0].allclose(-torch.ones(3))


class Counting(nn.Module):
    def __init__(self, warm_up):
        super().__init__()
        self.calls, self.warm_up = 0, warm_up

    def forward(self, x):
        self.calls += 1
        return x * 2 if self.warm_up and self.calls > self.warm_up else x + 1


def test_counter_is_refused_only_if_it_is_read():
    with pytest.raises(InputError, match=r"keeps state from call to call in self\.calls"):
        lowerdeck.lower(Counting(100), (torch.randn(3),))
    assert not lowerdeck.lower(Counting(None), (torch.randn(3),)).report.warnings


def test_example_that_pytorch_refuses_is_an_error():
    with pytest.raises(InputError, match="cannot be verified"):
        lowerdeck.lower(nn.Embedding(4, 4), (torch.tensor([9, 7]),))
