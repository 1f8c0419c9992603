"""The QNN targets, on Qualcomm's compiler and its x86 HTP emulator."""

import json
import os
import time
from typing import get_args

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowerdeck
from benchmarks.models import MODELS, workload
from lowerdeck import InputError, VerificationError
from lowerdeck.pte import Pte
from lowerdeck.rules import Rules
from lowerdeck.suite.cases.tools import Lambda, trained
from lowerdeck.util.compare import snr_db
from lowerdeck_qnn import BACKEND, QnnTarget, adaptor, compiler, options, sdk
from lowerdeck_qnn.builder import Builder
from lowerdeck_qnn.executor import Emulator
from lowerdeck_qnn.graph import ChannelGrids
from lowerdeck_runners.host.build import HostRunner
from toolkit import (
    CONV3D,
    REPORTED,
    ROOT,
    assert_passes,
    assert_support_table_is_current,
    host_ops,
    lowered_and_verified,
    lowered_case,
    mlp,
    needs_runner,
)


@pytest.mark.parametrize("case", CONV3D)
@pytest.mark.parametrize("flow", BACKEND.targets)
def test_conv3d(flow, case):
    assert_passes(flow, case, wholly=True)


@pytest.mark.parametrize("case", [*REPORTED, "model/text", *(f"fuzz/{seed}" for seed in range(8))])
@pytest.mark.parametrize("flow", ["qnn-fp16", "qnn-8a8w"])
def test_case(flow, case):
    assert_passes(flow, case)


@pytest.mark.parametrize(
    "name", [n if n == "ds_cnn" else pytest.param(n, marks=pytest.mark.slow) for n in MODELS]
)
def test_benchmark_model_is_one_partition(name):
    work = workload(name)
    report = lowered_and_verified(work.model, *work.example, target="qnn-8a8w").report
    assert (len(report.partitions), report.fallbacks) == (1, [])
    assert report.cost["ddr_bytes"] > 0 and "spill_bytes" in report.cost


@pytest.mark.parametrize(
    ("target", "activations", "bits", "blocks"),
    [
        ("qnn-fp16", "float16", None, None),
        ("qnn-8a8w", "uint8", 8, None),
        ("qnn-16a8w", "uint16", 8, None),
        ("qnn-16a4w", "uint16", 4, None),
        ("qnn-16a4w-block", "uint16", 4, (32, 2)),
    ],
)
def test_graph_has_the_precision_in_the_targets_name(
    monkeypatch, target, activations, bits, blocks
):
    graphs, real = [], compiler.Compiler.compile

    def recording(self, graph, timeout):
        graphs.append(graph)
        return real(self, graph, timeout)

    monkeypatch.setattr(compiler.Compiler, "compile", recording)
    lowered = lowered_and_verified(nn.Linear(64, 32), torch.randn(4, 64), target=target)
    (layer,) = (call for call in graphs[-1].calls if call.kind in ("Conv2d", "FullyConnected"))
    source, weight, _ = layer.inputs
    assert source.dtype == layer.outputs[0].dtype == activations
    assert not lowered.report.substitutions
    if bits is None:
        assert weight.dtype == "float16"
    else:
        assert isinstance(weight.grid, ChannelGrids) and weight.grid.bits == bits
        assert 2 ** (bits - 2) < np.abs(weight.data.astype(int)).max() <= 2 ** (bits - 1)
        assert getattr(weight.grid.blocks, "shape", None) == blocks


def test_block_weights_that_the_vendor_gets_wrong_are_replaced_and_reported():
    conv, x = nn.Conv2d(64, 32, 3), torch.randn(1, 64, 6, 6)
    (changed,) = lowered_and_verified(conv, x, target="qnn-16a4w-block").report.substitutions
    assert changed.precision == "16a4w" and "block" in changed.reason


@pytest.mark.parametrize("shape", [(7, 9), (3, 40, 50), (2, 2, 3, 4, 5)])
def test_mean_far_finer_than_its_input(shape):
    for _ in range(4):
        lowered_and_verified(torch.mean, torch.randn(shape), target="qnn-8a8w")


@pytest.mark.parametrize("target", ["qnn-fp16", "qnn-8a8w", "qnn-16a8w"])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: F.hardsigmoid(x * 0.3), (1, 8, 4, 4)),
        (lambda x: (x * x * 0.1 + 0.1).log(), (1, 8, 4, 4)),
        (lambda x: F.pad(x, [0, 2]), (5, 7, 1, 9)),
        (lambda x: F.pad(x, [0, 1, 1, 2]), (2, 5, 3)),
        (lambda x: x.cumsum(1), (2, 3, 4, 5)),
        (lambda x: x.expand(4, 5) * 2, (4, 1)),
        (lambda x: (x.reshape(5, -1) + torch.arange(5.0)[:, None])[:, None], (5,)),
        (lambda x: (x.reshape(5, -1) + torch.arange(5.0)[:, None])[:, None], (15,)),
        (lambda x: x / (x.flip(0).abs() + 0.5), (6, 10)),
        (lambda x: x.sum(0), (2, 3, 4, 5)),
        (lambda x: (F.layer_norm(y := x + x, [7]), y.mean((0, 1))), (1, 3, 7, 7)),
        (lambda x: F.layer_norm(x, [5]), (2, 2, 3, 4, 5)),
        (lambda x: (x * 0.3).softmax(-1), (3, 42, 2)),
        (lambda x: x.amax((1, 3)), (5, 6, 5, 1, 1)),
        (lambda x: x.amin((0, 2, 3)), (2, 3, 4, 2, 3)),
        (lambda x: x.cumsum(0) + x.cumsum(3), (1, 2, 3, 4, 5)),
    ],
)
def test_ops_that_the_htp_gets_wrong_as_they_stand(target, function, shape):
    assert not host_ops(lowered_and_verified(function, torch.randn(shape), target=target))


@pytest.mark.parametrize("offset", [-0.6, -0.1, 0.1, 0.6])
def test_second_factor_keeps_its_extremes(offset):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, 2, 1, 8, 8, generator=generator)
    inputs = (torch.eye(8).repeat(2, 1, 1, 1), a + offset, b + abs(offset))
    lowered = lowered_and_verified(lambda eye, a, b: eye @ (a @ b), *inputs, target="qnn-8a8w")
    expected = inputs[1] @ inputs[2]
    assert (lowered.run(*inputs)[0] - expected).abs().max() < 0.03 * expected.abs().max()


@pytest.mark.parametrize("target", ["qnn-8a8w", "qnn-16a8w"])
def test_product_of_layers_that_are_both_broadcast(target):
    def forward(x, first, second):
        hidden = first(x)
        return second(hidden)[:, 0] * hidden

    model = Lambda(forward, first=nn.Conv2d(4, 1, 2), second=nn.Conv2d(1, 1, 1, bias=False))
    assert not host_ops(lowered_and_verified(model, torch.randn(5, 4, 6, 6), target=target))


@pytest.mark.parametrize("target", ["qnn-8a8w", "qnn-16a8w"])
@pytest.mark.parametrize("crop", [np.s_[:, :, 3:], np.s_[..., 7:], np.s_[1:]])
@pytest.mark.parametrize("after", [F.silu, nn.BatchNorm2d(8).eval()], ids=["silu", "norm"])
def test_product_of_a_cropped_layer(target, crop, after):
    layers = {"conv": nn.Conv2d(3, 8, 3), "after": Lambda(after) if after is F.silu else after}
    for parameter in layers["after"].parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    model = Lambda(lambda x, conv, after: after(conv(x)[crop]), **layers)
    assert not host_ops(lowered_and_verified(model, torch.randn(2, 3, 17, 17), target=target))


def test_sixteen_bit_elu_of_a_narrow_range():
    lowered_and_verified(F.elu, torch.linspace(-0.11, 0, 64), target="qnn-16a8w")


def test_lone_window_that_is_dilated_and_strided():
    conv = nn.Conv1d(3, 1, 2, stride=2, padding=1, dilation=2)
    assert not host_ops(lowered_and_verified(conv, torch.randn(2, 3, 2), target="qnn-fp16"))


def broadcast_after_a_matmul():
    def forward(x):
        product = x @ x.transpose(-1, -2)
        return product.permute(3, 2, 1, 0) + product

    return Lambda(forward), torch.randn(3, 1, 1, 4), "qnn-fp16"


def depthwise_after_a_slice():
    dense = nn.ConvTranspose1d(3, 3, 1, dilation=2, bias=False)
    cropping = nn.ConvTranspose1d(3, 3, 1, padding=1, groups=3, bias=False)
    return nn.Sequential(dense, cropping), torch.randn(3, 3, 6), "qnn-8a8w"


def maximum_pooling_after_padding():
    def forward(x, conv, limit):
        padded = F.pad(torch.minimum(conv(torch.cat([x] * 3)), limit), [1, 2, 2, 2])
        return F.max_pool2d(padded.transpose(0, 1), 3, 1, 1)

    conv = nn.ConvTranspose2d(1, 1, 2, dilation=2, bias=False)
    model = Lambda(forward, conv=conv, limit=torch.randn(3, 1, 6, 3))
    return model, torch.randn(1, 1, 4, 1), "qnn-8a8w"


def mean_after_padding():
    def forward(x, norm):
        padded = F.pad(x, [1, 2])
        means = norm(padded.mean((0, 3))).t() * 1.5
        return F.pad(means, [1, 0, 0, 1]), padded.flip(1, 3).permute(2, 3, 0, 1)

    return Lambda(forward, norm=trained(nn.BatchNorm1d(3))), torch.randn(6, 7, 3, 5), "qnn-8a8w"


FUSED_WRONGLY = [
    broadcast_after_a_matmul,
    depthwise_after_a_slice,
    maximum_pooling_after_padding,
    mean_after_padding,
]


@pytest.mark.parametrize("make", FUSED_WRONGLY)
def test_ops_that_the_htp_must_not_fuse(make):
    model, x, target = make()
    assert not host_ops(lowered_and_verified(model, x, target=target))


@pytest.mark.parametrize("make", FUSED_WRONGLY[:2])
def test_repair_finds_a_wrong_fusion_by_itself(monkeypatch, make):
    monkeypatch.setattr(Builder, "fenced", lambda self, source, kind: source)
    model, x, target = make()
    lowered = lowered_and_verified(model, x, target=target, repair=True)
    assert [repair.remedy for repair in lowered.report.repairs] == ["fence"]
    assert not host_ops(lowered)


def test_programs_with_one_signature_keep_their_own_results():
    x = torch.randn(4, 8)
    first, second = (lowered_and_verified(f, x, target="qnn-fp16") for f in (torch.sin, torch.cos))
    headers = [
        Pte(p.buffer).file.program.backend_delegate_data[0].data[:12] for p in (first, second)
    ]
    twin = Emulator(Pte(second.buffer.replace(headers[1], headers[0])), {})
    assert snr_db(first.run(x)[0], x.sin()) > 50
    assert snr_db(twin.run("forward", [x])[0], x.cos()) > 50


def test_integer_inputs_and_outputs_need_no_kernel():
    target = QnnTarget("qnn-16a8w", integer_io=True)
    lowered = lowered_and_verified(mlp(), torch.randn(9, 8), target=target)
    assert Pte(lowered.buffer).inputs("forward")[0].dtype == torch.uint16
    assert [each.side for each in lowered.report.integer_io] == ["input", "output"]
    assert not lowered.report.kernels
    with pytest.raises(InputError, match="no integers"):
        QnnTarget("qnn-fp16", integer_io=True)


def test_performance_mode_reaches_the_runtime():
    lowered, _, _ = lowered_case("layer/linear", QnnTarget(performance_mode="low_power_saver"))
    (spec,) = Pte(lowered.buffer).plans["forward"].delegates[0].compile_specs
    chosen = options.flatbuffer_to_option(bytes(spec.value)).backend_options.htp_options
    assert chosen.performance_mode.name == "kHtpLowPowerSaver"
    assert len({options.serialized("SM8650", m) for m in get_args(options.PerformanceMode)}) == 9
    with pytest.raises(InputError, match="burst"):
        QnnTarget(performance_mode="fast")


def test_methods_share_their_weights():
    layer, inputs = (
        nn.Linear(512, 512),
        {"one": (torch.randn(1, 512),), "many": (torch.randn(9, 512),)},
    )
    apart, shared = (
        lowerdeck.lower(
            dict.fromkeys(inputs, layer),
            inputs,
            QnnTarget("qnn-fp16", share_weights=flag),
            repair=flag,
        )
        for flag in (False, True)
    )
    assert len(apart.buffer) - len(shared.buffer) > 0.95 * layer.weight.numel() * 2
    assert not shared.report.repairs and not shared.report.warnings
    shared.verify()


def test_methods_stay_apart_on_a_core_that_cannot_share_weights():
    layer, inputs = nn.Linear(8, 8), {"one": (torch.randn(1, 8),), "many": (torch.randn(9, 8),)}
    target = QnnTarget("qnn-8a8w", soc="SM8450", share_weights=True)
    calibration = {name: [each] for name, each in inputs.items()}
    lowered = lowerdeck.lower(dict.fromkeys(inputs, layer), inputs, target, calibration=calibration)
    blobs = {bytes(each.data) for each in Pte(lowered.buffer).file.program.backend_delegate_data}
    assert len(blobs) == 2 and not lowered.artifacts


def test_padding_of_padding():
    def forward(x, conv):
        padded = F.pad(x, [1, 2, 1, 1])
        return padded, conv(padded)

    model = Lambda(forward, conv=nn.ConvTranspose2d(2, 6, 3, groups=2, bias=False))
    lowered_and_verified(model, torch.randn(1, 2, 6, 7), target="qnn-fp16")


def test_dilated_kernel_of_one():
    conv = nn.Conv2d(1, 1, 1, stride=2, dilation=2, bias=False)
    model = Lambda(lambda x, conv: torch.stack([conv(x)] * 3, 1), conv=conv)
    lowered = lowered_and_verified(model, torch.randn(2, 1, 1, 1), target="qnn-fp16")
    assert "conv2d" not in host_ops(lowered)


def test_sixteen_bit_factor_reaches_the_top_of_its_range():
    x = torch.ones(3, 3)
    lowered = lowered_and_verified(torch.matmul, x, x.clone(), target="qnn-16a8w")
    assert (lowered.run(x, x)[0] - 3).abs().max() < 1e-3


@pytest.mark.parametrize(("fault", "reason"), [(os.abort, "SIGABRT"), (time.sleep, "within 5 s")])
def test_vendor_that_aborts_or_hangs_costs_one_op(monkeypatch, fault, reason):
    real, x = compiler.Worker.call, torch.randn(9, 8)
    model = Lambda(lambda x, a: a(x).sigmoid(), a=nn.Linear(8, 8))

    def faulty(self, function, *args, timeout=None):
        if function is adaptor.compile_graph and any(c.kind == "Sigmoid" for c in args[-1].calls):
            function, args = fault, [600] * (fault is time.sleep)
        return real(self, function, *args, timeout=timeout)

    monkeypatch.setattr(compiler.Worker, "call", faulty)
    lowered = lowered_and_verified(model, x, target=QnnTarget("qnn-fp16", timeout=5))
    assert host_ops(lowered) == ["sigmoid"] and reason in lowered.report.fallbacks[0].reason


@pytest.mark.parametrize("target", ["qnn-8a8w", "qnn-16a8w"])
def test_row_of_zeros_normalizes_to_zeros(target):
    x = torch.randn(6, 32) * torch.tensor([1, 0, 1, 1, 0, 1])[:, None]
    assert not lowered_and_verified(F.normalize, x, target=target).run(x)[0][1].any()


@pytest.mark.parametrize("target", ["qnn-8a8w", "qnn-16a8w"])
@pytest.mark.parametrize("bounds", [(0, None), (-0.3, 0.5), (None, 0.2)])
def test_clamp_that_cannot_fuse_is_not_lost(target, bounds):
    def forward(x, first, second):
        hidden = first(x)
        return second(hidden.clamp(*bounds)), hidden.mean()

    model = Lambda(forward, first=nn.Conv1d(3, 8, 5), second=nn.Conv1d(8, 8, 3, dilation=2))
    lowered_and_verified(model, torch.randn(2, 3, 24), target=target)


@pytest.mark.parametrize("target", ["qnn-8a8w", "qnn-16a8w"])
@pytest.mark.parametrize("bounds", [(0, None), (-0.3, 0.5), (None, 0.2)])
@pytest.mark.parametrize("layer", [lambda x: 1 - x, nn.Linear(6, 6)], ids=["sub", "linear"])
def test_clamp_narrower_than_a_shared_range_is_not_lost(target, bounds, layer):
    parts = {"layer": layer if isinstance(layer, nn.Module) else Lambda(layer)}
    model = Lambda(lambda x, layer: torch.cat([layer(x).clamp(*bounds), x]), **parts)
    lowered_and_verified(model, torch.randn(4, 6) * 2, target=target)


def test_layer_norm_without_weights_in_sixteen_bits():
    assert_passes("qnn-16a8w", "reported/layer_norm_without_weights")


@pytest.mark.parametrize("name", ["qnn-8a8w", "qnn-16a8w"])
def test_wrong_rule_is_named_and_not_the_inputs_layout(name):
    rules = Rules()
    rules.add(torch.ops.aten.tanh.default)(
        lambda op, out: out.emit(op, "Sigmoid", [out.read(op.input)])
    )
    target = type("Faulty", (QnnTarget,), {"rules": QnnTarget.rules + rules})(name)
    x = torch.randn(1, 5, 3, 7).contiguous(memory_format=torch.channels_last)
    with pytest.raises(VerificationError, match=r"aten.tanh.* is emitted wrongly"):
        lowered_and_verified(nn.Sequential(nn.Conv2d(5, 4, 1), nn.Tanh()), x, target=target)


def test_android_bundle_for_another_soc(cli, tmp_path):
    lowered, model, inputs = lowered_case("layer/linear", QnnTarget(soc="SM8550"))
    assert options.soc_of(Pte(lowered.buffer)) == "SM8550"
    lowered.save(tmp_path / "m.pte")
    np.save(tmp_path / "x.npy", inputs[0])
    flags = ("--runner", "android-qnn", "--input", tmp_path / "x.npy", "--json")
    status, out, err = cli("runner", "build", tmp_path / "m.pte", *flags)
    assert status == 0, err
    assert "lib/hexagon-v73/unsigned/libQnnHtpV73Skel.so" in json.loads(out)["libraries"]
    folder = tmp_path / "m-android-qnn"
    version = pytest.importorskip("onnxruntime_qnn.build_and_package_info").qnn_version
    assert json.loads(out)["requires"] == {"QAIRT": version}
    assert f"QAIRT {version}" in (folder / "run.sh").read_text()
    assert (folder / "input_0_0.raw").read_bytes() == inputs[0].numpy().tobytes()
    expected = torch.tensor(np.fromfile(folder / "expected/output_0_0.raw", np.float32))
    assert snr_db(expected, model(*inputs)) > 30


@needs_runner("host")
def test_host_runner_gives_the_emulators_numbers():
    x = torch.randn(9, 8)
    lowered = lowered_and_verified(mlp(), x, target="qnn-8a8w")
    (output,) = HostRunner().run(Pte(lowered.buffer), {}, "forward", [x]).outputs
    assert torch.equal(output, lowered.run(x)[0])


def test_sdk_root_is_used_when_set(monkeypatch, tmp_path):
    folder = sdk.library_folder()
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    with pytest.raises(InputError, match="correct QNN_SDK_ROOT"):
        lowered_case("layer/linear", "qnn-fp16")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/x86_64-linux-clang").symlink_to(folder)
    assert sdk.library_folder().is_relative_to(tmp_path)


def test_unknown_soc_lists_the_known():
    with pytest.raises(InputError, match="SM8650"):
        QnnTarget(soc="SM1")


def test_manual(run_page):
    run_page(ROOT / "docs/backends/qnn.md")
    assert_support_table_is_current("qnn")
