"""Mutable buffers as Core ML's own state, and weights that methods share."""

import copy

import pytest
import torch
from torch import nn

import lowerdeck
from cached_decoder import Decoder, step
from lowerdeck import InputError, LoweringError
from lowerdeck.pte import Pte
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck_coreml import CoreMLTarget, serialize
from lowerdeck_coreml.vendor import types
from toolkit import assert_matches, lowered_and_verified

IOS18 = CoreMLTarget("coreml-fp16", "iOS18", share_weights=False)
SHARING = CoreMLTarget("coreml-fp16", "iOS18", share_weights=True)


class Running(nn.Module):
    def __init__(self, result=lambda before, after, x: before * after + x, first=0.0):
        super().__init__()
        self.result = result
        self.register_buffer("total", torch.full((2, 4), first))

    def forward(self, x):
        before = self.total.clone()
        self.total.add_(x)
        return self.result(before, self.total, x) if self.result else x.erf()


def functions(lowered):
    pte = Pte(lowered.buffer)
    blobs = [bytes(each.data) for each in pte.file.program.backend_delegate_data]
    return [serialize.load_model(blob, pte.named_data).function for blob in blobs]


def count_states(lowered):
    inputs = (var for function in functions(lowered) for var in function.inputs.values())
    return sum(types.is_state(var.sym_type) for var in inputs)


def assert_tracks(lowered, model, calls):
    for _ in range(2):
        eager = copy.deepcopy(model)
        for method, inputs in calls:
            assert_matches(lowered.run(*inputs, method=method), eager(*inputs), 45)
        lowered.reset()


def test_cache_is_core_mls_own_state():
    model = Decoder().eval()
    lowered = lowered_and_verified(model, *step(0), target=IOS18, repair=True)
    assert (count_states(lowered), len(lowered.report.partitions)) == (4, 1)
    assert not lowered.report.kernels and not lowered.report.repairs
    assert_tracks(lowered, model, [(None, step(start)) for start in range(4)])


@pytest.mark.parametrize(
    ("model", "options", "states"),
    [
        (Running(), {}, 1),
        (Running(lambda before, after, x: after), {}, 1),
        (Running(lambda before, after, x: after.tanh() + x), {"keep_on_host": ["tanh"]}, 1),
        (Running(None), {}, 1),
        (Running(first=1.0), {}, 0),
        (Running(lambda before, after, x: before), {}, 0),
        (Running(lambda before, after, x: before.tanh() + after), {"keep_on_host": ["tanh"]}, 0),
        (Running(None), {"keep_on_host": ["erf"]}, 0),
        (Running(), {"target": "coreml-fp16"}, 0),
        (Running(), {"target": CoreMLTarget("coreml-fp32", "iOS18")}, 0),
    ],
)
def test_buffer_stays_in_the_pte_unless_core_ml_can_hold_it(model, options, states):
    lowered = lowered_and_verified(model, torch.randn(2, 4), **{"target": IOS18, **options})
    assert count_states(lowered) == states
    assert ("aten::copy_" in lowered.report.kernels) == (not states)
    assert_tracks(lowered, model, [(None, (torch.randn(2, 4),)) for _ in range(3)])


@pytest.mark.parametrize(("units", "length"), [("all", 32), ("cpu_and_ne", 32), ("cpu_only", 4)])
def test_rows_of_state_suit_the_neural_engine(units, length):
    model, target = Running(), CoreMLTarget("coreml-fp16", "iOS18", units)
    lowered = lowered_and_verified(model, torch.randn(2, 4), target=target)
    (function,) = functions(lowered)
    assert function.inputs["state_0"].shape == (2, length)
    assert_tracks(lowered, model, [(None, (torch.randn(2, 4),)) for _ in range(3)])


@pytest.mark.parametrize(("dtype", "declared"), [(torch.float32, "fp32"), (torch.float16, "fp16")])
def test_edges_have_the_types_of_the_programs_tensors(dtype, declared):
    """The runtime would convert from fp32 to fp16 one value at a time."""
    x = torch.randn(2, 4, dtype=dtype)
    lowered = lowered_and_verified(lambda x, y: (x.tanh(), y.sin()), x, x + 1, target=IOS18)
    (function,) = functions(lowered)
    edges = (*function.inputs.values(), *function.outputs)
    assert {types.builtin_to_string(var.dtype) for var in edges} == {declared}


def test_edge_program_keeps_its_buffer():
    lowered = lowered_and_verified(Running(), torch.randn(2, 4), target=IOS18)
    assert lowered.edge.exported_program().graph_signature.buffers_to_mutate
    assert lowered.edge.to_executorch().buffer


def test_methods_share_weights_and_a_cache():
    model, inputs = Decoder().eval(), {"prefill": step(0, 8), "decode": step(8)}
    apart, shared = (
        lowerdeck.lower(dict.fromkeys(inputs, model), inputs, target) for target in (IOS18, SHARING)
    )
    shared.verify()
    weights = sum(parameter.numel() * 2 for parameter in model.parameters())
    assert len(apart.buffer) - len(shared.buffer) > 0.9 * weights
    assert (count_states(shared), len(shared.report.partitions)) == (0, 2)
    assert_tracks(shared, model, [*inputs.items(), ("decode", step(9))])


@pytest.mark.parametrize("name", ["coreml-fp16", "coreml-int8"])
def test_methods_of_one_package_have_a_state_each(name):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    models = {
        method: Lambda(lambda x, layer, own: own(layer(x)), layer=layer, own=Running())
        for method in ("left", "right")
    }
    target = CoreMLTarget(name, "iOS18", share_weights=True, mlpackages=True)
    lowered = lowerdeck.lower(models, dict.fromkeys(models, (x,)), target, external_weights=True)
    lowered.verify()
    assert not lowered.report.kernels
    assert len({path.split("/")[0] for path in lowered.artifacts}) == 1
    first = lowered.run(x, method="left")[0]
    assert torch.equal(lowered.run(x, method="right")[0], first)
    assert not torch.equal(lowered.run(x, method="left")[0], first)


def test_sharing_needs_ios18_and_plain_names():
    with pytest.raises(InputError, match="iOS18"):
        CoreMLTarget(share_weights=True)
    inputs = dict.fromkeys(["a", "b c"], (torch.randn(2, 4),))
    with pytest.raises(LoweringError, match="'b c' is not a name"):
        lowerdeck.lower(dict.fromkeys(inputs, nn.Linear(4, 4)), inputs, SHARING)


def test_fallback_leaves_state_and_sharing_as_they_are():
    stateful = lowerdeck.lower(Running(), (torch.randn(2, 4),), IOS18, fallback="xnnpack-fp32")
    assert count_states(stateful) == 1
    layer, inputs = nn.Linear(256, 256), {n: (torch.randn(len(n), 256),) for n in ("a", "bb")}
    alone, beside = (
        len(lowerdeck.lower(dict.fromkeys(inputs, layer), inputs, SHARING, fallback=each).buffer)
        for each in (None, "xnnpack-fp32")
    )
    assert beside == alone < 1.2 * 2 * 256 * 256
