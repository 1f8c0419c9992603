"""Each optimization fires in a real lowering. Without one, a program is slower and still right."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from lowerdeck import registry
from lowerdeck.formats.placement import placement_of
from lowerdeck.ir.nodes import arg, shape_of
from lowerdeck.ir.ops import DEQUANTIZE_CONSTANT, plain_op
from lowerdeck.ir.opsets import LAYERS
from lowerdeck.rewrites import REWRITES
from lowerdeck.suite.cases.tools import Lambda, trained
from toolkit import export, final_graph, host_ops, lowered_and_verified, needs_target, ops

INT8 = "xnnpack-int8"


def on(*targets):
    marked = [pytest.param(target, marks=needs_target(target)) for target in targets]
    return pytest.mark.parametrize("target", marked)


def canonical_ops(lowered):
    return ops(lowered._methods["forward"].pipeline.canonical)


def final_ops(lowered):
    return Counter(ops(final_graph(lowered).program))


def delegated(lowered):
    """The ops that the backend is given. Whatever is fused into one of them is not counted."""
    found = Counter()
    for partition in lowered.report.partitions:
        found += {name.split(".")[1]: count for name, count in partition.ops.items()}
    return found


def weights(lowered):
    return [arg(n, 1) for n in final_graph(lowered).graph.nodes if plain_op(n.target) in LAYERS]


def test_constants_fold_and_idle_ops_vanish():
    def function(x, gain):
        return F.dropout(x.contiguous(), training=False).view(-1, 4) * 1 + gain.exp().t()

    lowered = lowered_and_verified(Lambda(function, gain=torch.randn(4, 3)), torch.randn(3, 4))
    assert canonical_ops(lowered) == ["add"]


def test_batch_norm_scale_and_shift_fold_into_the_layer():
    parts = {"conv": nn.Conv2d(3, 4, 3), "norm": nn.BatchNorm2d(4), "gain": torch.randn(4, 1, 1)}
    model = trained(Lambda(lambda x, conv, norm, gain: norm(conv(x)) * gain + 2, **parts))
    assert canonical_ops(lowered_and_verified(model, torch.randn(1, 3, 5, 5))) == ["convolution"]


@pytest.mark.parametrize(
    ("parts", "outputs"),
    [
        (lambda y: y.chunk(3, -1), [8, 8, 8]),
        (lambda y: y.reshape(2, 5, 3, 8).permute(2, 0, 1, 3).unbind(0), [8, 8, 8]),
        (lambda y: y[..., 4:10], [6]),
        (lambda y: y.reshape(2, 5, 8, 3).unbind(-1), [24]),
        (lambda y: y.reshape(2, 5, 3, 8).permute(2, 1, 0, 3).unbind(0), [24]),
        (lambda y: y[:, 1:], [24]),
        (lambda y: (y[..., :20], y[..., 2:]), [24]),
    ],
    ids=["chunks", "heads", "one part", "interleaved", "rows reordered", "rows", "overlapping"],
)
def test_layer_that_is_read_in_parts_is_split(parts, outputs):
    model = Lambda(lambda x, layer: parts(layer(x)), layer=nn.Linear(8, 24))
    lowered = lowered_and_verified(model, torch.randn(2, 5, 8))
    assert [shape_of(weight)[0] for weight in weights(lowered)] == outputs
    assert ("slice" in canonical_ops(lowered)) == (outputs == [24])


def test_channels_last_input_is_read_as_it_is_stored():
    x = torch.randn(1, 3, 5, 5).to(memory_format=torch.channels_last)
    model = Lambda(lambda x, conv: conv(x).permute(0, 2, 3, 1), conv=nn.Conv2d(3, 4, 3))
    assert "permute" not in final_ops(lowered_and_verified(model, x))


def test_permutes_cancel_and_what_is_then_alike_is_computed_once():
    lowered = lowered_and_verified(lambda x: x.t().exp().t() * x.exp(), torch.randn(3, 4))
    assert canonical_ops(lowered) == ["exp", "mul"]


def test_layout_changes_once_at_each_end():
    def function(x, first, second, third):
        return third(F.max_pool2d(first(x).sigmoid() + second(x), 2))

    layers = {name: nn.Conv2d(4, 4, 3) for name in ("first", "second", "third")}
    lowered = lowered_and_verified(Lambda(function, **layers), torch.randn(2, 4, 12, 12))
    assert final_ops(lowered)["permute"] == 2


@pytest.mark.parametrize("between", [lambda y: y, lambda y: y.t(), lambda y: y.reshape(2, 3, 4).mT])
def test_clamp_fuses_into_the_layer_before_it(between):
    model = Lambda(lambda x, layer: F.relu6(between(layer(x))), layer=nn.Linear(8, 4))
    found = delegated(lowered_and_verified(model, torch.randn(6, 8) * 9))
    assert found["linear"] == 1 and "clamp" not in found


def test_cheap_op_between_float_neighbours_is_not_quantized():
    lowered = lowered_and_verified(lambda x: (x.exp() + x).log(), torch.rand(4, 8), target=INT8)
    assert "fake_quantize" not in final_ops(lowered)


def test_layer_that_pt2e_left_in_float_stays_float():
    model, x = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Tanh(), nn.Linear(8, 3)), torch.randn(2, 4, 8)
    quantizer = XNNPACKQuantizer().set_module_name("2", get_symmetric_quantization_config())
    observed = prepare_pt2e(export(model, x).module(), quantizer)
    observed(x)
    lowered = lowered_and_verified(Lambda(convert_pt2e(observed).forward), x, target=INT8)
    assert [weight.target is DEQUANTIZE_CONSTANT for weight in weights(lowered)] == [False, True]


@pytest.mark.parametrize(
    ("options", "width", "channels"),
    [
        ({"kernel_size": 3, "stride": 2, "padding": 1}, 32, (8, 6)),
        ({"kernel_size": 7, "stride": 2, "padding": 3}, 32, (8, 6)),
        ({"kernel_size": 3, "padding": 2, "dilation": 2}, 34, (16, 6)),
        ({"kernel_size": 4, "stride": 4}, 32, (8, 12)),
        ({"kernel_size": 5, "stride": 3, "padding": 2}, 33, (8, 9)),
        ({"kernel_size": 3, "padding": 1}, 33, (8, 3)),
        ({"kernel_size": 3, "padding": 1}, 16, (8, 3)),
    ],
)
def test_xnnpack_folds_pixels_of_a_wide_image_into_channels(options, width, channels):
    layer, x = nn.Conv2d(3, 8, **options), torch.randn(2, 3, 9, width)
    lowered = lowered_and_verified(layer, x, target=INT8)
    assert [shape_of(weight)[:2] for weight in weights(lowered)] == [channels]


def test_xnnpack_joins_many_tensors_in_fives():
    inputs = [torch.randn(2, 3) for _ in range(10)]
    assert delegated(lowered_and_verified(lambda *parts: torch.cat(parts), *inputs)) == {"cat": 3}


def test_xnnpack_takes_a_mean_between_two_dynamic_sizes():
    sizes = {axis: torch.export.Dim(f"size{axis}", min=2, max=9) for axis in (0, 2)}
    lowered = lowered_and_verified(
        lambda x: x.mean(1, keepdim=True), torch.randn(3, 4, 5), dynamic_shapes=((sizes,),)
    )
    assert delegated(lowered)["linear"] == 1 and not host_ops(lowered)


@on("ethos-u55")
def test_arm_multiplies_no_zeros_in_a_transposed_convolution(target):
    class WithSharedRewrites(registry.target_class(target)):
        rewrites = REWRITES

    layer, x = nn.ConvTranspose2d(32, 16, 4, 2, 1), torch.randn(1, 32, 8, 8)
    ours, spread = (
        lowered_and_verified(layer, x, target=each) for each in (target, WithSharedRewrites(target))
    )
    assert [shape_of(weight) for weight in weights(ours)] == [(16 * 2 * 2, 32, 2, 2)]
    assert ours.report.cost["cycles"] < 0.8 * spread.report.cost["cycles"]


@on("ethos-u55", "cadence-int8")
def test_data_is_not_rounded_just_to_be_moved(target):
    x = torch.randn(4, 6)
    lowered = lowered_and_verified(
        lambda x: x.exp().t()[1:].exp(), x, target=target, keep_on_host="aten.exp"
    )
    assert not lowered.report.partitions and "fake_quantize" not in final_ops(lowered)


@on("qnn-fp16", "coreml-fp16")
def test_ops_of_high_rank_are_brought_onto_the_target(target):
    def function(x):
        return (x.reshape(2, 3, 2, 2, 3, 2) * x[:3, :2].reshape(3, 1, 1, 1, 2)).reshape(6, 24)

    assert not host_ops(lowered_and_verified(function, torch.randn(6, 24), target=target))


@on("coreml-fp16")
def test_core_ml_keeps_a_group_norm_in_one_op(target):
    found = delegated(lowered_and_verified(nn.GroupNorm(2, 4), torch.randn(2, 4, 5), target=target))
    assert found["layer_norm"] == 1 and "mean" not in found


@on("coreml-fp16")
def test_core_ml_widens_only_the_ops_that_need_it(target):
    def function(x, count):
        return x.tanh(), (x * 1e6).sigmoid(), count + 1, count * 2**20

    lowered = lowered_and_verified(function, torch.randn(9), torch.arange(9), target=target)
    schemes = {n.name: placement_of(n).scheme for n in final_graph(lowered).graph.nodes}
    assert (schemes["tanh"].name, schemes["sigmoid"].name) == ("fp16", "fp32")
    assert host_ops(lowered) == ["mul"]
