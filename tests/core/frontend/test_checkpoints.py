"""Models as they are published: in 16 bits, or quantized by torchao, with tables tied."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torchao import quantization as ao

import lowerdeck
from lowerdeck.errors import VerificationError
from lowerdeck.ir import ops
from lowerdeck.passes.canonical import float_types
from lowerdeck.pte import Pte
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db

TOKENS = torch.tensor([[3, 250, 17, 0, 99]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def block():
    return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)).eval()


def language_model(tied=False):
    model = nn.Sequential(
        nn.Embedding(256, 128), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 256, bias=False)
    )
    if tied:
        model[3].weight = model[0].weight
    return model.eval()


def lower(model, *inputs, target="xnnpack-fp32", **options):
    lowered = lowerdeck.lower(model, inputs, target, calibration=[inputs], **options)
    lowered.verify()
    return lowered


def host_ops(lowered):
    return {each.op.split(".")[1] for each in lowered.report.fallbacks}


def stored_weights(lowered):
    """The integers, scales and bits of each quantized weight, in the graph's order."""
    editor = lowered._methods["forward"].plan.editor
    nodes = [node for node in editor.graph.nodes if node.target is ops.DEQUANTIZE_CONSTANT]
    found = [(editor.constants[n.args[0]], editor.constants[n.args[1]], n.args[3]) for n in nodes]
    return [each for each in found if each[0].ndim == 2]


@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        (torch.bfloat16, "xnnpack-fp32"),
        (torch.bfloat16, "xnnpack-int8"),
        (torch.bfloat16, "coreml-fp16"),
        (torch.float16, "xnnpack-int8"),
        (torch.float16, "ethos-u55"),
        (torch.float16, "cadence-int8"),
        (torch.float64, "xnnpack-fp32"),
        (torch.float64, "qnn-16a8w"),
    ],
)
def test_a_model_of_another_float_type_runs_in_the_targets_formats(dtype, target):
    model, x = block().to(dtype), torch.randn(6, 32).to(dtype)
    lowered = lower(model, x, target=target)
    (output,) = lowered.run(x)
    assert output.dtype == dtype and snr_db(output, model(x)) > 25
    assert lowered.report.partitions and not host_ops(lowered) & {"linear", "layer_norm"}
    assert len(stored_weights(lowered)) >= 2 * (target[-4:] not in ("fp32", "fp16"))
    assert next(model.parameters()).dtype == dtype


def test_a_deep_bf16_model_is_judged_by_its_own_precision():
    layers = [m for _ in range(40) for m in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())]
    model, x = nn.Sequential(*layers).bfloat16().eval(), torch.randn(8, 32).bfloat16()
    (output,) = lower(model, x).run(x)
    assert snr_db(output, model(x)) < 35
    assert snr_db(output, copy.deepcopy(model).float()(x.float()).bfloat16()) > 50


def test_verify_notices_a_wrong_widening(monkeypatch):
    store = float_types._Retyping._store_wide

    def negated(self, node, spec):
        self._editor.program.state_dict[spec.target] = -self._editor.constants[node]
        store(self, node, spec)

    monkeypatch.setattr(float_types._Retyping, "_store_wide", negated)
    with pytest.raises(VerificationError, match="when the model is computed in fp32"):
        lower(block().bfloat16(), torch.randn(6, 32).bfloat16())


def test_an_autocast_block_is_delegated():
    def forward(x, inner):
        with torch.autocast("cpu", torch.bfloat16):
            y = inner(x)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return y.float() * 2

    lowered = lower(Lambda(forward, inner=block()), torch.randn(6, 32))
    assert len(lowered.report.partitions) == 1 and not host_ops(lowered)


def test_a_16_bit_buffer_is_state_in_fp32():
    def forward(x, total):
        return total.add_(x) * 2

    model, x = Lambda(forward, total=torch.ones(4).bfloat16()), torch.ones(4).bfloat16()
    lowered = lower(model, x)
    assert [lowered.run(x)[0][0] for _ in range(2)] == [4, 6]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.bfloat16().float() - x,
        lambda x: (x.half() / 0).nan_to_num(),
        lambda x: ((x.double() + 1e9) - 1e9).float(),
    ],
    ids=["rounding", "range", "precision"],
)
def test_a_type_that_is_there_for_its_own_sake_stays(function):
    x = torch.randn(16)
    assert torch.equal(lower(Lambda(function), x).run(x)[0], function(x))


def test_a_lowering_that_leaves_the_work_on_the_host_warns():
    x = torch.randn(6, 32)
    with pytest.warns(UserWarning, match="nothing of forward runs on xnnpack-fp32.*argmax"):
        lowerdeck.lower(Lambda(torch.argmax), (x,))
    model = nn.Sequential(nn.ReLU(), nn.Conv2d(2, 4, 3))
    with pytest.warns(UserWarning, match="of the work of forward is left on the host.*conv2d"):
        weights = torch.randn(4, 2, 3, 3)
        convolve = Lambda(lambda x, w: torch.conv2d(x.relu(), w))
        lowerdeck.lower(convolve, (torch.randn(1, 2, 9, 9), weights))
    with warnings.catch_warnings(action="error", category=UserWarning):
        lowerdeck.lower(model, (torch.randn(1, 2, 9, 9),), keep_on_host=nn.Conv2d)


def dynamic(dtype, granularity):
    return ao.Int8DynamicActivationIntxWeightConfig(dtype, granularity)


CONFIGS = {
    "8da4w": (dynamic(torch.int4, ao.PerGroup(32)), 4),
    "8da4w in blocks of 64": (dynamic(torch.int4, ao.PerGroup(64)), 4),
    "8da4w by channel": (dynamic(torch.int4, ao.PerAxis(0)), 4),
    "8da8w": (dynamic(torch.int8, ao.PerAxis(0)), 8),
    "int8 dynamic": (ao.Int8DynamicActivationInt8WeightConfig(), 8),
    "int8 weights": (ao.Int8WeightOnlyConfig(), 8),
    "int4 weights by channel": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerAxis(0)), 4),
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(
    ("target", "dtype"), [("xnnpack-fp32", torch.float32), ("xnnpack-8da4w", torch.bfloat16)]
)
def test_torchaos_integers_and_scales_are_kept(name, target, dtype):
    (config, bits), model = CONFIGS[name], language_model().to(dtype)
    ao.quantize_(model, config)
    lowered = lower(model, TOKENS, target=target)
    assert len(lowered.report.partitions) == 1 and "linear" not in host_ops(lowered)
    assert snr_db(lowered.run(TOKENS)[0], model(TOKENS)) > (30 if "fp32" in target else 15)
    for layer, (integers, scale, width) in zip(
        model[1::2], stored_weights(lowered)[-2:], strict=True
    ):
        theirs = layer.weight.scale.reshape(scale.shape)
        # XNNPACK has bf16 scales for blocks.
        assert torch.equal(scale, (theirs.bfloat16() if scale.shape[1] > 1 else theirs).float())
        assert torch.equal(integers, layer.weight.qdata) and width == bits


@pytest.mark.parametrize("dtype", [torch.int4, torch.int8])
@pytest.mark.parametrize("granularity", [ao.PerGroup(32), ao.PerAxis(0)], ids=str)
def test_a_table_from_torchao_is_looked_up_exactly(dtype, granularity):
    model = nn.Sequential(nn.Embedding(256, 128))
    config = ao.IntxWeightOnlyConfig(dtype, granularity)
    ao.quantize_(model, config, lambda module, _: isinstance(module, nn.Embedding))
    lowered = lower(torch.export.export(model, (TOKENS,)), TOKENS)
    assert torch.equal(lowered.run(TOKENS)[0], model(TOKENS))
    assert len(lowered.buffer) < 256 * 128 * (0.75 if dtype == torch.int4 else 1.25)


def test_weights_that_a_target_must_round_again_are_named():
    model = language_model()
    ao.quantize_(model, CONFIGS["8da4w"][0])
    with pytest.warns(UserWarning, match="no format for 4-bit weights in blocks of 32.* 2 of"):
        lower(model, TOKENS, target="ethos-u85")


@pytest.mark.parametrize(
    ("target", "precision", "bytes_each"),
    [
        ("xnnpack-8da4w", None, 0.5625),
        ("xnnpack-8da4w", "dynamic-int8", 1),
        ("xnnpack-8da4w", "float", 4),
        ("xnnpack-int8", None, 1),
        ("xnnpack-fp32", "fp16", 2),
        ("ethos-u55", None, 1),
        ("coreml-int8", None, 1),
    ],
)
def test_a_table_is_stored_in_the_format_asked_for(target, precision, bytes_each):
    model = nn.Sequential(nn.Embedding(2048, 128), nn.Linear(128, 2))
    chosen = {nn.Embedding: precision} if precision else None
    lowered = lower(model, TOKENS, target=target, precision=chosen)
    assert len(lowered.buffer) / (2048 * 128) == pytest.approx(bytes_each, abs=0.1)


@pytest.mark.parametrize("target", ["xnnpack-fp32", "xnnpack-dynamic-int8", "xnnpack-8da4w"])
def test_a_tied_table_is_stored_once(target):
    tied, apart = (lower(language_model(tied), TOKENS, target=target) for tied in (True, False))
    table = {"xnnpack-fp32": 4, "xnnpack-dynamic-int8": 1, "xnnpack-8da4w": 0.5}[target] * 256 * 128
    assert len(apart.buffer) - len(tied.buffer) == pytest.approx(table, rel=0.05)
    assert Pte(tied.buffer).named_data.keys() and len(Pte(tied.buffer).named_data) == len(
        Pte(apart.buffer).named_data
    )
