"""Several sizes behind one method."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import lowerdeck
from lowerdeck import InputError
from lowerdeck.errors import ExecutionError
from lowerdeck.execute import loading
from lowerdeck.pte import Pte
from lowerdeck.util.compare import snr_db
from toolkit import target_or_skip

LENGTH = Dim("n", max=64)
OPTIONS = {"dynamic_shapes": ({1: LENGTH}, {1: LENGTH}), "buckets": {"n": [4, 16, 24]}}


class Mixer(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x, weights):
        y = self.layer(x).relu() * weights
        return y, y.mean(1)


def call(length, width=32):
    return torch.randn(1, length, width), torch.rand(1, length, 1)


@pytest.mark.parametrize(
    "target", ["xnnpack-fp32", "xnnpack-int8", "ethos-u55", "ethos-u85", "qnn-16a8w", "coreml-fp16"]
)
def test_the_method_picks_by_size_and_fails_on_any_other(target):
    model, data = Mixer().eval(), [call(length) for length in range(10, 26)]
    options = {"calibration": data, "test_data": [call(4), call(24)], **OPTIONS}
    lowered = lowerdeck.lower(model, call(7), target_or_skip(target), **options)
    pte = Pte(lowered.buffer)
    assert list(pte.plans) == ["forward"] and lowered.report.evaluation.calls == 2
    runtime = loading.load(lowered.buffer, pte.needs, lowered.artifacts)
    for inputs in map(call, (16, 4, 24, 4)):
        for found in (runtime.run("forward", inputs), lowered.run(*inputs)):
            assert all(snr_db(a, b) > 25 for a, b in zip(found, model(*inputs), strict=True))
    for inputs in (call(5), (call(4)[0], call(16)[1])):
        with pytest.raises((InputError, ExecutionError)):
            runtime.run("forward", inputs)
    with pytest.raises(InputError, match="16"):
        lowered.run(*call(5))


@pytest.mark.parametrize("target", ["xnnpack-fp32", "xnnpack-8da4w", "coreml-fp16"])
def test_weights_are_stored_once(target):
    model, target = Mixer(512).eval(), target_or_skip(target)
    one, three = (lowerdeck.lower(model, call(16, 512), target, **x) for x in ({}, OPTIONS))
    assert len(three.buffer) < 1.1 * len(one.buffer)


@pytest.mark.parametrize("target", ["qnn-fp16", "coreml-fp16"])
def test_methods_share_weights_by_default(target):
    model, target = Mixer(512).eval(), target_or_skip(target)
    inputs = {"short": call(4, 512), "long": call(8, 512)}
    both = lowerdeck.lower(dict.fromkeys(inputs, model), inputs, target)
    assert len(both.buffer) < 1.2 * len(lowerdeck.lower(model, inputs["long"], target).buffer)


def test_core_ml_lists_the_shapes():
    target = target_or_skip("coreml-fp16")
    from lowerdeck_coreml.serialize import load_model

    pte = Pte(lowerdeck.lower(Mixer().eval(), call(16), target, **OPTIONS).buffer)
    (blob,) = pte.file.program.backend_delegate_data
    for feature in load_model(bytes(blob.data), pte.named_data).inputs:
        shapes = feature.type.multiArrayType.enumeratedShapes.shapes
        assert [each.shape[1] for each in shapes] == [4, 16, 24]


def test_buckets_have_one_state():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(3))

        def forward(self, x):
            return self.total.add_(x.sum(0)) * 2

    options = {"dynamic_shapes": ({0: LENGTH},), "buckets": {"n": [1, 5]}}
    lowered = lowerdeck.lower(Total(), (torch.ones(2, 3),), **options)
    assert [lowered.run(torch.ones(n, 3))[0][0] for n in (5, 1, 5)] == [12, 14, 24]


def test_a_saved_program_and_the_command(cli, tmp_path):
    shapes = OPTIONS["dynamic_shapes"]
    program = torch.export.export(Mixer().eval(), call(7), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    for name in ("n", "x.1"):
        status, out, err = cli("lower", tmp_path / "m.pt2", "--buckets", f"{name}=2,8")
        assert status == 0 and f"forward[{name}=8]" in out, err


@pytest.mark.parametrize(
    "buckets, message",
    [({"m": [4]}, "no Dim called m"), ({"n": [4, 99]}, "to 64"), ({"n": []}, "list of sizes")],
)
def test_bad_buckets_are_named(buckets, message):
    with pytest.raises(InputError, match=message):
        lowerdeck.lower(Mixer(), call(4), **OPTIONS | {"buckets": buckets})


def test_the_refusal_of_a_dynamic_shape_names_buckets():
    target = target_or_skip("ethos-u85")
    with pytest.raises(InputError, match="buckets"):
        lowerdeck.lower(Mixer(), call(4), target, dynamic_shapes=OPTIONS["dynamic_shapes"])


@pytest.mark.parametrize(
    "firmware",
    [
        {"target": "cortex-m-int8"},
        {"target": "cadence-int8"},
        {"target": "ethos-u55", "runner": "corstone-300"},
    ],
)
def test_firmware_refuses_buckets_and_does_not_advise_them(firmware):
    target_or_skip(firmware["target"])
    options = {"calibration": "example", **OPTIONS, **firmware}
    for given in (options, options | {"buckets": None}):
        with pytest.raises(InputError, match="give each size a method"):
            lowerdeck.lower(Mixer().eval(), call(16), **given)
