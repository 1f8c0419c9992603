"""Mutable buffers, within one method and shared between several."""

import pytest
import torch
from executorch.extension.pybindings import portable_lib
from torch import nn

import lowerdeck
from lowerdeck import registry
from lowerdeck.errors import InputError, VerificationError
from lowerdeck.execute import loading
from lowerdeck.ir.state import is_shared
from lowerdeck.pte import Pte, emitter
from lowerdeck.pte.registered import python_runtime
from lowerdeck.pte.state_arena import StateArena
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db
from toolkit import target_or_skip

X = torch.linspace(-1, 1, 64).reshape(4, 16)


class Memory(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.layer = nn.Linear(16, 16)
        self.register_buffer("kept", torch.full((4, 16), first))


def methods(first=0.0):
    """One fills the memory, one adds to it, and one only reads it."""
    torch.manual_seed(0)
    memory = Memory(first)
    return {
        "fill": Lambda(lambda x, m: m.kept.copy_(m.layer(x) * 8).mean(1), m=memory),
        "step": Lambda(lambda x, own: own.layer(own.kept.add_(x)), own=memory),
        "read": Lambda(lambda x, m: m.layer(m.kept + x), m=memory),
    }


def lower(models, target="xnnpack-fp32", **options):
    return lowerdeck.lower(models, dict.fromkeys(models, (X,)), target, **options)


ORDER = ["read", "fill", "read", "step", "step", "read"]


@pytest.mark.parametrize("first", [0.0, 0.5])
@pytest.mark.parametrize("target", ["xnnpack-fp32", "coreml-fp16", "ethos-u55", "qnn-16a8w"])
def test_methods_share_a_buffer(target, first):
    models, calls = methods(first), [(name, (X,)) for name in ORDER]
    lowered = lower(models, target, calibration=calls)
    assert [check.method for check in lowered.verify()] == list(models)
    assert [check.calls for check in lowered.verify(calls=calls)] == [3, 1, 2]
    expected = [models[name](X).detach() for name in ORDER]
    for _ in range(2):
        for name, wanted in zip(ORDER, expected, strict=True):
            assert snr_db(lowered.run(X, method=name)[0], wanted) > 15
        lowered.reset()


def test_calibration_sees_what_another_method_has_left():
    models = {name: each for name, each in methods().items() if name != "step"}
    from_examples = lower(models, "xnnpack-int8", calibration="example")
    by_method = lower(models, "xnnpack-int8", calibration={"fill": [(X,)], "read": [(X,)]})
    expected = [each(X).detach() for each in models.values()][-1]
    for lowered in (from_examples, by_method):
        assert snr_db([lowered.run(X, method=name) for name in models][-1][0], expected) > 30


def test_verify_notices_state_that_is_not_shared(monkeypatch):
    def apart(programs):
        graphs = enumerate(each.graph for each in programs.values())
        return StateArena(
            1024, {n: 256 * i for i, each in graphs for n in each.nodes if is_shared(n)}
        )

    monkeypatch.setattr(emitter, "state_arena", apart)
    with pytest.raises(VerificationError, match="output 0 of step"):
        lower(methods()).verify()


@pytest.mark.parametrize("first", [0.0, 0.5])
def test_a_method_that_loads_late_keeps_the_state(first):
    models = methods(first)
    # ExecuTorch's `Program` shares its arenas, and loads each method when it is first asked for.
    program = python_runtime().load_program(lower(models).buffer)
    for name in ("step", "read", "fill", "read"):
        assert snr_db(program.load_method(name).execute([X])[0], models[name](X).detach()) > 80


def test_a_module_with_arenas_for_each_method_refuses_only_shared_state():
    counter = Lambda(lambda x, total: total.add_(x) * 1, total=torch.ones(4, 16))
    data = lower(methods() | {"count": counter}).buffer
    module = portable_lib._load_for_executorch_from_buffer(data)
    assert [module.run_method("count", [X])[0].sum().round() for _ in range(2)] == [64, 64]
    with pytest.raises(RuntimeError):
        module.run_method("read", [X])


def test_a_method_leaves_the_state_of_another_alone():
    counter = Lambda(lambda x, total: total.add_(x) * 1, total=torch.ones(4, 16))
    lowered = lower({"count": counter, "other": Lambda(lambda x: (x * 7).erf() + x)})
    outputs = [lowered.run(X, method=name)[0] for name in ("count", "other", "count")]
    assert torch.allclose(outputs[2], 1 + 2 * X)


def test_a_method_that_only_reads_state_does_not_copy_it():
    plans = Pte(lower(methods()).buffer).plans
    assert not plans["read"].operators and plans["step"].operators


def test_a_buffer_that_another_method_sees_in_part_is_refused():
    whole = torch.zeros(8, 16)
    models = {
        "write": Lambda(lambda x, kept: kept.add_(1)[:4] + x, kept=whole),
        "read": Lambda(lambda x, part: part + x, part=whole[4:]),
    }
    with pytest.raises(InputError, match="write writes to the buffer kept, which read reads as"):
        lower(models)


def test_a_sequence_must_name_its_methods():
    with pytest.raises(InputError, match="a sequence of pairs"):
        lower(methods(), "xnnpack-int8", calibration=[(X,)])
    with pytest.raises(InputError, match="no method 'fil'"):
        lower(methods()).verify(calls=[("fil", (X,))])


@pytest.mark.parametrize("target", ["xnnpack-fp32", "coreml-fp16"])
def test_constant_methods(target):
    given = {"size": 128, "ids": [2, 7], "cached": True, "rate": 0.5, "table": torch.arange(3.0)}
    lowered = lowerdeck.lower(
        {"go": nn.Linear(16, 4)}, {"go": (X,)}, target, constant_methods=given
    )
    lowered.verify()
    pte = Pte(lowered.buffer)
    executor = loading.load(pte.data, pte.needs, lowered.artifacts)
    assert [executor.run(name, []) for name in list(given)[:4]] == [[128], [2, 7], [True], [0.5]]
    assert lowered.run(method="table")[0].tolist() == [0, 1, 2]
    assert pte.method_named(None) == "go"


@pytest.mark.parametrize("given", [{"forward": 1}, {"size": None}, {"size": object()}])
def test_a_bad_constant_method_is_named(given):
    with pytest.raises(InputError, match=f"constant_methods: '?{next(iter(given))}"):
        lowerdeck.lower(nn.ReLU(), (X,), constant_methods=given)


def test_constant_methods_on_the_command_line(cli, tmp_path):
    torch.export.save(torch.export.export(nn.ReLU(), (X,)), tmp_path / "m.pt2")
    given = ["size=128", "ids=[2, 7]", "cached=true", "label=a=b"]
    words = ["lower", tmp_path / "m.pt2", "-o", tmp_path / "m.pte"]
    assert cli(*words, *(f"--constant-methods={each}" for each in given))[0] == 0
    executor = loading.load((tmp_path / "m.pte").read_bytes(), ["XnnpackBackend"], {})
    found = [executor.run(name, []) for name in ("size", "ids", "cached", "label")]
    assert found == [[128], [2, 7], [True], ["a=b"]]
    for bad in ("size", "=3", "size=null", f"size={2**63}"):
        status, _, error = cli(*words, "--constant-methods", bad)
        assert status == 2 and "constant" in error, bad


class Accumulate(nn.Module):
    def __init__(self, total):
        super().__init__()
        self.total = nn.Buffer(total)

    def forward(self, x):
        return self.total.add_(x) * 2


class Peek(Accumulate):
    def forward(self, x):
        return self.total * x


class PeekOnHost(Accumulate):
    def forward(self, x):
        return (self.total.atan() * 0 + self.total) * x


@pytest.mark.parametrize("reader", [Peek, PeekOnHost])
@pytest.mark.parametrize("name", ["ethos-u55", "cortex-m-int8"])
def test_shared_buffer_of_integers_has_one_scale(name, reader):
    add, x = Accumulate(torch.zeros(64)), torch.rand(64)
    calls = [(method, (x,)) for method in ("add", "peek", "add", "add", "add", "add", "add")]
    lowered = lowerdeck.lower(
        {"add": add, "peek": reader(add.total)},
        dict.fromkeys(("add", "peek"), (x,)),
        registry.make_target(target_or_skip(name), integer_io=True),
        calibration=calls,
        keep_on_host=["atan"] * (reader is PeekOnHost),
    )
    lowered.run(x, method="add")
    assert (lowered.run(x, method="peek")[0] - x * x).abs().max() < 0.05
    assert (reader is Peek) == ("quantize_per_tensor" not in " ".join(lowered.report.kernels))
