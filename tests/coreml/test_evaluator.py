"""The evaluator against what Lowerdeck did not write: coremltools' inference and its converter."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytest.importorskip("coremltools")

from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry

from lowerdeck.errors import ExecutionError
from lowerdeck.util.compare import snr_db
from lowerdeck_coreml.evaluator import evaluate
from lowerdeck_coreml.kernels import KERNELS
from lowerdeck_coreml.vendor import ct, load_program, mb, mil, types
from toolkit import Branches

RANDOM = np.random.default_rng(0)


def floats(*shape, low=-3.0, high=3.0):
    return RANDOM.uniform(low, high, shape).astype(np.float32)


def integers(*shape, low=-9, high=9, dtype=np.int32):
    return RANDOM.integers(low, high, shape).astype(dtype)


X, POSITIVE, FLAGS = floats(2, 3, 4), floats(2, 3, 4, low=0.1), floats(2, 3, 4) > 0
GRID = {"scale": floats(3, low=0.01, high=0.1), "axis": 1, "zero_point": integers(3, dtype=np.int8)}
UNARY = "abs atan ceil cos cosh erf exp exp2 floor identity relu relu6 shape sigmoid sign sin"
BINARY = "add sub mul maximum minimum equal not_equal less less_equal greater greater_equal"
SAMPLES = [
    *((name, {"x": X * 3}) for name in f"{UNARY} sinh softplus square tan tanh".split()),
    *((name, {"x": X / 4}) for name in ("acos", "asin", "atanh")),
    *((name, {"x": POSITIVE, "epsilon": 0.25}) for name in ("inverse", "log", "rsqrt")),
    *((name, {"x": integers(3, 4), "y": integers(4)}) for name in BINARY.split()),
    *((name, {"x": POSITIVE, "y": floats(4)}) for name in ("real_div", "pow", "floor_div")),
    *((name, {"x": integers(9), "y": np.int32(-4)}) for name in ("floor_div", "mod")),
    *((f"logical_{name}", {"x": FLAGS, "y": FLAGS[0]}) for name in ("and", "or", "xor")),
    *(
        (f"reduce_{name}", {"x": X, **options})
        for name in ("max", "min", "mean", "sum", "prod", "l2_norm")
        for options in ({}, {"axes": [0, -1], "keep_dims": True})
    ),
    *((f"reduce_arg{name}", {"x": X, "axis": 1, "keep_dims": True}) for name in ("max", "min")),
    *((name, {"x": X.copy(), "alpha": 0.3}) for name in ("elu", "leaky_relu", "thresholded_relu")),
    *((name, {"x": X, "alpha": 0.3, "beta": 0.6}) for name in ("clip", "sigmoid_hard")),
    *(
        ("gelu", {"x": X, "mode": mode})
        for mode in ("EXACT", "TANH_APPROXIMATION", "SIGMOID_APPROXIMATION")
    ),
    *(
        ("pad", {"x": X, "pad": [1, 2, 0, 3], "mode": mode, "constant_val": 0.5})
        for mode in ("constant", "reflect", "replicate")
    ),
    *(("cast", {"x": X, "dtype": dtype}) for dtype in ("int32", "fp16", "bool")),
    ("concat", {"values": [X, -X], "axis": 1}),
    *(("cumsum", {"x": X, "axis": 1, "reverse": flag}) for flag in (False, True)),
    *(("argsort", {"x": X, "axis": 1, "ascending": flag}) for flag in (False, True)),
    ("round", {"x": np.arange(-3, 3, 0.25, dtype=np.float32)}),
    ("sqrt", {"x": POSITIVE}),
    ("logical_not", {"x": FLAGS}),
    ("prelu", {"x": X[None], "alpha": floats(2)}),
    ("select", {"cond": FLAGS, "a": X, "b": floats(4)}),
    ("softmax", {"x": X, "axis": 1}),
    ("fill", {"shape": [2, 3], "value": 1.5}),
    ("transpose", {"x": X, "perm": [2, 0, 1]}),
    ("expand_dims", {"x": X, "axes": [0, -1]}),
    ("squeeze", {"x": X[:1, :, :1], "axes": [2]}),
    ("reverse", {"x": X, "axes": [0, 2]}),
    ("tile", {"x": X, "reps": [2, 1, 3]}),
    ("stack", {"values": [X, -X], "axis": 2}),
    ("reshape", {"x": X, "shape": [-1, 0]}),
    ("split", {"x": X, "axis": 2, "split_sizes": [1, 3]}),
    ("split", {"x": X, "axis": 2, "num_splits": 2}),
    ("slice_by_size", {"x": X, "begin": [0, 1, 1], "size": [-1, 2, 2]}),
    (
        "slice_by_index",
        {"x": X, "begin": [1, -2, 1], "end": [0, 0, 9], "stride": [1, 1, 2]}
        | {"end_mask": [False, True, False], "squeeze_mask": [True, False, False]},
    ),
    ("gather", {"x": X, "indices": integers(2, 2, low=0, high=3), "axis": 1}),
    ("gather", {"x": X, "indices": integers(2, 5, low=0, high=4), "axis": 2, "batch_dims": 1}),
    ("gather_along_axis", {"x": X, "indices": integers(2, 5, 4, low=0, high=3), "axis": 1}),
    ("linear", {"x": X, "weight": floats(5, 4), "bias": floats(5)}),
    ("matmul", {"x": X, "y": floats(5, 3), "transpose_x": True, "transpose_y": True}),
    ("layer_norm", {"x": X, "axes": [1, 2], "gamma": floats(3, 4), "beta": floats(3, 4)}),
    ("quantize", {"input": X * 3, "output_dtype": "int8", **GRID}),
    ("dequantize", {"input": integers(2, 3, dtype=np.int8), **GRID}),
    ("constexpr_affine_dequantize", {"quantized_data": integers(2, 3, dtype=np.int8), **GRID}),
]


@pytest.mark.parametrize(("kind", "fields"), SAMPLES, ids=[kind for kind, _ in SAMPLES])
def test_op_agrees_with_value_inference(kind, fields):
    with mil.Function({}, ct.target.iOS17) as function:
        made = getattr(mb, kind)(**fields)
        outputs = list(made) if isinstance(made, list | tuple) else [made]
        function.set_outputs(outputs)
    # The dequantizing ops hide their values, so that no pass folds them.
    hidden = getattr(outputs[0].op, "materialized_val_inference", None)
    results = evaluate(function, {})
    for var in outputs:
        expected = hidden() if hidden else var.val
        assert results[var.name].shape == np.shape(expected)
        np.testing.assert_allclose(results[var.name], expected, rtol=2e-5, atol=2e-6)


def test_ops_whose_value_inference_is_missing_or_ignores_an_option():
    with mil.Function({}, ct.target.iOS17) as function:
        mixed = mb.concat(values=[X, -X], axis=1, interleave=True)
        function.set_outputs([mixed, activated := mb.silu(x=X)])
    results = evaluate(function, {})
    assert (results[mixed.name][:, ::2] == X).all() and (results[mixed.name][:, 1::2] == -X).all()
    np.testing.assert_allclose(results[activated.name], X / (1 + np.exp(-X)), rtol=2e-5)


def evaluated(kind, **fields):
    with mil.Function({}, ct.target.iOS17) as function:
        function.set_outputs([result := getattr(mb, kind)(**fields)])
    return evaluate(function, {})[result.name]


@pytest.mark.parametrize(
    ("mode", "points"),
    [
        ("UNALIGN_CORNERS", [0, 0.1, 0.5, 0.9, 1]),
        ("STRICT_ALIGN_CORNERS", [0, 0.25, 0.5, 0.75, 1]),
        ("DEFAULT", [0, 0.4, 0.8, 1, 1]),
    ],
)
def test_resize_samples_the_points_that_mils_reference_lists(mode, points):
    """Resizing the ramp from 0 to 1 gives the sampled positions themselves."""
    ramps = np.array([[[0, 1], [10, 11]]], np.float32)
    sizes = {"target_size_height": 5, "target_size_width": 5}
    resized = evaluated("resize_bilinear", x=ramps, sampling_mode=mode, **sizes)
    np.testing.assert_allclose(resized[0], np.add.outer(10 * np.array(points), points), atol=1e-5)


@pytest.mark.parametrize("size", [(2, 9), (7, 3), (1, 4)])
@pytest.mark.parametrize("mode", ["STRICT_ALIGN_CORNERS", "UNALIGN_CORNERS"])
def test_resize_agrees_with_pytorch(mode, size):
    sizes = {"target_size_height": size[0], "target_size_width": size[1]}
    corners = mode == "STRICT_ALIGN_CORNERS"
    expected = F.interpolate(torch.tensor(X)[None], size, mode="bilinear", align_corners=corners)
    resized = evaluated("resize_bilinear", x=X, sampling_mode=mode, **sizes)
    np.testing.assert_allclose(resized, expected[0], atol=1e-5)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    ("mode", "positions", "oracle"),
    [
        ("update", [1, 0], torch.index_copy),
        ("add", [1, 0, 1], torch.index_add),
        ("mul", [1, 1], lambda *args: torch.index_reduce(*args, "prod")),
    ],
)
def test_scatter_agrees_with_pytorch(mode, positions, oracle, axis):
    updates, indices = floats(*X.take(positions, axis).shape), np.array(positions, np.int32)
    result = evaluated("scatter", data=X, indices=indices, updates=updates, axis=axis, mode=mode)
    expected = oracle(torch.tensor(X), axis, torch.tensor(positions), torch.tensor(updates))
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_every_op_with_value_inference_has_a_sample():
    def infers(kind):
        definition = SSAOpRegistry.core_ops[kind][ct.target.iOS17]
        return definition.value_inference is not mil.Operation.value_inference

    assert set(filter(infers, KERNELS)) <= {kind for kind, _ in SAMPLES}


def batch_norm():
    layer = nn.BatchNorm2d(4)
    for values in (layer.running_mean, layer.running_var, layer.weight, layer.bias):
        values.detach().uniform_(0.5, 2)
    return layer


def layers():
    """The converter says which MIL ops these mean, for the ops that have no value inference."""
    rows = torch.tensor([2, 0, 2]).reshape(3, 1, 1, 1)
    return Branches(
        nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2),
        nn.Conv2d(4, 3, 4, padding="same"),
        nn.ConvTranspose2d(4, 6, 3, (2, 3), (1, 0), dilation=(2, 1), groups=2),
        nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 3, 2, padding=1)),
        nn.Sequential(nn.Flatten(2), nn.ConvTranspose1d(4, 2, 3, 2, 1)),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(3, 3, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False, ceil_mode=True),
        nn.Upsample(scale_factor=(2, 3)),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Upsample((5, 11), mode="bilinear", align_corners=True),
        nn.PixelShuffle(2),
        batch_norm(),
        nn.InstanceNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.Sequential(nn.Linear(8, 5), nn.LayerNorm(5), nn.GELU(), nn.Hardswish()),
        lambda x: F.pad(x, (1, 2, 2, 0), "reflect"),
        lambda x: (x @ x.transpose(-1, -2)).softmax(-1)[:, 1:, ::2],
        lambda x: x.index_select(0, rows.flatten()),
        lambda x: x.cumprod(1),  # It becomes scatters.
    )


@pytest.mark.parametrize(
    ("precision", "needed_db"), [(ct.precision.FLOAT32, 100), (ct.precision.FLOAT16, 50)]
)
def test_the_torch_converters_mil_matches_pytorch(precision, needed_db):
    torch.manual_seed(0)
    model, x = layers().eval(), torch.randn(3, 4, 9, 8)
    converted = ct.convert(
        torch.jit.trace(model, x, strict=False, check_trace=False),
        inputs=[ct.TensorType("x", x.shape)],
        compute_precision=precision,
        minimum_deployment_target=ct.target.iOS17,
        skip_model_load=True,
    )
    spec = converted.get_spec()
    main = load_program(spec, spec.specificationVersion, converted.weights_dir).functions["main"]
    assert main.find_ops(op_type="scatter")
    results = evaluate(main, {"x": x.numpy()})
    for feature, expected in zip(spec.description.output, model(x), strict=True):
        actual = torch.tensor(results[feature.name])
        assert actual.shape == expected.shape
        assert snr_db(actual, expected) > needed_db, feature.name


def function_of(body, shape, dtype=types.fp32):
    specs = [mb.TensorSpec(shape, dtype)]
    return mb.function(specs, ct.target.iOS17)(lambda x: mb.identity(x=body(x), name="y"))


@pytest.mark.parametrize(("dtype", "expected"), [(types.fp32, 300), (types.fp16, np.inf)])
def test_fp16_overflows_between_ops(dtype, expected):
    function = function_of(lambda x: mb.sqrt(x=mb.mul(x=x, y=x)), (1,), dtype)
    assert evaluate(function, {"x": np.array([300.0])})["y"] == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: mb.softsign(x=x), "has no softsign"),
        (lambda x: mb.pad(x=x, pad=[1] * 6, mode="reflect"), "last two dimensions"),
        (lambda x: mb.select(cond=mb.less(x=x, y=0.0), a=1.0, b=2.0), "MIL declares"),
    ],
)
def test_what_cannot_be_evaluated_is_an_error(body, message):
    with pytest.raises(ExecutionError, match=message):
        evaluate(function_of(body, X.shape), {"x": X})
