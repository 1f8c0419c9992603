"""The quantization stage, shown on XNNPACK."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.quant_primitives import MappingType, choose_qparams_affine

import lowerdeck
from lowerdeck import InputError, VerificationError
from lowerdeck.execute.data_files import CalibrationFiles
from lowerdeck.formats.encodings import Encoding
from lowerdeck.formats.schemes import Activations
from lowerdeck.ir import ops
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db
from toolkit import CASES, export, final_graph, lowered_and_verified, lowered_case, mlp

INT8 = "xnnpack-int8"


def nodes(lowered, op):
    return final_graph(lowered).graph.find_nodes(op="call_function", target=op)


def scales(lowered):
    return [node.args[1] for node in nodes(lowered, ops.FAKE_QUANTIZE)]


def test_activation_fuses_and_movement_keeps_its_scale():
    model = Lambda(lambda x, a, b: b(a(x).relu().t()[1:5]), a=nn.Linear(8, 8), b=nn.Linear(16, 3))
    lowered = lowered_and_verified(model, torch.randn(16, 8), target=INT8)
    _, hidden, _ = nodes(lowered, ops.FAKE_QUANTIZE)
    assert hidden.args[2] == -128
    assert "aten.clamp.default" not in lowered.report.partitions[0].ops


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-9])
def test_tiny_weights_do_not_overflow_the_bias(size):
    layer, x = nn.Linear(16, 8), torch.randn(32, 16)
    layer.weight.data[::2] *= size
    layer.bias.data.normal_(0, 3)
    assert snr_db(lowered_and_verified(layer, x, target=INT8).run(x)[0], layer(x)) > 35


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
@pytest.mark.parametrize("span", [(-1.3, 4.1), (2.0, 5.0), (-7.0, -3.0), (0.0, 0.2)])
@pytest.mark.parametrize("symmetric", [False, True])
def test_activation_grid_is_torchaos(dtype, span, symmetric):
    found = Encoding.for_range(*span, Activations(dtype, symmetric))
    info = torch.iinfo(dtype)
    # A symmetric grid leaves its lowest step unused.
    limits = dtype, info.min + symmetric, info.max
    mapping = MappingType.SYMMETRIC if symmetric else MappingType.ASYMMETRIC
    scale, zero_point = choose_qparams_affine(torch.tensor(span), mapping, (2,), *limits)
    assert (found.scale, found.zero_point) == (pytest.approx(scale.item()), zero_point.item())


def test_integers_and_booleans_stay_exact():
    def function(x, count, layer):
        return layer(x), count * 1001 + 1, count > 70_000

    inputs = torch.randn(4, 8), torch.randint(0, 2**17, (50,))
    model = Lambda(function, layer=nn.Linear(8, 8))
    actual = lowered_and_verified(model, *inputs, target=INT8).run(*inputs)
    assert all(map(torch.equal, actual[1:], model(*inputs)[1:]))


@pytest.mark.parametrize("masked", [-math.inf, -1e9, torch.finfo(torch.float32).min])
def test_attention_mask_does_not_wreck_a_range(masked):
    def attend(x, mask, project):
        return F.softmax(project(x) @ x.mT / 4 + mask, -1) @ x

    inputs = torch.randn(2, 12, 16), torch.full((12, 12), masked).triu(1)
    model = Lambda(attend, project=nn.Linear(16, 16))
    lowered = lowered_and_verified(model, *inputs, target=INT8)
    assert snr_db(lowered.run(*inputs)[0], model(*inputs)) > 28


def test_histogram_clips_an_outlier_and_minmax_does_not():
    x = torch.randn(20_000, 8)
    x[0, 0] = 40
    found = {
        method: scales(lowered_and_verified(mlp(), x, target=INT8, calibration_method=method))[0]
        for method in ("minmax", "histogram")
    }
    assert found["minmax"] == pytest.approx((40 - x.min().item()) / 255)
    assert found["histogram"] < found["minmax"]


def test_calibration_streams_every_batch_once():
    served = []

    def batches():
        for size in (1, 1, 1, 1, 1, 1, 50):
            served.append(size)
            yield (torch.linspace(0, size, 8)[None],)

    options = {"calibration": batches(), "calibration_method": "minmax"}
    lowered = lowerdeck.lower(mlp(), (torch.rand(1, 8),), INT8, **options)
    assert len(served) == 7 and scales(lowered)[0] == pytest.approx(50 / 255)


@pytest.mark.parametrize(
    ("case", "qat"),
    [
        ("model/classifier", False),
        ("model/channels_last_norm", True),
        # torchao takes half a minute to prepare a batch norm for training.
        pytest.param("model/classifier", True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("per_channel", [False, True])
def test_pt2e_model_keeps_its_scales(case, qat, per_channel):
    model, inputs, _ = CASES[case].sample()
    config = get_symmetric_quantization_config(is_per_channel=per_channel, is_qat=qat)
    graph = torch.export.export(model.train(qat), inputs).module()
    observed = (prepare_qat_pt2e if qat else prepare_pt2e)(
        graph, XNNPACKQuantizer().set_global(config)
    )
    observed(*inputs)
    converted = move_exported_model_to_eval(convert_pt2e(observed))
    given = [n.args[1] for n in converted.graph.nodes if ".quantize_per_tensor" in str(n.target)]
    lowered = lowerdeck.lower(converted, inputs, INT8, calibration=[(inputs[0] * 9,)])
    lowered.verify()
    assert set(np.float32(scales(lowered))) == set(np.float32(given))
    assert (lowered.run(*inputs)[0] - converted(*inputs)).abs().max() <= 2.01 * given[-1]


@pytest.mark.parametrize(("what", "layers"), [("2", 2), (nn.Linear, 0), ("aten.linear", 0)])
def test_precision_keeps_layers_in_float(what, layers):
    lowered = lowered_and_verified(mlp(), torch.randn(9, 8), target=INT8, precision={what: "float"})
    weights = [n for n in nodes(lowered, ops.DEQUANTIZE_CONSTANT) if n.meta["val"].ndim == 2]
    assert len(weights) == layers and not lowered.report.fallbacks


def test_unknown_precision_lists_the_known():
    with pytest.raises(InputError, match="has no 'int3'; it has float, int8"):
        lowerdeck.lower(mlp(), (torch.randn(1, 8),), INT8, precision={"0": "int3"})


def test_layer_on_the_host_keeps_int8_weights():
    layer, x = nn.Linear(256, 256), torch.randn(2, 256)
    lowered = lowered_and_verified(layer, x, target=INT8, keep_on_host=["linear"])
    assert "quantized_decomposed::dequantize_per_channel.out" in lowered.report.kernels
    assert len(lowered.buffer) < 1.2 * layer.weight.numel()


def test_poor_quantization_warns_and_names_the_layer():
    def function(x, fine, coarse):
        return coarse(fine(x) + 500) - coarse(torch.full_like(x, 500))

    model = Lambda(function, fine=nn.Linear(8, 8), coarse=nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="quantization is poor"):
        lowered = lowered_and_verified(model, torch.randn(200, 8), target=INT8)
    assert lowered.report.verification[0].worst_layers[0].module == "coarse"


def test_infinities_that_rounding_makes_are_reported():
    model = Lambda(lambda x, layer: layer(x).sigmoid().log(), layer=nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="only -inf dB"):
        lowered_and_verified(
            model,
            torch.randn(50, 8) * 20,
            target=INT8,
            keep_on_host="log",
            precision={"sigmoid": "int8"},
        )


def test_program_worse_than_its_reference_fails():
    lowered, _, _ = lowered_case("layer/linear", INT8)
    real = lowered._load()

    class Noisy:
        def run(self, method, inputs):
            return [y + 0.05 * y.std() * torch.randn_like(y) for y in real.run(method, inputs)]

    with pytest.raises(VerificationError, match="but the quantized reference does"):
        lowered._running_on(Noisy).verify()


ROWS = np.arange(48, dtype=np.float32).reshape(6, 8)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("samples.npy", lambda path: np.save(path, ROWS)),
        ("stacked.npy", lambda path: np.save(path, ROWS.reshape(3, 2, 8))),
        ("fortran.npy", lambda path: np.save(path, np.asfortranarray(ROWS).astype(">f4"))),
        ("named.npz", lambda path: np.savez_compressed(path, images=ROWS)),
        ("list.pt", lambda path: torch.save([(x,) for x in torch.tensor(ROWS).split(2)], path)),
    ],
)
def test_calibration_files(name, save, tmp_path):
    save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("not data")
    for path in (tmp_path / name, tmp_path):
        batches = CalibrationFiles([path], export(mlp(), torch.randn(2, 8)))
        assert torch.equal(torch.cat([x for (x,) in batches]), torch.tensor(ROWS))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (ROWS[:0], "is empty"),
        (ROWS * np.nan, "NaNs"),
        (ROWS[:, :7], "shape"),
        (ROWS.astype(np.int64), "dtype"),
        (None, "truncated"),
    ],
)
def test_bad_calibration_names_the_file_and_the_cause(data, cause, tmp_path):
    path, program = tmp_path / "bad.npy", export(mlp(), torch.randn(2, 8))
    path.write_bytes(b"\x93NUMPY") if data is None else np.save(path, data)
    with pytest.raises(InputError, match=f"bad.npy.*{cause}"):
        lowerdeck.lower(program, target=INT8, calibration=CalibrationFiles([path], program))
