"""`recover=True`. Gains are measured on the stock runtime, on data that it has not seen."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowerdeck
from lossy_models import WIDTH, SpelledNorm, Transformer, Uneven, batches, correlated
from lowerdeck import InputError
from lowerdeck.accuracy.recovery import gains, rotation, steps
from lowerdeck.diagnose.layer_errors import layer_errors
from lowerdeck.ir.nodes import aten
from lowerdeck.options import Options
from lowerdeck.suite.cases import fuzz
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db
from streaming import Gru
from toolkit import final_graph

INT8 = "xnnpack-int8"


def recovered(model, data, target=INT8, **options):
    lowered = lowerdeck.lower(model, data[0], target, calibration=data, recover=True, **options)
    lowered.verify()
    assert not [step.problem for step in lowered.report.recovery if step.problem]
    return lowered


def gain(model, make_data, target=INT8, **options):
    """The recovered program, and how many decibels better than the plain one it is."""
    data, unseen = make_data(), make_data()
    plain = lowerdeck.lower(model.eval(), data[0], target, calibration=data, **options)
    better = recovered(model, data, target, **options)
    assert better.report.kernels == plain.report.kernels
    return better, better.evaluate(unseen).snr_db - plain.evaluate(unseen).snr_db


def gains_of(lowered):
    return {x.step: x.after_db - x.before_db for x in lowered.report.recovery if x.kept}


@pytest.fixture
def keeping_every_step(monkeypatch):
    monkeypatch.setattr(steps, "_LEAST_GAIN_DB", -1e9)
    monkeypatch.setattr(rotation, "_MOST_ADDED", 10)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm, SpelledNorm])
def test_a_stream_with_an_outlier_is_turned(norm):
    lowered, won = gain(Transformer(norm), lambda: batches(2, 12, 8))
    assert gains_of(lowered)["rotate"] > 6 and won > 6
    assert "recover     rotate in forward" in str(lowered.report)


def test_a_stream_with_a_dynamic_length_is_turned():
    shapes = ({1: torch.export.Dim("length", min=2, max=16)},)
    data = [x for length in (5, 9, 12, 16) for x in batches(2, length, 8, count=2)]
    assert gains_of(recovered(Transformer().eval(), data, dynamic_shapes=shapes))["rotate"] > 6


def layers_in(lowered):
    return len(
        final_graph(lowered).graph.find_nodes(op="call_function", target=aten.linear.default)
    )


def test_a_stream_that_is_returned_is_turned_back_only_if_that_is_cheap(monkeypatch):
    model, data = Transformer().eval(), batches(2, 12, 8)
    model.head = nn.Identity()
    assert layers_in(recovered(model, data)) == 7
    monkeypatch.setattr(rotation, "_MOST_ADDED", 0.5)
    monkeypatch.setattr(steps, "_LEAST_GAIN_DB", -1e9)
    assert layers_in(recovered(model, data)) == 8


def test_scale_moves_across_sums_pools_and_flattening():
    lowered, won = gain(Uneven(), lambda: batches(4, 3, 8, 8))
    assert gains_of(lowered)["equalize"] > 12 and won > 12


def test_scale_does_not_move_across_a_clamp_that_would_feel_it(keeping_every_step):
    first, last = nn.Linear(8, 8), nn.Linear(8, 4)
    first.weight.data *= torch.logspace(-1, 1, 8)[:, None]
    model = Lambda(lambda x, a, b: b(F.relu6(a(x))), a=first, b=last)
    assert "equalize" not in gains_of(recovered(model, batches(16, 8)))


def test_keys_lose_what_they_have_in_common():
    lowered, won = gain(Transformer(outlier=0, key_offset=300), lambda: batches(2, 12, 8))
    assert gains_of(lowered)["center_keys"] > 4 and won > 4


def test_a_tail_that_has_no_effect_is_clipped():
    first = nn.Linear(16, 32)
    first.bias.data[:4] = -60
    model = Lambda(lambda x, a, b: b(F.gelu(a(x))), a=first, b=nn.Linear(32, 8))
    lowered, won = gain(model, lambda: batches(32, 16))
    assert gains_of(lowered)["ranges"] > 10 and won > 10


def test_rounding_makes_up_for_its_errors():
    lowered, won = gain(nn.Linear(64, 32), lambda: correlated(64, 64), "xnnpack-8da4w")
    assert gains_of(lowered)["round"] > 8 and won > 8


@pytest.mark.parametrize(
    "layer, shape",
    [
        (lambda: nn.Conv1d(4, 6, 3, stride=2, dilation=2, padding=1), (2, 4, 20)),
        (lambda: nn.Conv2d(4, 6, (3, 2), stride=(1, 2), padding=(2, 0), groups=2), (2, 4, 7, 8)),
        (lambda: nn.Conv3d(2, 3, 2, padding=1), (1, 2, 4, 4, 4)),
    ],
)
def test_rows_times_the_weight_are_the_convolution(layer, shape):
    from lowerdeck.accuracy.recovery.refit import _rows

    model, x = layer(), torch.randn(shape)
    graph = lowerdeck.lower(model, (x,))._methods["forward"].pipeline.canonical.graph
    (node,) = graph.find_nodes(op="call_function", target=aten.convolution.default)
    rows = _rows(node, x.reshape(node.args[0].meta["val"].shape), 0)
    found = model.weight.reshape(len(rows), -1, rows.shape[-1]) @ rows.mT
    expected = model(x).transpose(0, 1).flatten(1) - model.bias[:, None]
    torch.testing.assert_close(found.flatten(0, 1).sort().values, expected.sort().values)


def test_biases_make_up_for_a_mean_error():
    layer = nn.ConvTranspose2d(16, 4, 1)
    layer.weight.data[0] *= 100
    layer.weight.data[1:] -= layer.weight.data[1:].mean(0)

    def data():
        return [((5 + x) * (torch.arange(16) > 0)[:, None, None],) for (x,) in batches(1, 16, 8, 8)]

    lowered, won = gain(layer, data)
    assert gains_of(lowered)["biases"] > 6 and won > 6


def test_a_step_that_does_not_help_on_held_out_data_is_dropped():
    """Rounding is fitted to four directions, and the last batches lie elsewhere."""
    model, data = nn.Linear(64, 32), correlated(64, 64, 6) + batches(64, 64, count=2)
    lowered = recovered(model, data, "xnnpack-8da4w")
    assert [(step.step, step.kept) for step in lowered.report.recovery] == [("round", False)]
    assert lowered.buffer == lowerdeck.lower(model, data[0], "xnnpack-8da4w").buffer


def test_a_rewrite_that_changes_the_float_result_is_dropped_and_named(monkeypatch):
    monkeypatch.setattr(gains, "_fold", lambda *arguments, is_gain: None)
    monkeypatch.setattr(steps, "_SUSPECT_DB", 0)  # This model has next to nothing to lose.
    monkeypatch.setattr(steps, "rotate_streams", lambda editor, **options: False)
    model, data = Transformer().eval(), batches(2, 12, 8)
    lowered = lowerdeck.lower(model, data[0], INT8, calibration=data, recover=True)
    assert any("changed the result" in (x.problem or "") for x in lowered.report.recovery)
    lowered.verify()


def test_tied_weights_stay_tied(keeping_every_step):
    table, model = nn.Embedding(2048, WIDTH), Transformer(SpelledNorm, outlier=0)
    model.embed, model.head = table, nn.Linear(WIDTH, 2048, bias=False)
    model.head.weight = table.weight
    data = [(torch.randint(2048, (2, 12)),) for _ in range(8)]
    plain = lowerdeck.lower(model.eval(), data[0], "xnnpack-8da4w")
    lowered = recovered(model, data, "xnnpack-8da4w")
    assert {"rotate", "round"} <= set(gains_of(lowered))
    assert len(lowered.buffer) - len(plain.buffer) < table.weight.numel() / 4


def test_methods_keep_sharing_their_weights(keeping_every_step):
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128)).eval()
    data = {"few": correlated(4, 128), "many": correlated(64, 128)}
    given = dict.fromkeys(data, model), {name: each[0] for name, each in data.items()}
    plain = lowerdeck.lower(*given, "xnnpack-8da4w")
    lowered = lowerdeck.lower(*given, "xnnpack-8da4w", calibration=data, recover=True)
    lowered.verify()
    assert lowered.buffer != plain.buffer and len(lowered.buffer) <= 1.03 * len(plain.buffer)


def test_a_model_that_ends_in_argmax_is_judged_by_its_scores():
    model = Lambda(lambda x, net: net(x).argmax(-1), net=Uneven())
    assert gains_of(recovered(model.eval(), batches(4, 3, 8, 8)))["equalize"] > 12


def test_state_is_kept_as_it_was(keeping_every_step):
    model = Gru().eval()
    data = batches(*model.shape)
    assert recovered(model, data).evaluate(data).snr_db > 25


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_verify_with_every_step(seed, keeping_every_step):
    model, inputs = fuzz.random_program(seed)
    recovered(model.eval(), [inputs, inputs])


def test_it_needs_data_to_hold_out():
    x = torch.randn(2, 8)
    for data in ("example", [(x,)]):
        with pytest.raises(InputError, match="at least 2 calibration batches"):
            lowerdeck.lower(nn.Linear(8, 4), (x,), INT8, calibration=data, recover=True)
    assert not lowerdeck.lower(nn.Linear(8, 4), (x,), recover=True).report.recovery


def test_a_generator_is_read_whole_each_time():
    """Only its last batch is large, and recovery calibrates again after each rewrite."""
    model, data = Uneven().eval(), [*batches(4, 3, 8, 8), (9 * torch.randn(4, 3, 8, 8),)]
    from_list, from_generator = (
        lowerdeck.lower(model, data[0], INT8, calibration=each, recover=True)
        for each in (data, iter(data))
    )
    assert from_generator.buffer == from_list.buffer
    assert snr_db(from_generator.run(*data[-1])[0], model(*data[-1])) > 15  # 2 dB if clipped


def test_explain_shows_the_errors_of_the_recovered_program():
    model, data = Transformer().eval(), batches(2, 12, 8)
    request = Options(INT8, calibration=data, recover=True)
    lowered = lowerdeck.lower(torch.export.export(model, data[0]), **request.as_arguments())
    errors, _ = layer_errors(request, lowered._methods["forward"])
    last = list(errors["total"].values())[-1]
    assert last == pytest.approx(lowered.evaluate(data[:1]).snr_db, abs=1.5)
