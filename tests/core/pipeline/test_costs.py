"""A target's times choose among an op's forms, and what is chosen gives the same numbers."""

import dataclasses

import pytest
import torch
from torch import nn

import lowerdeck
from lowerdeck.ir.nodes import aten
from lowerdeck.rewrites import Rewrites
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck_xnnpack import XnnpackTarget
from toolkit import final_graph, host_ops, lowered_and_verified, needs_target, ops

U55, U85 = needs_target("ethos-u55"), needs_target("ethos-u85")
FORMS = Rewrites()


@FORMS.add(aten.abs.default, by_cost=True)
def as_maximum(x):
    return torch.maximum(x, -x)


@FORMS.add(aten.abs.default, by_cost=True)
def as_clamps(x):
    return x.clamp(min=0) - x.clamp(max=0)


@FORMS.add(aten.abs.default, by_cost=True)
def as_an_op_that_the_target_lacks(x):
    return x * x.sign().cummax(0)[0]


@FORMS.add(aten.abs.default)
def as_root(x):
    return (x * x).sqrt()


@dataclasses.dataclass(frozen=True)
class Priced(XnnpackTarget):
    prices: tuple = ()
    host_price: float | None = None

    rewrites = XnnpackTarget.rewrites.extended_with(FORMS)

    def time_of(self, ops):
        return sum(dict(self.prices).get(op.target.__name__.split(".")[0], 1) for op in ops)

    def time_on_host(self, node):
        return self.host_price


def final_ops(lowered):
    return set(ops(final_graph(lowered).program))


@pytest.mark.parametrize(
    ("prices", "chosen"),
    [
        ({}, "abs"),
        ({"abs": 2}, "abs"),
        ({"abs": 9}, "maximum"),
        ({"abs": 9, "maximum": 5}, "clamp"),
        ({"abs": 9, "maximum": 9, "clamp": 9, "sqrt": 0}, "abs"),
    ],
)
def test_the_quickest_form_wins_and_leaves_no_trace_of_the_others(prices, chosen):
    target = Priced(prices=tuple(prices.items()))
    lowered = lowered_and_verified(torch.abs, torch.randn(4, 5), target=target)
    assert final_ops(lowered) & {"abs", "maximum", "clamp", "sqrt"} == {chosen}
    assert not host_ops(lowered)


def test_a_quicker_host_keeps_the_op_and_the_report_says_by_how_much():
    lowered = lowered_and_verified(torch.abs, torch.randn(4, 5), target=Priced(host_price=0.25))
    (fallback,) = lowered.report.fallbacks
    assert "4.0 times as long as on the host" in fallback.reason
    assert not host_ops(
        lowered_and_verified(torch.abs, torch.randn(4), target=Priced(host_price=2))
    )


@pytest.mark.parametrize(
    ("function", "shape", "present", "absent"),
    [
        (lambda x: x.expand(400, 3), (400, 1), "mul", "cat"),
        (lambda x: x[:, torch.arange(20).repeat_interleave(2)], (9, 20, 8), "cat", "slice"),
        (lambda x: x.cumsum(1), (200, 200), "add", "permute"),
        (lambda x: x.cumsum(1), (3, 1000, 64), "permute", "cumsum"),
    ],
)
def test_xnnpack_takes_the_form_that_was_measured_to_be_quickest(function, shape, present, absent):
    found = final_ops(lowered_and_verified(function, torch.rand(shape)))
    assert present in found and absent not in found


def cycles(model, shape, target, **options):
    lowered = lowered_and_verified(model, torch.randn(shape), target=target, **options)
    assert not host_ops(lowered)
    return lowered.report.cost["cycles"]


@pytest.fixture
def without_choice(monkeypatch):
    def apply():
        monkeypatch.setattr(
            "lowerdeck_arm.builder.Builder.cheapest", lambda out, x, forms: forms[0](out, x)
        )

    return apply


@U85
@pytest.mark.parametrize(
    ("shape", "bits", "share"),
    [((1, 3, 1024), 8, 0.2), ((1, 3, 1024), 16, 0.4), ((2, 4, 512), 8, 0.4), ((1, 2, 700), 8, 0.8)],
)
def test_u85_turns_planes_to_pixels_exactly_and_sooner(without_choice, shape, bits, share):
    target = lowerdeck.registry.make_target("ethos-u85", activation_bits=bits)
    model, x = Lambda(lambda x: x.transpose(1, 2).tanh()), torch.randn(shape)
    chosen = lowered_and_verified(model, x, target=target)
    without_choice()
    plain = lowerdeck.lower(model, (x,), target, calibration=[(x,)])
    assert torch.equal(chosen.run(x)[0], plain.run(x)[0])
    assert chosen.report.cost["cycles"] < share * plain.report.cost["cycles"]


@pytest.mark.parametrize(
    "target", [pytest.param("ethos-u55", marks=U55), pytest.param("ethos-u85", marks=U85)]
)
def test_arm_folds_a_stride_into_few_channels(monkeypatch, target):
    layer = nn.Conv2d(3, 16, 3, 2, 1)
    folded = cycles(layer, (1, 3, 32, 32), target)
    monkeypatch.setattr("lowerdeck_arm.rules.windows._foldings", lambda *args: [()])
    assert folded < cycles(layer, (1, 3, 32, 32), target)


@U55
@pytest.mark.parametrize(("kernel", "is_folded"), [((10, 4), True), ((2, 2), False)])
def test_u55_folds_the_height_only_where_vela_finds_it_quicker(without_choice, kernel, is_folded):
    layer = nn.Conv2d(1, 64, kernel, 2)
    chosen = cycles(layer, (1, 1, 49, 10), "ethos-u55")
    without_choice()
    plain = cycles(layer, (1, 1, 49, 10), "ethos-u55")
    assert chosen < plain if is_folded else chosen == plain


@U55
def test_a_kernel_that_fits_only_once_folded_is_delegated():
    assert cycles(nn.Conv2d(1, 4, (100, 1), (2, 1)), (1, 1, 120, 3), "ethos-u55")


@U85
@pytest.mark.parametrize(
    ("index", "form"), [([0, 1, 5, 6], "slice"), (range(199, -1, -2), "index_select")]
)
def test_u85_gathers_by_constants_where_slices_would_be_many(index, form):
    index = torch.tensor(list(index))
    lowered = lowered_and_verified(
        lambda x: x.index_select(0, index).tanh(), torch.randn(200, 32), target="ethos-u85"
    )
    assert form in final_ops(lowered) and not host_ops(lowered)
