"""`verify` catches damage of every kind, and lets rounding be."""

import math
import random
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim

import lowerdeck
from lowerdeck import VerificationError
from lowerdeck.rules import Rules
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db
from lowerdeck_xnnpack import XnnpackTarget
from toolkit import lowered_and_verified, target_or_skip

aten = torch.ops.aten


class Damaging:
    """An executor that spoils what another returns."""

    def __init__(self, executor, damage):
        self._executor, self._damage = executor, damage

    def run(self, method, inputs):
        outputs = [each.clone() for each in self._executor.run(method, inputs)]
        self._damage(outputs)
        return outputs


def problem_with(lowered, damage):
    """The search for a cause is skipped, since nothing in the program is at fault."""
    executor = lowered._executor
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr("lowerdeck.verify.verification.find_cause", lambda *_: None)
        try:
            lowered._running_on(lambda: Damaging(executor, damage)).verify()
        except VerificationError as error:
            return str(error)
    return None


def two_heads(x, body, first, second):
    features = body(x).relu()
    return first(features), second(features)


def two_headed(target, change=None):
    torch.manual_seed(1)
    parts = {name: nn.Conv2d(8, 24, 1) for name in ("first", "second")}
    model, x = Lambda(two_heads, body=nn.Conv2d(4, 8, 3), **parts), torch.randn(2, 4, 14, 14)
    if change:
        with torch.no_grad():
            change(model)
    return lowerdeck.lower(model.eval(), (x,), target, calibration=[(x,)])


def damages(dice):
    def pick(x):
        return [dice.randrange(size) for size in x.shape]

    n, c, h, w = pick(torch.empty(2, 24, 12, 12))

    def loud(x):
        """One of the larger values, in a place that the dice choose."""
        order = x.flatten().abs().argsort(descending=True)
        return torch.unravel_index(order[h * 50 + w], x.shape)

    return {
        "channel": lambda y: y[0][:, c].zero_(),
        "channel's sign": lambda y: y[1][:, c].neg_(),
        "channel's offset": lambda y: y[1][:, c].add_(y[1].std()),
        "row": lambda y: y[0][n, :, h].zero_(),
        "pixel": lambda y: y[1][n, :, h, w].zero_(),
        "value": lambda y: y[0].index_put_(loud(y[0]), torch.tensor(0.0)),
        "NaN": lambda y: y[1][n, c, h, w].fill_(math.nan),
        "shifted rows": lambda y: y[0][n, c].copy_(y[0][n, c].roll(1, 0)),
        "swapped outputs": lambda y: y.reverse(),
        "zeros": lambda y: y[1].zero_(),
    }


TARGETS = [
    *("xnnpack-fp32", "xnnpack-fp16", "xnnpack-int8", "ethos-u55"),
    *("qnn-8a8w", "qnn-fp16", "coreml-fp16", "cadence-int8"),
]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
def test_every_damage_is_caught(target, seed):
    lowered, dice = two_headed(target_or_skip(target)), random.Random(seed)
    assert problem_with(lowered, lambda outputs: None) is None
    missed = [name for name, each in damages(dice).items() if not problem_with(lowered, each)]
    assert not missed

    def one_weight(model):
        row = model.second.weight[dice.randrange(24)]
        row[row.abs().argmax()] *= -1

    with pytest.raises(VerificationError, match="output 1"):
        lowered._running_on(two_headed(target, one_weight)._load).verify()


def writes_a_cache(x, at, layer, cache):
    cache[at] = layer(x)
    return layer(cache)


def keeps_a_history(x, at, layer, cache):
    cache.copy_(torch.cat([cache[2:], layer(x)]))
    return layer(cache)


class Forgetful:
    def __init__(self, load):
        self._load = load

    def run(self, method, inputs):
        return self._load().run(method, inputs)


# Cadence takes no model that writes to a buffer.
@pytest.mark.parametrize("target", TARGETS[:-1])
@pytest.mark.parametrize("function", [writes_a_cache, keeps_a_history])
def test_stale_state_is_caught(target, function, monkeypatch):
    model = Lambda(function, layer=nn.Linear(16, 16), cache=torch.zeros(8, 16))
    lowered = lowered_and_verified(
        model, torch.randn(2, 16), torch.arange(2), target=target_or_skip(target)
    )
    monkeypatch.setattr("lowerdeck.verify.verification.find_cause", lambda *_: None)
    with pytest.raises(VerificationError):
        lowered._running_on(lambda: Forgetful(lowered._load)).verify()


def test_one_value_in_a_million():
    x = torch.randn(1000, 1000)
    x[3, 4] = 0.02
    lowered = lowerdeck.lower(Lambda(torch.tanh), (x,))
    assert "1 of 1000000 values, such as [3, 4]" in problem_with(
        lowered, lambda y: y[0][3, 4].zero_()
    )


def test_quiet_channel_beside_loud_ones():
    x = torch.rand(200, 5)
    model = Lambda(lambda x: torch.cat([x[:, :4] * 640, x[:, 4:].sigmoid() / 8], 1))
    for target in ("xnnpack-fp32", "xnnpack-fp16", "xnnpack-int8"):
        lowered = lowered_and_verified(model, x, target=target)
        assert problem_with(lowered, lambda y: y[0][:, 4].zero_()), target


def test_zeros_do_not_pass_where_quantization_leaves_nothing():
    x = torch.randn(32, 64)
    model = Lambda(lambda x, layer: (layer(x) * 300).sin(), layer=nn.Linear(64, 64))
    lowered = lowerdeck.lower(model, (x,), "xnnpack-int8", calibration=[(x,)])
    with pytest.warns(UserWarning, match="quantization is poor"):
        (check,) = lowered.verify()
    assert check.outputs[0].reference_snr_db < 3
    assert problem_with(lowered, lambda y: y[0].zero_())


def test_reference_of_only_nans_verifies_nothing():
    lowered = lowerdeck.lower(
        Lambda(lambda x: (-1 - x.abs()).sqrt()), (torch.randn(4, 4),), verify=False
    )
    with pytest.raises(VerificationError, match="unverified, since PyTorch gives only NaN"):
        lowered.verify()
    assert lowered.report.verification[0].outputs[0].snr_db is None


def test_example_of_nans_is_made_up_for_by_other_inputs():
    (check,) = lowerdeck.lower(Lambda(lambda x: x / x.std()), (torch.zeros(4, 4),)).verify()
    assert check.outputs[0].snr_db > 100


def with_rule(op, function):
    rules = Rules()
    rules.add(op)(function)
    return type("Altered", (XnnpackTarget,), {"rules": XnnpackTarget.rules.extended_with(rules)})()


def test_rule_that_is_right_only_on_the_example():
    sine = with_rule(
        aten.tanh.default, lambda op, out: out.unary("Sin", out.read(op, op.input), out.write(op))
    )
    lowered = lowerdeck.lower(Lambda(torch.tanh), (torch.zeros(4, 4),), sine, verify=False)
    lowered.verify(torch.zeros(4, 4))
    with pytest.raises(VerificationError, match=r"on other values.*aten.tanh"):
        lowered.verify()


@pytest.mark.parametrize("rows", [1, 9])
def test_both_bounds_of_a_dynamic_size(rows):
    sizes = (({0: Dim("rows", max=9)},),)
    lowered = lowerdeck.lower(Lambda(torch.tanh), (torch.randn(4, 3),), dynamic_shapes=sizes)
    assert f"sizes [{rows}, 3]" in problem_with(lowered, lambda y: y[0].mul_(len(y[0]) != rows))


@pytest.mark.parametrize("target", ["xnnpack-fp16", "xnnpack-int8", "coreml-fp16", "qnn-fp16"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.sigmoid() * 255).to(torch.uint8),
        lambda x: (x.tanh() * 8).floor(),
        lambda x: x.tanh() > x.flip(0).sin(),
        lambda x: x.sigmoid().argmax(1),
    ],
    ids=["pixels", "floor", "comparison", "argmax"],
)
def test_rounding_at_a_boundary_is_no_fault_and_hides_none(target, function):
    lowered = lowered_and_verified(function, torch.randn(64, 6, 32), target=target_or_skip(target))
    assert problem_with(lowered, lambda y: y[0][:8].copy_(y[0][8:16]))


def test_wrong_pass_is_no_rounding():
    def adds_one(program):
        (node,) = program.graph.find_nodes(op="call_function", target=aten.mul.Tensor)
        node.update_arg(1, 254)

    model = Lambda(lambda x: (x.sigmoid() * 255).to(torch.uint8))
    for target in ("xnnpack-fp32", "xnnpack-fp16", "xnnpack-int8"):
        x = torch.randn(64, 64)
        with pytest.raises(VerificationError, match="the pass adds_one"):
            lowerdeck.lower(model, (x,), target, calibration=[(x,)], passes=[adds_one]).verify()


def test_mask_that_quantization_ruins_draws_a_warning():
    x = torch.randn(1, 8, 24, 24) * 0.01 + torch.randn(1, 1, 24, 24) * 5
    with pytest.warns(UserWarning, match=r"agrees with PyTorch in only \d+% of"):
        lowered = lowered_and_verified(
            lambda x: (x + x).argmax(1), x, target=target_or_skip("ethos-u55")
        )
    assert lowered.report.verification[0].outputs[0].agreement < 0.5


def test_ruined_channel_is_reported_and_draws_a_warning():
    layer = nn.Linear(16, 6, bias=False)
    layer.weight.data[4] /= 1000
    with pytest.warns(UserWarning, match="index 4 of axis 1 of output 0"):
        lowered = lowered_and_verified(layer, torch.randn(64, 16), target="xnnpack-int8")
    (output,) = lowered.report.to_dict()["verification"][0]["outputs"]
    assert output["snr_db"] > 30 and output["worst_channel"]["snr_db"] < 3


def joined(x, box, score):
    return torch.cat([box(x).sigmoid() * 640, score(x).sigmoid()], -1)


def decoded(x, box, score):
    rows = torch.cat([box(x), score(x).sigmoid()], -1)
    centres = (rows[..., :2] + torch.arange(13.0)[:, None]) * 32
    return torch.cat([centres, rows[..., 2:4].exp() * 32, rows[..., 4:]], -1).flatten(0, 1)


def scaled(x, box, score):
    return torch.cat([box(x), score(x)], -1).sigmoid() * torch.tensor([640.0] * 4 + [1.0] * 4)


def stacked(x, box, score):
    return torch.stack([box(x) * 300, score(x).sigmoid()], -2).flatten(-2)


@pytest.mark.parametrize("function", [joined, decoded, scaled, stacked])
@pytest.mark.parametrize(
    "target",
    [
        "xnnpack-int8",
        "tosa-int8",
        "ethos-u55",
        "ethos-u85",
        "qnn-8a8w",
        "qnn-16a8w",
        "cadence-int8",
    ],
)
def test_scores_survive_beside_boxes(target, function):
    model, x = Lambda(function, box=nn.Linear(8, 4), score=nn.Linear(8, 4)), torch.randn(4, 13, 8)
    (actual,) = lowered_and_verified(model, x, target=target_or_skip(target)).run(x)
    assert snr_db(actual[..., 4:], model(x)[..., 4:]) > 25


def test_a_narrow_part_of_the_last_cat_does_not_coarsen_its_source():
    model = Lambda(lambda x: torch.cat([x[:, :4].exp() * 200, x[:, 4:]], -1))
    x = torch.rand(32, 8)
    (actual,) = lowered_and_verified(model, x, target=target_or_skip("qnn-16a8w")).run(x)
    # 16 bits give about 85 dB. An input on the result's scale would give about 52.
    assert snr_db(actual[:, :4], model(x)[:, :4]) > 75
    assert snr_db(actual[..., :4], model(x)[..., :4]) > 25


def test_inputs_that_the_model_refuses_are_reported():
    def forward(x):
        if not torch.compiler.is_exporting() and (x.diff() < 0).any():
            raise KeyError("not sorted")
        return x * 2

    lowered = lowerdeck.lower(Lambda(forward), (torch.arange(9.0),))
    (check,) = lowered.verify()
    assert check.left_out == ["other values like the example's: KeyError: 'not sorted'"]
    assert check.calls == 1 and f"not tried   forward on {check.left_out[0]}" in str(lowered.report)
    with pytest.raises(lowerdeck.InputError, match=r"cannot run the model .*not sorted"):
        lowered.verify(torch.arange(9.0).flip(0))


@pytest.mark.parametrize("good_calls", [0, 1])
def test_a_bug_around_the_models_call_is_not_taken_for_its_refusal(good_calls, monkeypatch):
    lowered, states = lowerdeck.lower(nn.ReLU(), (torch.randn(9),), verify=False), [{}] * good_calls
    monkeypatch.setattr("lowerdeck.ir.state.Sharing.written", lambda _: states.pop())
    with pytest.raises(IndexError):
        lowered.verify()
