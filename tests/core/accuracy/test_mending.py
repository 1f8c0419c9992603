"""By default, a quantized program is measured on held-out data, and mended or refused."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowerdeck
from lossy_models import WIDTH, Transformer, Uneven, batches
from lowerdeck import AccuracyError, InputError
from lowerdeck.accuracy.bar import GOOD
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db
from toolkit import final_graph, mlp, target_or_skip

pytestmark = pytest.mark.defaults
INT8, ANY = "xnnpack-int8", {"min_snr_db": -math.inf}


def lower(model, data, target=INT8, **options):
    return lowerdeck.lower(model.eval(), data[0], target, calibration=data, **options)


@pytest.mark.parametrize("verify", [True, False])
def test_ranges_are_not_made_up(verify):
    x = (torch.zeros(2, 8),)
    with pytest.raises(InputError, match=r'needs calibration data.*calibration="example"'):
        lowerdeck.lower(mlp(), x, INT8, verify=verify)
    with pytest.raises(InputError, match="needs calibration data"):
        lowerdeck.lower({"a": mlp(), "b": mlp()}, {"a": x, "b": x}, INT8, calibration={"a": [x]})
    lowerdeck.lower(mlp(), x, "xnnpack-dynamic-int8", verify=verify)


def test_the_example_by_name_claims_no_accuracy():
    report = lowerdeck.lower(mlp(), (torch.randn(2, 8),), INT8, calibration="example").report
    assert not report.evaluation and report.verification[0].outputs[0].snr_db is None
    assert " dB" not in str(report) and "no accuracy is claimed" in str(report)


def test_the_figure_is_of_samples_that_set_no_ranges():
    """The model reads only a quiet channel, which the held-out samples make louder."""
    model = Lambda(
        lambda x, a, b: b(a(x[:, :1])), a=nn.Linear(1, 8, False), b=nn.Linear(8, 8, False)
    )
    data = [
        (torch.cat([x * (1 + at // 12), 9 + 0 * x], 1),)
        for at, (x,) in enumerate(batches(64, 1, count=16))
    ]
    data[0][0][0, 1] = 10
    lowered = lower(model, data, recover=False, precision={"aten.linear": "int8"})
    (found,) = lowered.report.accuracy
    assert (found.calls, found.read, found.data) == (4, 16, "held-out samples")
    assert found.snr_db < lowered.evaluate(data[12:]).snr_db - 3


def test_a_good_model_is_left_as_it_is():
    model, data = mlp(), batches(4, 8, count=16)
    lowered = lower(model, data)
    assert lowered.buffer == lower(model, data, verify=False).buffer
    assert not (lowered.precision or lowered.report.recovery or lowered.report.warnings)
    assert {"widen", "recover"}.isdisjoint(lowered.report.seconds)


def test_one_distinct_sample_is_said_to_be_too_few():
    with pytest.warns(UserWarning, match="no calibration sample to hold out"):
        lower(mlp(), batches(4, 8, count=1) * 8)


def test_a_transformer_gets_dynamic_layers_and_the_choice_repeats():
    model, data = Transformer(outlier=0), batches(2, 12, 8, count=16)
    for (x,) in data:
        x[:, 0] *= 100  # One token is huge, as in trained transformers.
    lowered, plain = lower(model, data), lower(model, data, **ANY)
    assert lowered.precision["aten.linear"] == "dynamic-int8" and not lowered.report.recovery
    assert lowered.evaluate(data).snr_db > 30 > 20 > plain.evaluate(data).snr_db
    assert lower(model, data, precision=lowered.precision).buffer == lowered.buffer


@pytest.mark.parametrize("target", [INT8, "ethos-u85", "cortex-m-int8"])
def test_recovery_runs_unasked_within_the_budget(target):
    model, data, target = Uneven(), batches(4, 3, 8, 8, count=8), target_or_skip(target)
    lowered, plain = lower(model, data, target), lower(model, data, target, **ANY)
    unseen = batches(4, 3, 8, 8)
    assert lowered.evaluate(unseen).snr_db > 20 > plain.evaluate(unseen).snr_db
    assert lowered.report.bytes <= 1.15 * plain.report.bytes
    assert lowered.report.cost.get("cycles", 0) <= 1.25 * plain.report.cost.get("cycles", 0)
    again = {"precision": lowered.precision, "recover": bool(lowered.report.recovery)}
    assert lower(model, data, target, **again).buffer == lowered.buffer


def hopeless():
    """Its second layer takes the difference of two large values that are nearly equal."""
    first, second = nn.Linear(8, 64), nn.Linear(64, 64, bias=False)
    first.weight.data[32:] = first.weight.data[:32] + 2e-4 * torch.randn(32, 8)
    first.bias.data[32:], second.weight.data[:, 32:] = first.bias[:32], -second.weight[:, :32]
    return nn.Sequential(first, nn.Tanh(), second)


@pytest.mark.parametrize("recover", [None, False])
def test_a_useless_program_is_refused(recover):
    with pytest.raises(
        AccuracyError, match=r"only -?\d+\.\d dB.*lost in .*min_snr_db=-inf"
    ) as raised:
        lower(hopeless(), batches(16, 8), recover=recover)
    assert bool(raised.value.report.recovery) == (recover is None)


def test_the_users_floor_replaces_both_bars():
    model, data = hopeless(), batches(16, 8)
    assert not lower(model, data, **ANY).precision
    assert lower(model, data, min_snr_db=25).evaluate(data).snr_db >= 25


def test_test_data_is_judged_too():
    model, data = nn.Linear(8, 8, bias=False), batches(16, 8)
    assert lower(model, data, test_data=iter(batches(16, 8))).report.evaluation.calls == 8
    with pytest.raises(AccuracyError, match="on test data it is only"):
        lower(model, data, test_data=[(20 * x,) for (x,) in data])


def test_scores_are_judged_by_their_divergence():
    """All classes share a large offset, which makes the decibels look good."""
    head = nn.Linear(8, 10)
    head.bias.data += 300
    model = Lambda(lambda x, classifier: classifier(x), classifier=head)
    plain = lower(model, data := batches(32, 8), **ANY)
    found, x = plain.evaluate(data), torch.cat([x for (x,) in data])
    ours = torch.cat([plain.run(*each)[0] for each in data]).log_softmax(1)
    expected = F.kl_div(ours, model(x).log_softmax(1), reduction="batchmean", log_target=True)
    assert found.divergence == pytest.approx(expected.item(), rel=1e-3)
    assert found.snr_db > 40 and GOOD.shortfall(found)
    assert not GOOD.shortfall(lower(model, data, min_snr_db=80).evaluate(data))


def test_the_first_rows_of_a_tied_layer_can_be_wider():
    table, head = nn.Embedding(1024, WIDTH), nn.Linear(WIDTH, 1024, bias=False)
    head.weight, tokens = table.weight, torch.arange(8)
    model = Lambda(lambda x, table, head: head(table(x).flip(1)), table=table, head=head)
    plain, wider = (
        lowerdeck.lower(model, (tokens,), "xnnpack-8da4w", precision=each)
        for each in ({}, {"head@linear[:256]": "dynamic-int8"})
    )
    before, after = plain.run(tokens)[0], wider.run(tokens)[0]
    exact = head(final_rows(plain, tokens).flip(1))
    assert after[:, 256:].equal(before[:, 256:])
    assert snr_db(after[:, :256], exact[:, :256]) > snr_db(before[:, :256], exact[:, :256]) + 10
    assert wider.report.bytes - plain.report.bytes < 1.2 * 256 * WIDTH


def final_rows(lowered, tokens):
    from lowerdeck.verify.isolation import reference_values

    values = reference_values(lowered._methods["forward"].plan, [tokens])
    (node,) = final_graph(lowered).graph.find_nodes(
        op="call_function", target=torch.ops.aten.embedding.default
    )
    return values[node]


def time_step(t, layer):
    angle = t[:, None].float() * torch.exp(-math.log(10000) * torch.arange(16) / 16)
    return layer(torch.cat((angle.cos(), angle.sin()), 1))


def running_phase(pitch, layer):
    return layer((pitch.cumsum(1) * 2 * math.pi).sin())


@pytest.mark.parametrize("target", [INT8, "ethos-u85", "qnn-8a8w"])
@pytest.mark.parametrize(
    ("function", "draw"),
    [
        (time_step, lambda: torch.randint(1000, (8,))),
        (running_phase, lambda: 3 + torch.rand(8, 32)),
    ],
)
def test_sines_of_large_angles_are_not_quantized(function, draw, target):
    model, data = Lambda(function, layer=nn.Linear(32, 8)), [(draw(),) for _ in range(4)]
    lowered = lower(model, data, target_or_skip(target), verify=False)
    assert snr_db(lowered.run(*data[1])[0], model(*data[1])) > 30
