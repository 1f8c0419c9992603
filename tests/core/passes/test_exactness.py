"""Random draws stay random, and what is computed from integers stays exact."""

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import lowerdeck
from lowerdeck import UnsupportedError, VerificationError
from lowerdeck.suite.cases.tools import Lambda
from toolkit import host_ops, target_or_skip

DRAWS = {
    "randn": lambda x: x + torch.randn(x.shape),
    "rand": lambda x: x + torch.rand(x.shape),
    "randn_like": lambda x: x + torch.randn_like(x),
    "rand_like": lambda x: x + torch.rand_like(x),
    "normal_": lambda x: x + torch.empty_like(x).normal_(2, 3),
    "normal": lambda x: torch.normal(x + 1, 0.5) + torch.normal(1.0, 2.0, x.shape),
    "uniform_": lambda x: x + torch.empty(x.shape).uniform_(-2, 5),
    "exponential_": lambda x: x + torch.empty_like(x).exponential_(3),
    "log_normal_": lambda x: x + torch.empty_like(x).log_normal_(0.5, 0.25),
    "cauchy_": lambda x: x + torch.empty_like(x).cauchy_(1, 2),
    "geometric_": lambda x: x + torch.empty_like(x).geometric_(0.3),
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid() / 2) + torch.empty_like(x).bernoulli_(0.8),
    "randint": lambda x: x + torch.randint(-3, 4, x.shape) + torch.randint_like(x, 2),
    "randperm": lambda x: x + torch.randperm(4000).view(x.shape)[:, :1] + x,
    "multinomial": lambda x: (x[:, :4] + torch.arange(4.0)).multinomial(2),
    "with replacement": lambda x: (x[:, :4] + torch.arange(4.0)).multinomial(6, True),
    "gumbel": lambda x: F.gumbel_softmax(x),
}


@pytest.mark.parametrize("name", DRAWS)
def test_each_call_draws_afresh_from_pytorchs_distribution(name):
    x = torch.zeros(500, 8)
    lowered = lowerdeck.lower(Lambda(DRAWS[name]), (x,), verify=[(x,), (x + 0.5,)])
    (first,), (second,) = lowered.run(x), lowered.run(x)
    assert not first.equal(second)
    ours, theirs = (each[:, 0] for each in (torch.cat([first, second]), DRAWS[name](x)))
    # The runtime cannot be seeded. A right program fails this once in a billion times.
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-9


def noisy():
    return Lambda(lambda x, fc: fc(x) + torch.randn(x.shape[0], 16), fc=nn.Linear(16, 16))


@pytest.mark.parametrize("target", ["xnnpack-int8", "ethos-u55", "qnn-8a8w", "coreml-fp16"])
def test_noise_beside_a_layer(target):
    model, x = noisy(), torch.randn(64, 16)
    state = torch.get_rng_state()
    lowered = lowerdeck.lower(model, (x,), target_or_skip(target), calibration=[(x,)])
    assert state.equal(torch.get_rng_state())
    assert 1.2 < (lowered.run(x)[0] - lowered.run(x)[0]).std() < 1.6
    assert lowered.evaluate([(x,)]).snr_db > 25


def test_noise_of_a_dynamic_size_and_in_a_branch():
    def body(x, fc):
        return torch.cond(x.sum() > 0, lambda y: y + torch.rand_like(y), lambda y: y * 2, [fc(x)])

    x, shapes = torch.rand(4, 16), [({0: torch.export.Dim("n", min=2, max=9)},)]
    for model in (noisy(), Lambda(body, fc=nn.Linear(16, 16))):
        lowered = lowerdeck.lower(model, (x,), dynamic_shapes=shapes)
        assert not lowered.run(x[:3])[0].equal(lowered.run(x[:3])[0])


def test_draws_hide_no_fault_and_change_no_bytes():
    def halves_weights(program):
        program.state_dict["fc.weight"] = program.state_dict["fc.weight"] * 0.9

    model, x = noisy(), torch.randn(8, 16)
    with pytest.raises(VerificationError):
        lowerdeck.lower(model, (x,), passes=[halves_weights])
    both = [lowerdeck.lower(model, (x,), "xnnpack-int8", calibration=[(x,)]) for _ in range(2)]
    assert both[0].buffer == both[1].buffer


def test_draw_that_the_host_lacks_is_refused():
    x = torch.rand(8, 16)
    with pytest.raises(UnsupportedError, match="poisson"):
        lowerdeck.lower(Lambda(lambda x: x + torch.poisson(torch.ones(16))), (x,))
    with pytest.raises(UnsupportedError, match="randn"):
        lowerdeck.lower(noisy(), (x,), target_or_skip("cortex-m-int8"), calibration=[(x,)])


COUNTS = {
    "subsampled": lambda n: ((n.float() - 1) / 2 + 1).floor().long(),
    "thirds": lambda n: (n * 1001 / 3).ceil().int(),
    "mask": lambda n: torch.arange(24) < (n / 3 * 2)[:, None],
    "of a mask": lambda n: ((torch.arange(24) < n[:, None]).float().sum(1) / 7).long(),
    "in float": lambda n: n / 7 + 3000,
}
TARGETS = ["xnnpack-int8", "xnnpack-fp16", "ethos-u85", "qnn-8a8w", "qnn-fp16", "coreml-fp16"]


@pytest.mark.parametrize("target", TARGETS)
def test_what_is_counted_in_floats_stays_exact(target):
    model = Lambda(lambda x, n, fc: [fc(x), *(f(n) for f in COUNTS.values())], fc=nn.Linear(8, 8))
    x, n = torch.randn(4, 8), torch.arange(10, 21)
    example = (x, torch.full_like(n, 12))
    lowered = lowerdeck.lower(model, example, target_or_skip(target), calibration=[example])
    for name, actual in zip(COUNTS, lowered.run(x, n)[1:], strict=True):
        torch.testing.assert_close(actual, COUNTS[name](n), rtol=2e-7, atol=0, msg=name)
    assert "linear" not in host_ops(lowered) and not lowered.report.repairs
