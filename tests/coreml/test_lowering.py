"""Models go through the saved blob and are compared with eager PyTorch."""

import itertools
import json
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from toolkit import ROOT

pytest.importorskip("coremltools")

from executorch.backends.apple.coreml import executorchcoreml

import lowerdeck
from lowerdeck.errors import ExecutionError, InputError, LoweringError
from lowerdeck.pte import Pte
from lowerdeck.util.compare import snr_db
from lowerdeck_coreml import CoreMLTarget, serialize
from lowerdeck_coreml.vendor import ct, types
from lowerdeck_runners.host.build import HostRunner
from toolkit import CONV3D, REPORTED, assert_passes, assert_support_table_is_current

FLOAT_TARGETS = ("coreml-fp32", "coreml-fp16")
off_the_mac = pytest.mark.skipif(sys.platform == "darwin", reason="it tests the evaluator")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def side_by_side(*layers):
    return Model(lambda x, *layers: [layer(x) for layer in layers], *layers)


def checked(model, *inputs, target="coreml-fp32", host=(), dynamic=None, **options):
    """Lower and verify. `host` has a part of the reason for each op that is left there."""
    model = model if isinstance(model, nn.Module) else Model(model)
    shapes = dynamic and {"inputs": dynamic}
    lowered = lowerdeck.lower(model.eval(), inputs, target, dynamic_shapes=shapes, **options)
    lowered.verify()
    reasons = [f"{fallback.op}: {fallback.reason}" for fallback in lowered.report.fallbacks]
    if host is not None:
        assert len(reasons) == len(host), reasons
        assert all(part in reason for part, reason in zip(host, reasons, strict=True)), reasons
    return lowered


def blobs(lowered):
    return [bytes(blob.data) for blob in Pte(lowered.buffer).file.program.backend_delegate_data]


def mil_ops(lowered, kind):
    functions = [serialize.load_model(blob, {}).function for blob in blobs(lowered)]
    return [op for function in functions for op in function.operations if op.op_type == kind]


@pytest.mark.parametrize("target", FLOAT_TARGETS)
def test_padded_conv3d_emits_only_constant_pads(target):
    modes = ("reflect", "replicate", "circular")
    model = side_by_side(*(nn.Conv3d(2, 3, 3, padding=(2, 1, 1), padding_mode=m) for m in modes))
    lowered = checked(model, torch.randn(1, 2, 4, 5, 6), target=target)
    assert len(mil_ops(lowered, "conv")) == 3
    assert {op.mode.val for op in mil_ops(lowered, "pad")} <= {"constant"}


def test_edge_pads_stay_on_the_last_two_axes_and_within_the_tensor():
    def pads(x):
        return (
            F.pad(x, (1, 2, 2, 1), "reflect").permute(0, 2, 3, 1),
            F.pad(x, (7, 0, 0, 1), "replicate"),
            F.pad(x, (-1, 2, 1, 0), "reflect"),
        )

    (pad,) = mil_ops(checked(pads, torch.randn(1, 2, 4, 5)), "pad")
    assert pad.pad.val.tolist() == [2, 1, 1, 2]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_convolution_with_output_padding(rank):
    make = getattr(nn, f"ConvTranspose{rank}d")
    options = itertools.product((0, 1, 2), (1, 2), (1, 2))
    model = side_by_side(*(make(4, 4, 3, 3, pad, extra, groups) for pad, extra, groups in options))
    checked(model, torch.randn(1, 4, *[3] * rank))


@pytest.mark.parametrize("shape", [(1, 2, 7, 8), (1, 2, 5, 6, 7)])
def test_pooling_options(shape):
    average, maximum = (getattr(F, f"{name}_pool{len(shape) - 2}d") for name in ("avg", "max"))
    windows = [(3, 2, 1), (2, 3, 0), (2, 2, 1), (3, 3, 1)]

    def pools(x):
        options = list(itertools.product(windows, (False, True)))
        divisors = ((True, None), (False, None), (False, 5))
        return (
            [average(x, *window, ceil, *rest) for window, ceil in options for rest in divisors],
            [maximum(x - 9, *window, 1, ceil) for window, ceil in options],
            maximum(x, 2, 1, 1, 2),
        )

    checked(pools, torch.randn(shape))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
def test_division_and_alpha_with_either_sign(dtype):
    def arithmetic(a, b):
        truncated = torch.div(a, b, rounding_mode="trunc")
        return a // b, truncated, a % b, a.fmod(b), a.add(b, alpha=3), a.sub(b, alpha=-2)

    a, b = torch.arange(-7, 8)[:, None], torch.tensor([-3, -2, -1, 1, 2, 5])
    checked(arithmetic, a.to(dtype), b.to(dtype), target="coreml-fp16")


def test_high_ranks_are_brought_down():
    def windows(x, gain):
        t = x.reshape(2, 3, 2, 4, 2, 3, 2).permute(5, 1, 6, 3, 0, 4, 2)
        t = torch.cat([t * gain, t[:, 1:].tanh()], 1).softmax(3)
        t = t.mean(2, keepdim=True).expand(3, 5, 3, 4, 2, 2, 2)
        return (t @ t).flatten(3)

    lowered = checked(windows, torch.randn(6, 96), torch.randn(4, 1, 1, 2))
    assert len(lowered.report.partitions) == 1


def test_high_rank_input_and_output_are_reshaped_on_the_host():
    lowered = checked(lambda x: x.exp() * x, torch.randn(2, 3, 2, 1, 2, 3), host=None)
    assert len(mil_ops(lowered, "exp")) == 1
    assert not [kernel for kernel in lowered.report.kernels if "exp" in kernel or "mul" in kernel]


def test_scalars_and_booleans_cross_the_edges():
    def function(scale, x, flags):
        return scale * 2, x.sum() > scale, x, x * scale, ~flags & (x > 0), flags.any(), flags.sum()

    checked(function, torch.tensor(1.5), torch.randn(3, 4), torch.rand(3, 4) > 0.5)


def test_condition_may_be_larger_than_both_choices():
    def function(flags, row):
        return torch.where(flags, 1.0, -2.0), torch.where(flags, row, 3.0)

    checked(function, torch.rand(2, 3, 4) > 0.5, torch.randn(4))


def test_indexing():
    def function(x, i, j):
        return (
            (x[i], x[:, j], x[i, :, j], x[:, i[:, None], j], x.gather(2, j.abs().reshape(1, 1, 3))),
            x.index_put((i, j), torch.tensor(2.0), accumulate=True),
            x.index_put((x > 0,), torch.tensor(7.0)),
            (x.topk(2, 1), x.max(1), x.sort(0), (x > 0).int().argmax(2)),
        )

    checked(function, torch.randn(4, 5, 6), torch.tensor([0, -1, 0]), torch.tensor([-2, 1, -2]))


def test_functions_keep_their_precision_near_zero():
    def function(x):
        return x.log1p(), x.expm1(), x.reciprocal(), x.abs().rsqrt(), x.pow(2).sqrt()

    checked(function, torch.randn(40) * 1e-7)


@pytest.mark.parametrize(
    ("function", "x", "reasons"),
    [
        (lambda x: x + 1, torch.tensor([2**40, 5]), ["no int64"]),
        (lambda x: x * 2654435761 % 1000, torch.tensor([70000, 5]), ["no int64"] * 2),
        (lambda x: x * x, torch.tensor([70000, 5]), ["no int64"]),
        (lambda x: x + x, torch.tensor([200, 5], dtype=torch.uint8), ["arithmetic in torch.uint8"]),
        (lambda x: x.flip(0), torch.tensor([-9, 5], dtype=torch.int8), ["no torch.int8"]),
        (lambda x: x * 3, torch.randn(3, dtype=torch.float64), ["no torch.float64"]),
    ],
)
def test_types_that_core_ml_would_get_wrong_stay_on_the_host(function, x, reasons):
    checked(function, x, host=reasons)


@off_the_mac
def test_an_int64_input_beyond_int32_is_an_error():
    lowered = checked(lambda x: x + 1, torch.tensor([3, 4]))
    with pytest.raises(ExecutionError, match="does not fit the int32"):
        lowered.run(torch.tensor([2**40, 4]))


def test_fp16_leaves_to_fp32_what_it_would_get_wrong():
    def function(x, masked, position):
        return (
            x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6),
            F.normalize(x * masked),
            (x / 300 + (1 - masked) * -1e9).softmax(-1),
            (x * 3).floor().int(),
            (position * 0.37).sin(),
        )

    masked = torch.tensor([[1.0], [0.0]])
    inputs = torch.randn(2, 8) * 900, masked, torch.arange(30000, 30009)
    checked(function, *inputs, target="coreml-fp16")


@off_the_mac
def test_an_fp16_overflow_fails_verification_and_precision_mends_it():
    layer, x = nn.Linear(4, 4), torch.full((2, 4), 3000.0)
    nn.init.constant_(layer.weight, 10)
    with pytest.raises(lowerdeck.VerificationError):
        checked(layer, x, target="coreml-fp16")
    checked(layer, x, target="coreml-fp16", precision={nn.Linear: "float"})


@pytest.mark.parametrize("release", ["iOS15", "iOS18"])
def test_dynamic_sequence(release):
    def function(x, project):
        batch, length, _ = x.shape
        heads = project(x).reshape(batch, length, 2, 4).transpose(1, 2)
        y = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
        y = y + y[:, -1:].expand(batch, length, 8)
        return torch.where(x[..., :1] > 0, 1.0, 2.0), torch.cat([y, y], 1)[:, 1:], y[:, -1]

    model = Model(function, nn.Linear(6, 8))
    sizes = ({0: Dim("batch", max=4), 1: Dim("length", min=3, max=20)},)
    target = CoreMLTarget(minimum_deployment_target=release)
    lowered = checked(model, torch.randn(2, 7, 6), target=target, dynamic=sizes)
    for shape in ((1, 3, 6), (4, 20, 6)):
        lowered.verify(torch.randn(shape))
    (feature,) = serialize.load_model(*blobs(lowered), {}).inputs
    ranges = feature.type.multiArrayType.shapeRange.sizeRanges
    assert [(r.lowerBound, r.upperBound) for r in ranges] == [(1, 4), (3, 20), (6, 6)]


def test_dynamic_image():
    model = Model(
        lambda x, layers: layers(x),
        nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"),
            nn.GroupNorm(2, 4),
            nn.MaxPool2d(2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.ConvTranspose2d(4, 4, 3, 2, output_padding=1),
            nn.Flatten(2),
        ),
    )
    sizes = ({2: 2 * Dim("height", min=4, max=16), 3: 2 * Dim("width", min=4, max=16)},)
    checked(model, torch.randn(1, 3, 12, 16), dynamic=sizes).verify(torch.randn(1, 3, 32, 8))


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.ReLU(),
        nn.ConvTranspose2d(16, 16, 2, groups=16),
        nn.ConvTranspose2d(16, 8, 2, groups=2),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(128, 10),
    )


@pytest.mark.parametrize(
    ("target", "computed", "int8_weights", "int8_activations"),
    [
        (CoreMLTarget("coreml-fp32"), types.fp32, False, False),
        (CoreMLTarget("coreml-fp16", "iOS15"), types.fp16, False, False),
        (CoreMLTarget("coreml-int8", "iOS16"), types.fp16, True, False),
        (CoreMLTarget("coreml-int8", "iOS26", int8_activations=True), types.fp16, True, True),
    ],
)
def test_each_target_has_the_precision_in_its_name(
    target, computed, int8_weights, int8_activations
):
    x = torch.randn(2, 3, 8, 8)
    lowered = checked(small_cnn(), x, target=target, calibration=[(x,)])
    layers = [op for kind in ("conv", "conv_transpose", "linear") for op in mil_ops(lowered, kind)]
    assert len(layers) >= 4
    for layer in layers:
        assert layer.outputs[0].dtype is computed
        assert (layer.weight.op.op_type == "constexpr_affine_dequantize") == int8_weights
    assert (mil_ops(lowered, "linear")[0].x.op.op_type == "dequantize") == int8_activations


def test_a_quantized_value_crosses_partitions():
    def function(x, first, between, last):
        y = first(x)
        return last(between(y)) + y

    model, x = Model(function, nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.randn(16, 8)
    target = CoreMLTarget("coreml-int8", int8_activations=True)
    options = {"calibration": [(x,)], "keep_on_host": [nn.Tanh], "host": ["keep_on_host"]}
    assert len(checked(model, x, target=target, **options).report.partitions) == 2


def test_blob_is_laid_out_as_the_stock_backends(tmp_path):
    from executorch.backends.apple.coreml.compiler import CoreMLBackend

    target = CoreMLTarget("coreml-fp16", "iOS16", "cpu_and_ne", mlpackages=True)
    lowered = checked(small_cnn(), torch.randn(1, 3, 8, 8), target=target)
    lowered.save(tmp_path / "model.pte")
    (package,) = (tmp_path / "model.artifacts").iterdir()
    model = ct.models.MLModel(str(package), skip_model_load=True)
    assert model.get_spec().specificationVersion == ct.target.iOS16

    def contents(blob, folder):
        folder.mkdir()
        executorchcoreml.unflatten_directory_contents(blob, str(folder))
        metadata = json.loads(next(folder.rglob("metadata.json")).read_text())
        assert metadata.pop("identifier")
        return sorted(path.relative_to(folder) for path in folder.rglob("*")), metadata

    stock = CoreMLBackend.preprocess_model(model, CoreMLBackend.MODEL_TYPE.MODEL).processed_bytes
    assert contents(*blobs(lowered), tmp_path / "ours") == contents(stock, tmp_path / "stock")
    (delegate,) = Pte(lowered.buffer).plans["forward"].delegates
    wanted = CoreMLBackend.generate_compute_unit_compile_spec(ct.ComputeUnit.CPU_AND_NE)
    assert delegate.id == CoreMLBackend.__name__
    assert [(s.key, bytes(s.value)) for s in delegate.compile_specs] == [(wanted.key, wanted.value)]


def test_the_cache_identifier_follows_the_weights(tmp_path):
    def identifier(layer, folder):
        folder.mkdir()
        (blob,) = blobs(lowerdeck.lower(layer.eval(), (torch.ones(1, 8),), "coreml-fp16"))
        executorchcoreml.unflatten_directory_contents(blob, str(folder))
        return json.loads(next(folder.rglob("metadata.json")).read_text())["identifier"]

    first, second = (nn.Linear(8, 8, bias=False) for _ in range(2))
    assert identifier(first, tmp_path / "a") == identifier(first, tmp_path / "b")
    assert identifier(first, tmp_path / "c") != identifier(second, tmp_path / "d")


def test_a_corrupt_blob_is_a_load_error():
    with pytest.raises(ExecutionError, match="cannot be read"):
        serialize.load_model(b"not a model" * 9, {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "coreml-fp8"}, "is not one of"),
        ({"minimum_deployment_target": "iOS14"}, "iOS15, iOS16"),
        ({"compute_units": "npu"}, "cpu_and_ne"),
        ({"int8_activations": True}, "option of coreml-int8"),
        ({"name": "coreml-int8", "minimum_deployment_target": "iOS15"}, "iOS16 or later"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        CoreMLTarget(**options)


def test_the_report_and_the_runner_say_what_runs_here(tmp_path):
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    lowered, runner = checked(layer, x), HostRunner()
    if sys.platform == "darwin":
        assert lowered.report.executor == "coreml-runtime"
        (output,) = runner.run(Pte(lowered.buffer), {}, "forward", [x]).outputs
        assert snr_db(output, layer(x)) > 60
    else:
        assert lowered.report.executor == "mil-evaluator"
        with pytest.raises(LoweringError, match="on macOS only"):
            runner.build(Pte(lowered.buffer), {}, tmp_path)


@pytest.mark.parametrize("case", [*CONV3D, *REPORTED, *(f"fuzz/{seed}" for seed in range(8))])
@pytest.mark.parametrize("flow", ["coreml-fp32", "coreml-fp16"])
def test_case(flow, case):
    assert_passes(flow, case, wholly=case in CONV3D)


def test_manual(run_page):
    run_page(ROOT / "docs/backends/coreml.md")
    assert_support_table_is_current("coreml")


def test_the_same_model_gives_the_same_bytes():
    model, inputs = nn.Conv2d(2, 3, 1).eval(), (torch.randn(1, 2, 4, 4),)
    first, second = (lowerdeck.lower(model, inputs, "coreml-fp16").buffer for _ in range(2))
    assert first == second
