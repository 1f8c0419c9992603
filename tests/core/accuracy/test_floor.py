"""`evaluate`, and the floors that `lower` widens ops to meet."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowerdeck
from lossy_models import Transformer, batches
from lowerdeck import InputError, LoweringError
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db
from streaming import sharing_methods

INT8 = "xnnpack-int8"
MODELS = """
import torch
from torch import nn

def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4)).eval(), (torch.ones(4, 8),)

def closeness(actual, expected):
    return -(actual - expected).abs().max()
"""


pytestmark = pytest.mark.defaults


def cosine(actual, expected):
    return F.cosine_similarity(actual, expected, -1)


def one_bad_layer():
    """The third layer's results have an outlier, which the fourth does not read."""
    layers = [nn.Linear(64, 64) for _ in range(6)]
    layers[2].bias.data[0], layers[3].weight.data[:, 0] = 100, 0
    return nn.Sequential(*layers).eval()


def test_evaluate_gives_the_figures_of_the_emitted_program():
    model, data = Transformer().eval(), batches(2, 12, 8)
    lowered = lowerdeck.lower(model, data[0], INT8, calibration=data, verify=False)
    found = lowered.evaluate(((x, torch.tensor([1, 0])) for (x,) in data), cosine)
    actual, expected = (
        torch.cat([lowered.run(*x)[0] for x in data]),
        model(torch.cat([x for (x,) in data])),
    )
    assert found.calls == 8 and found.snr_db == pytest.approx(snr_db(actual, expected), abs=1e-3)
    assert found.worst_call_db < found.snr_db
    same = (actual.argmax(-1) == expected.argmax(-1)).double().mean().item()
    assert found.top_class_agreement == pytest.approx(same) and same < 1
    assert found.metric == pytest.approx(cosine(actual, expected).mean().item())
    assert lowered.report.to_dict()["evaluation"]["calls"] == 8


def test_a_metric_gets_results_as_the_model_returns_them():
    model = Lambda(lambda x, a: {"scores": a(x), "best": a(x).argmax(-1)}, a=nn.Linear(8, 4))
    data = batches(5, 8)
    found = lowerdeck.lower(model, data[0]).evaluate(data, lambda x, y: x["best"] == y["best"])
    assert found.metric == 1 and found.snr_db > 100


def test_evaluate_runs_other_methods_for_their_state():
    methods = sharing_methods()
    inputs = {name: (torch.randn(4, 16),) for name in methods}
    lowered, calls = lowerdeck.lower(methods, inputs), [(n, inputs[n]) for n in ("fill", "read")]
    found = lowered.evaluate(calls * 2, method="read")
    assert found.calls == 2 and found.snr_db > 100


@pytest.mark.parametrize(
    "data, metric, message",
    [
        ([], None, "no batch"),
        (torch.ones(2, 8), None, "iterable of input tuples"),
        ([(torch.ones(2, 9),)], None, "test batch 1"),
        ([(torch.ones(2, 8),)], lambda x: 1, r"metric\(actual, expected\) failed"),
        ([(torch.ones(2, 8),)], lambda x, y: "good", "must return a number"),
    ],
)
def test_evaluate_names_bad_input(data, metric, message):
    with pytest.raises(InputError, match=message):
        lowerdeck.lower(nn.Linear(8, 4), (torch.ones(2, 8),)).evaluate(data, metric)


def test_only_the_ops_at_fault_are_widened_and_the_choice_repeats():
    model, data = one_bad_layer(), batches(16, 64)
    plain = lowerdeck.lower(model, data[0], INT8, calibration=data, verify=False)
    lowered = lowerdeck.lower(model, data[0], INT8, calibration=iter(data), min_snr_db=30)
    assert plain.evaluate(data).snr_db < 25 and lowered.evaluate(batches(16, 64)).snr_db > 30
    assert {selector.split("@")[0] for selector in lowered.report.widened} == {"2", "3"}
    saved = json.loads(json.dumps(lowered.precision))
    again = lowerdeck.lower(model, data[0], INT8, calibration=data, precision=saved)
    assert again.buffer == lowered.buffer
    lowered.verify()


def test_a_floor_that_is_met_widens_nothing():
    data = batches(16, 64)
    lowered = lowerdeck.lower(one_bad_layer(), data[0], INT8, calibration=data, min_snr_db=3)
    assert not lowered.precision and lowered.report.evaluation.snr_db > 3


@pytest.mark.parametrize("target", [INT8, "xnnpack-8da4w"])
@pytest.mark.parametrize("recover", [False, True])
def test_a_metric_is_met(target, recover):
    model, data = Transformer().eval(), batches(2, 12, 8, count=4)
    options = {"metric": cosine, "min_metric": 0.9999, "recover": recover}
    lowered = lowerdeck.lower(model, data[0], target, calibration=data, **options)
    assert lowered.report.widened and not lowered.report.fallbacks
    assert lowered.evaluate(data, cosine).metric >= 0.9999


def test_a_floor_out_of_reach_fails_with_the_best_figure():
    model, data = one_bad_layer(), batches(16, 64)
    with pytest.raises(LoweringError, match=r"the best is \d\d\.\d dB, and min_snr_db is 90"):
        lowerdeck.lower(
            model, data[0], INT8, calibration=data, precision={"0": "int8"}, min_snr_db=90
        )


@pytest.mark.parametrize(
    "options", [{"metric": cosine}, {"min_metric": 0.9}, {"min_snr_db": float("nan")}]
)
def test_half_a_floor_is_refused(options):
    with pytest.raises(InputError, match=r"metric|finite"):
        lowerdeck.lower(nn.Linear(8, 4), (torch.ones(2, 8),), INT8, **options)


def test_the_command_saves_its_choice_and_judges_on_test_data(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text(MODELS)
    torch.save(torch.randn(32, 8), "seen.pt")
    torch.save(torch.randn(12, 8), "unseen.pt")
    common = ["lower", "nets.py:net", "-t", INT8, "--calibration", "seen.pt", "--recover"]
    judged = ["--test-data", "unseen.pt", "--metric", "nets.py:closeness", "--json"]
    first = cli(*common, *judged, "--min-snr-db", "48", "--save-precision", "p.json", "-o", "a.pte")
    report = json.loads(first[1])
    assert report["widened"]
    assert report["evaluation"]["calls"] == 3 and -0.01 < report["evaluation"]["metric"] < 0
    assert json.loads(cli(*common, "--json")[1])["recovery"]
    cli(*common, "--precision-file", "p.json", "-o", "b.pte")
    assert (tmp_path / "a.pte").read_bytes() == (tmp_path / "b.pte").read_bytes()
