"""For each rewrite, a small model on which it fires. `core/test_rewrites.py` runs them.

`shared("name", model, *inputs)` adds one, and `arm(...)` and the like add one for a backend's own
rewrite. A model is a function, a module, or a list of those that all read the inputs. An input is
a shape, which stands for normal noise, or a function that makes it. The rewrite must take every
op in the model that it is registered for, so give each of its branches a call.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import ops as vision

from lowerdeck.suite.cases.tools import Group, booleans, integers, positive
from toolkit import Branches

aten = torch.ops.aten
EXAMPLES = Group("example")
# Some rewrites take an op that no canonical graph has, and that another rewrite has to make first.
AFTER = dict.fromkeys(("cadence/bmm_as_mm", "cadence/bmm_with_more_rows"), "cadence/matmul_as_bmm")
ROWS, LINE, IMAGE, VOLUME = (4, 9), (2, 4, 9), (2, 4, 7, 6), (2, 4, 5, 6, 7)


def _add(owner, name, model, *inputs):
    branches = model if isinstance(model, list) else [model]
    EXAMPLES.module(f"{owner}/{name}", lambda: Branches(*branches), *inputs)


shared, arm, cadence, coreml, cortex_m, openvino, qnn, xnnpack = (
    functools.partial(_add, owner)
    for owner in ("shared", "arm", "cadence", "coreml", "cortex_m", "openvino", "qnn", "xnnpack")
)


def calls(function, *arguments):
    """One branch for each tuple of arguments that follow the inputs."""
    return [lambda *inputs, rest=rest: function(*inputs, *rest) for rest in arguments]


def wide():
    return torch.randn(ROWS) * 5


def near_zero():
    return torch.randn(ROWS) * 1e-6


def halves():
    return torch.arange(-9, 9) / 2


def unusual():
    return torch.tensor([1, math.nan, -math.inf, 0, math.inf, -2])


def ramp(*shape):
    return torch.arange(math.prod(shape)).sin().reshape(shape)


def boxes():
    corners = torch.rand(30, 2) * 20
    return torch.cat([corners, corners + torch.rand(30, 2) * 15], 1)


def regions():
    """Some reach far outside their image."""
    return torch.cat([torch.randint(2, (30, 1)), boxes() * 1.5 - 8], 1)


def with_nans():
    return torch.randn(ROWS).index_put((torch.tensor([1, 1]), torch.tensor([2, 6])), unusual()[1])


# The layers below draw their weights on import.
torch.manual_seed(0)

shared("batch_norm_as_arithmetic", [nn.BatchNorm2d(4, 0.3), nn.BatchNorm2d(4, affine=False)], IMAGE)
shared("layer_norm_as_arithmetic", [nn.LayerNorm([7, 6], 0.3), nn.LayerNorm(6, bias=False)], IMAGE)
shared("rms_norm_as_arithmetic", [nn.RMSNorm([7, 6], 0.3), nn.RMSNorm(6, None, False)], IMAGE)
shared("group_norm_as_arithmetic", [nn.GroupNorm(2, 4, 0.3), nn.GroupNorm(4, 4)], IMAGE)
shared("softmax_on_last_axis", [nn.Softmax(1), nn.LogSoftmax(0)], IMAGE)
shared("softmax_as_arithmetic", [nn.Softmax(1), nn.LogSoftmax(0)], lambda: wide() + 200)
shared("sum_as_mean", calls(torch.sum, ((0, 2),), (1, True)), IMAGE)
shared("amin_as_amax", calls(torch.amin, ((0, 2),), (1, True)), IMAGE)
shared("neg_as_mul", torch.neg, ROWS)
shared("silu_as_sigmoid", F.silu, wide)
shared("hardsigmoid_as_clamp", F.hardsigmoid, wide)
shared("hardswish_as_clamp", F.hardswish, wide)
shared("prelu_as_clamps", [nn.PReLU(4), nn.LeakyReLU(-1.5)], IMAGE)
shared("elu_with_scales", calls(aten.elu, (0.5,), (1.5, 2.0, 0.7)), ROWS)
shared("power_as_products", calls(torch.pow, (3,), (-0.5,), (2.5,), (-2,), (0.5,)), positive(9))
shared("reciprocal_as_div", torch.reciprocal, ROWS)
shared("div_as_reciprocal", torch.div, ROWS, positive(9))
shared("log_with_base", [torch.log2, torch.log10], positive(9))
shared("exp2_as_exp", torch.exp2, ROWS)
shared("trunc_as_floor_and_ceil", torch.trunc, wide)
shared("tan_as_quotient", torch.tan, ROWS)
shared("log_sigmoid_as_log1p", F.logsigmoid, wide)
shared("round_to_decimals", [functools.partial(torch.round, decimals=n) for n in (1, -1)], wide)
shared("softplus_without_overflow", calls(F.softplus, (1, 20), (4, 20), (0.5, 2)), wide)
shared("mish_as_sigmoid", F.mish, wide)
shared("soft_margin_as_softplus", F.soft_margin_loss, ROWS, ROWS)
shared(
    "smooth_l1_by_clamping",
    lambda x, y: [F.smooth_l1_loss(x, y, reduction=each, beta=0.7) for each in ("none", "sum")],
    ROWS,
    ROWS,
)
shared("renorm_by_clamping", lambda x: (x.renorm(2, 0, 0.5), x.renorm(1, -1, 100.0)), ROWS)
shared("log1p_as_log", lambda x, y: (x.log1p(), y.log1p()), near_zero, positive(9))
shared("expm1_as_tanh", lambda x, y: (x.expm1(), y.expm1()), near_zero, ROWS)

shared(
    "conv1d_as_conv2d", [nn.Conv1d(4, 6, 3, 2, 1, 2), nn.ConvTranspose1d(4, 2, 3, 2, 1, 1)], LINE
)
shared(
    "conv3d_as_conv2d",
    [
        nn.Conv3d(4, 6, (2, 3, 1), (2, 1, 3), (1, 0, 2), (2, 1, 1), groups=2),
        nn.ConvTranspose3d(4, 6, (3, 2, 1), (2, 1, 3), (1, 0, 1), (1, 0, 2), groups=2),
    ],
    VOLUME,
)
shared(
    "transposed_as_plain",
    nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), groups=2, dilation=(1, 2)),
    IMAGE,
)
_GROUPED = [nn.Conv2d(4, 6, 3, groups=2), nn.ConvTranspose2d(4, 6, 2, 2, groups=2, bias=False)]
shared("groups_split", _GROUPED, IMAGE)
shared("groups_as_block_diagonal", _GROUPED, IMAGE)
shared("linear_as_matrix", nn.Linear(6, 3), IMAGE)

shared("extreme_and_its_index", [*calls(torch.max, (1,)), *calls(torch.min, (0, True))], ROWS)
_INDICES = integers(-4, 4, 3, 1), integers(-6, 6, 2)
shared(
    "index_as_rows",
    [lambda x, i, j: x[:, i, j], lambda x, i, j: x[:, i, :, j], lambda x, i, j: x[..., j]],
    IMAGE,
    *_INDICES,
)
shared(
    "put_as_rows",
    [
        lambda x, i, j: aten.index_put(x, [None, i, j], x[0, 0, 0], True),
        lambda x, i, j: aten.index_put(x, [None, i, None, j], x[0, 0, :, 0], False),
    ],
    IMAGE,
    *_INDICES,
)
shared(
    "masked_put_as_where",
    calls(lambda x, mask, value, adds: x.index_put([mask], value, adds), (False,), (True,)),
    IMAGE,
    booleans(2, 4),
    (),
)

shared(
    "strided_slice_as_reshape",
    [lambda x: x[:, :, 1::2], lambda x: x[:, :, ::3], lambda x: x[..., 2:5:2]],
    IMAGE,
)
shared("gather_as_slices", [lambda x: x[:, [3, 4, 0, 0, 8]], lambda x: x[:, [1, 4, 7]]], ROWS)
shared("gather_as_repeats", lambda x: x[:, [0, 0, 1, 1, 2, 2, 3, 3]], IMAGE)
shared(
    "padding_as_slices", calls(F.pad, ((2, 1, 0, 3), "reflect"), ((1, 2, 3, 0), "replicate")), IMAGE
)
shared("padding_as_cat", calls(F.pad, ((2, 1, 0, 3), "constant", 0.7)), IMAGE)
shared("flip_as_gather", calls(torch.flip, ((1, 3),)), IMAGE)
shared("roll_as_cat", calls(torch.roll, ((1, -8, 2), (1, 2, 0))), IMAGE)
shared("expand_as_cat", lambda x: x.expand(3, 4, 5), (4, 1))
shared("repeat_as_cat", lambda x: x.repeat(2, 1, 3), ROWS)
shared("unfold_as_gather", calls(torch.Tensor.unfold, (2, 3, 2), (-1, 2, 3)), IMAGE)
shared("im2col_as_slices", nn.Unfold((3, 2), (1, 2), (2, 1), (2, 1)), IMAGE)
shared(
    "slice_scatter_as_cat",
    calls(torch.slice_scatter, (1, 2, 5), (-1, -3), (1, None, 3)),
    ROWS,
    (4, 3),
)
shared("select_scatter_as_cat", calls(torch.select_scatter, (1, 2), (-1, -1)), ROWS, (4,))
shared("permute_at_lower_rank", calls(torch.permute, ((3, 4, 0, 2, 1),)), (2, 1, 3, 4, 5))
shared("slice_at_lower_rank", lambda x: x[:, :, 1:5:2], VOLUME)
shared("cat_at_lower_rank", lambda x, y: torch.cat([x, y], 2), IMAGE, (2, 4, 3, 6))

_WINDOW = (2, 3, 3), (2, 1, 2), (1, 0, 1)
shared("max_pool3d_as_2d", nn.MaxPool3d(*_WINDOW, (2, 1, 1), ceil_mode=True), VOLUME)
shared(
    "avg_pool3d_as_2d",
    calls(F.avg_pool3d, _WINDOW, (*_WINDOW, True, False), (*_WINDOW, False, True, 5)),
    VOLUME,
)
_PLANE = (2, 3), (2, 2), (0, 1)
shared(
    "avg_pool_over_explicit_zeros",
    calls(F.avg_pool2d, _PLANE, (*_PLANE, True), (*_PLANE, True, False), (*_PLANE, False, True, 5)),
    IMAGE,
)
shared("avg_pool_as_convolution", calls(F.avg_pool2d, _PLANE, (*_PLANE, False, False, 5)), IMAGE)
shared("max_pool_as_slices", calls(F.max_pool2d, (*_PLANE, (2, 1)), (*_PLANE, 1, True)), IMAGE)
shared(
    "adaptive_average_as_matmul",
    [nn.AdaptiveAvgPool3d((2, 6, 3)), lambda x: F.adaptive_avg_pool2d(x[0], (4, 3))],
    VOLUME,
)
shared(
    "nearest_as_gather",
    [nn.Upsample((9, 4)), nn.Upsample(scale_factor=(1.5, 2), mode="nearest-exact")],
    IMAGE,
)
shared(
    "resize_as_matmul",
    [
        nn.Upsample((9, 4), mode="bilinear", align_corners=True),
        nn.Upsample(scale_factor=(1.5, 2), mode="bicubic"),
        lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
    ],
    IMAGE,
)
shared("max_pool3d_with_indices_as_2d", nn.MaxPool3d(*_WINDOW, return_indices=True), VOLUME)
shared(
    "adaptive_max_with_indices_as_gather",
    [nn.AdaptiveMaxPool3d((3, 4, 2), True), nn.AdaptiveMaxPool2d((3, 4), True)],
    IMAGE,
)
RECURRENT = [
    nn.LSTM(9, 5, 2, bidirectional=True, proj_size=3),
    nn.GRU(9, 3, batch_first=True),
    nn.RNN(9, 3, bias=False),
    nn.RNN(9, 3, nonlinearity="relu"),
]
shared("recurrent_unrolled", RECURRENT, (2, 3, 9))
shared("recurrent_as_loop", RECURRENT, (2, 3, 9))

shared("complex_by_transform", torch.complex, ROWS, (9,))

shared("kth_value_by_top_k", calls(torch.kthvalue, (3,), (2, 0, True)), ROWS)
shared("median_by_top_k", calls(torch.median, (1,), (0, True)), with_nans)
shared("whole_median_by_top_k", torch.median, ROWS)
shared(
    "stable_sort_by_top_k",
    [
        lambda x: x.sort(stable=True),
        lambda x: x.sort(stable=True, dim=0, descending=True),
        lambda x: (x > 0).long().argsort(stable=True),
    ],
    lambda: with_nans().round().repeat(9, 5),
)
shared(
    "running_product_by_doubling",
    [lambda x: x.cumprod(1), lambda x: (x > -1).cumprod(0), lambda x: x[:, :1].cumprod(-1)],
    ROWS,
)
shared("running_log_sum_by_doubling", calls(torch.logcumsumexp, (0,), (-1,)), wide)
shared(
    "running_extreme_by_doubling",
    [*calls(torch.cummax, (0,), (1,)), *calls(torch.cummin, (-1,))],
    lambda: with_nans().round(),
)
shared(
    "reducing_scatter_by_sorting",
    [
        lambda x, index, values, how=how, own=own: x.scatter_reduce(
            1, index, values, how, include_self=own
        )
        for how in ("sum", "mean", "prod", "amax", "amin")
        for own in (True, False)
    ],
    (4, 7),
    integers(0, 5, 3, 8),
    with_nans,
)
shared(
    "index_reduce_as_scatter",
    calls(
        lambda x, index, values, how: x.index_reduce(0, index, values, how), ("mean",), ("amin",)
    ),
    (6, 9),
    integers(0, 3, 4),
    ROWS,
)
shared(
    "suppression_as_loop",
    calls(vision.nms, (0.3,), (0.0,)),
    boxes,
    lambda: (torch.rand(30) * 8).round(),
)
shared(
    "roi_align_as_sampling",
    calls(vision.roi_align, *(((3, 2), 0.3, n, a) for n in (2, -1) for a in (False, True))),
    IMAGE,
    regions,
)
shared(
    "position_sensitive_as_roi_align",
    calls(vision.ps_roi_align, (2, 0.3, 2), ((2, 1), 0.5, -1)),
    IMAGE,
    regions,
)
shared(
    "deformable_as_sampling",
    [
        lambda x, moves, mask: vision.deform_conv2d(
            x, moves, ramp(6, 2, 3, 2), ramp(6), (2, 1), (1, 1), (1, 2), mask
        ),
        lambda x, moves, _: vision.deform_conv2d(x, moves[:, :8], ramp(3, 4, 4, 1)),
    ],
    IMAGE,
    (2, 24, 4, 6),
    (2, 12, 4, 6),
)
shared("frames_as_slices", calls(torch.Tensor.unfold, (2, 5, 2), (1, 2, 3), (-1, 3, 3)), (2, 7, 12))
shared("filter_bank_as_frames", [nn.Conv1d(1, 3, 7, 3, 2), nn.Conv1d(1, 2, 2)], (2, 1, 20))
shared("sort_by_top_k", calls(torch.sort, (), (0, True)), ROWS)
shared(
    "embedding_bag_as_masked_sum",
    [
        *(nn.EmbeddingBag(4, 3, mode=mode, padding_idx=1) for mode in ("sum", "mean", "max")),
        nn.EmbeddingBag(4, 3, mode="sum", include_last_offset=True),
    ],
    integers(0, 4, 12),
    lambda: torch.tensor([0, 3, 3, 8, 12]),
)

arm(
    "transposed_as_subpixel",
    [
        nn.ConvTranspose2d(4, 3, (3, 4), (2, 3), (1, 0), (1, 2)),
        nn.ConvTranspose2d(4, 3, 2, 3, bias=False),
    ],
    IMAGE,
)
arm("cumsum_as_linear", calls(torch.cumsum, (1,), (-1,)), IMAGE)
arm("kth_value_by_counting", calls(torch.kthvalue, (2,), (3, 1, True)), IMAGE)
arm("median_by_counting", calls(torch.median, (), (1,), (-1, True)), IMAGE)
arm(
    "adaptive_max_with_indices_by_labels",
    [nn.AdaptiveMaxPool2d((1, 2), True), nn.AdaptiveMaxPool3d((2, 7, 3), True)],
    IMAGE,
)

cortex_m("whole_average_as_mean", nn.AvgPool2d((5, 4)), (2, 3, 5, 4))

cadence("clamp_as_hardtanh", calls(torch.clamp, (-1, 2), (None, 1), (0,)), wide)
cadence("linear_as_mm", [nn.Linear(6, 3), nn.Linear(6, 2, bias=False)], IMAGE)
cadence("matmul_with_equal_batches", torch.matmul, (2, 1, 4, 5), (3, 5, 2))
cadence("matmul_as_bmm", torch.matmul, (2, 3, 4, 5), (2, 3, 5, 2))
cadence("expand_as_where", lambda x: x.expand(3, 4, 5), (4, 1))
cadence("gather_as_embedding", lambda x, i: x.index_select(2, i), IMAGE, integers(0, 7, 3))
cadence(
    "put_as_choice_of_rows",
    lambda x, i, rows: x.index_put([i], rows),
    (7, 2, 3),
    lambda: torch.tensor([5, -1, 0, 5]),
    (4, 1, 3),
)
cadence("amax_as_pooling", calls(torch.amax, ((0, 2),)), IMAGE)
cadence("position_as_pooling", [*calls(torch.argmax, (2,)), *calls(torch.argmin, (1,))], IMAGE)
cadence("any_or_all_as_mean", [*calls(torch.any, (1,)), *calls(torch.all, (1,))], booleans(20, 2))
cadence("not_as_xor", [torch.logical_not, torch.bitwise_not], booleans(9))
cadence(
    "logic_as_bits",
    [torch.logical_and, torch.logical_or, torch.logical_xor],
    booleans(20),
    integers(0, 3, 20),
)
cadence("cumsum_as_matmul", calls(torch.cumsum, (1,)), IMAGE)
cadence("abs_as_maximum", torch.abs, ROWS)
cadence("sqrt_as_power", torch.sqrt, positive(9))
cadence("log_as_log2", torch.log, positive(9))
cadence("rounding_as_division", [torch.floor, torch.ceil, torch.trunc], halves)
cadence("round_by_overflow", torch.round, halves)
cadence("sign_as_comparisons", torch.sign, halves)
cadence("log_softmax_by_mean", nn.LogSoftmax(0), lambda: wide() + 200)
cadence("empty_as_constant", [lambda x: x + x, lambda x: x.t() @ x, nn.Softmax(1)], (0, 3))
cadence(
    "arithmetic_in_float32",
    [lambda a, b: a.sigmoid(), lambda a, b: a.half() * b.half()],
    integers(-9, 9, 4, 9),
    integers(1, 9, 9),
)
cadence("operands_at_one_rank", [torch.pow, torch.atan2], positive(2, 1, 3, 1), (3, 4))
cadence("cat_in_stages", lambda x, y: torch.cat([x, y, y] * 50, 1), ROWS, (4, 2))
cadence("bmm_as_mm", torch.matmul, (2, 3, 5), (2, 5, 4))
cadence("bmm_with_more_rows", torch.matmul, (2, 1, 9), (2, 9, 4))
cadence("mean_at_higher_rank", calls(torch.mean, ((0, 2),)), LINE)
_DIVISION = integers(-(2**62), 2**62, 40, 1), lambda: torch.tensor([1, -1, 7, -3, 2**40 + 1])
cadence(
    "quotient_by_long_division",
    [functools.partial(torch.div, rounding_mode=mode) for mode in ("floor", "trunc")],
    *_DIVISION,
)
cadence("remainder_by_long_division", [torch.remainder, torch.fmod], *_DIVISION)
cadence("fmod_by_division", calls(torch.fmod, (3,), (-3,)), wide)

coreml("group_norm_as_layer_norm", [nn.GroupNorm(2, 4, 0.3), nn.GroupNorm(1, 4, 1, False)], IMAGE)
coreml("layer_norm_without_parameters", nn.LayerNorm([7, 6], 0.3), IMAGE)
coreml("log_sigmoid_as_softplus", F.logsigmoid, wide)
coreml("isnan_as_comparison", torch.isnan, unusual)
coreml("isinf_as_comparison", torch.isinf, unusual)
coreml("power_of_constant_base", lambda x: torch.pow(3, x), ROWS)
coreml(
    "truncation_as_floor",
    lambda *values: [torch.div(x, n, rounding_mode="trunc") for x in values for n in (3, -3)],
    wide,
    integers(-20, 20, 30),
)
coreml(
    "remainder_as_division", lambda x, n: (x % -3, n % -3, n.fmod(-3)), wide, integers(-9, 9, 20)
)
coreml("boolean_arithmetic_as_logic", [torch.mul, torch.add], booleans(20), booleans(20))
coreml(
    "any_or_all_as_extreme",
    [*calls(torch.any, (), (1,)), *calls(torch.all, (), ((1,), True))],
    integers(-1, 2, 20, 2),
)
coreml("first_of_a_tie", [*calls(torch.argmax, (0,)), torch.argmin], integers(0, 3, 9, 4))
coreml("top_k_by_argsort", calls(torch.topk, (3,), (2, 0, False)), ROWS)
coreml("gather_from_the_indexed_part", lambda x, i: x.gather(-1, i), ROWS, integers(0, 9, 3, 2))

qnn("cumsum_as_linear", calls(torch.cumsum, (1,), (-1,)), IMAGE)
qnn("group_norm_of_an_image", nn.GroupNorm(2, 4, 0.3), LINE)
qnn("shuffle_of_a_batch", [nn.PixelShuffle(2), nn.PixelUnshuffle(3)], (8, 6, 3))
qnn("top_k_by_positions", calls(torch.topk, (3,), (2, 0, False)), ROWS)
qnn("median_of_numbers", calls(torch.median, (), (0,), (1, True)), ROWS)
qnn(
    "any_as_maximum", [*calls(torch.any, (), (1,)), *calls(torch.all, ((1,), True))], booleans(9, 2)
)
qnn("index_copy_as_put", lambda x, y: x.index_copy(1, torch.tensor([5, 0]), y), ROWS, (4, 2))
qnn("scatter_of_a_constant", lambda x, i: x.scatter(1, i, 2.5), ROWS, integers(0, 9, 4, 2))
qnn("diagonal_as_gather", calls(torch.diagonal, (), (1, 3, 1), (-2, 2, 3)), IMAGE)
qnn("arc_as_atan", lambda x: (x.tanh().acos(), x.tanh().asin()), ROWS)
qnn("atan2_as_atan", lambda y, x: torch.atan2(y[:, None], x), halves, halves)
qnn("hyperbolic_as_exp", [torch.cosh, torch.sinh], ROWS)
qnn("asinh_as_log", lambda x: (x * 9).asinh(), wide)
qnn("acosh_as_log", lambda x: (x.abs() * 9 + 1).acosh(), wide)
qnn("atanh_as_log", lambda x: (x.tanh() * 0.9).atanh(), ROWS)
qnn("high_power_as_squares", calls(torch.pow, (10,), (13.0,)), ROWS)
qnn("round_below_overflow", lambda x: x.round(decimals=1), wide)
qnn("remainder_as_difference", lambda x: (x % 1.5, x % -1.5, x.fmod(1.5), x.fmod(-2)), halves)
qnn(
    "rounded_division_as_floor",
    lambda x: [x.div(n, rounding_mode=mode) for n in (1.5, -2) for mode in ("floor", "trunc")],
    halves,
)
qnn("adaptive_max_with_narrow_indices", nn.AdaptiveMaxPool2d((3, 4), True), IMAGE)
openvino(
    "embedding_bag_with_bounded_offsets",
    nn.EmbeddingBag(9, 4).requires_grad_(False),
    integers(0, 9, 8),
    lambda: torch.tensor([0, 3, 8]),
)
qnn(
    "embedding_bag_with_narrow_offsets",
    nn.EmbeddingBag(9, 4).requires_grad_(False),
    integers(0, 9, 8),
    lambda: torch.tensor([0, 3]),
)

xnnpack("expand_as_product", lambda x: x.expand(3, 4, 7), (4, 1))
xnnpack("cumsum_as_additions", calls(torch.cumsum, (0,), (1,), (-1,)), (70, 9, 65))
xnnpack("cumsum_by_doubling", calls(torch.cumsum, (0,), (1,), (-1,)), (70, 9, 65))
xnnpack(
    "median_by_sorting_network", [lambda x: x.median(0)[0], lambda x: x.median(1, True)[0]], ROWS
)
xnnpack("threshold_as_product", calls(F.threshold, (0.5, 2), (1, 0), (-1, -1)), halves)
xnnpack("round_by_overflow", torch.round, halves)
xnnpack("rounded_division_as_floor", lambda x: (x // 0.1, x.div(2, rounding_mode="trunc")), halves)
xnnpack("cat_in_fives", lambda x: torch.cat([x + step for step in range(27)], 1), ROWS)
EXAMPLES.function("xnnpack/mean_as_linear", lambda x: x.mean((1, 3)), IMAGE, dynamic={0: 4})
shared(
    "attention_as_products",
    [
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        lambda x: F.scaled_dot_product_attention(
            x, x[:, :2], x[:, 2:], x[..., :1] > 0, enable_gqa=True
        ),
    ],
    IMAGE,
)


def regular():
    return torch.randn(2, 5, 5) + 4 * torch.eye(5).flip(0)


def definite():
    return (x := torch.randn(2, 5, 5)) @ x.mT + 3 * torch.eye(5)


def bounded_counts(x):
    torch._check((counts := x.bincount(minlength=3)).shape[0] <= 8)
    return counts


def inside_one():
    return torch.rand(ROWS) * 1.98 - 0.99


linalg, special, SIDES, few = torch.linalg, torch.special, (2, 5, 3), integers(0, 5, 12)
for name, (model, *inputs) in {
    "addbmm_as_one_product": (lambda x, a: x.addbmm(a, a.mT, beta=2, alpha=3), (4, 4), LINE),
    "angle_of_real": (torch.angle, ROWS),
    "bessel_0": (special.i0, wide),
    "bessel_1": (special.i1, wide),
    "scaled_bessel_0": (special.i0e, wide),
    "scaled_bessel_1": (special.i1e, wide),
    "bilinear_as_products": (nn.Bilinear(9, 9, 3), ROWS, ROWS),
    "binary_search": (
        [
            lambda x, y, side=side: torch.searchsorted(x.sort()[0], y, side=side)
            for side in ("left", "right")
        ],
        few,
        few,
    ),
    "bucketize_by_search": (lambda x, y: torch.bucketize(x, y.sort()[0]), ROWS, (7,)),
    "bincount_by_scatter": (bounded_counts, few),
    "histogram_by_scatter": (calls(torch.histc, (5, -1, 1), (4, 0, 0)), ROWS),
    "isin_by_search": (torch.isin, few, integers(0, 5, 2)),
    "mode_by_sorting": (lambda x: x.mode()[0], integers(0, 4, 3, 9)),
    "nonzero_by_scatter": (lambda x: x.nonzero_static(size=30), booleans(*ROWS)),
    "unique_by_sorting": (lambda x: x.unique(return_inverse=True, return_counts=True), few),
    "unique_neighbours": (lambda x: x.unique_consecutive(return_counts=True), few),
    "cholesky_with_status": (linalg.cholesky_ex, definite),
    "inverse_from_cholesky": (lambda x: x.tril().cholesky_inverse(), definite),
    "solve_from_cholesky": (lambda x, b: b.cholesky_solve(x.tril()), definite, SIDES),
    "determinant_by_elimination": (lambda x: aten._linalg_det(x)[0], regular),
    "log_determinant_by_elimination": (lambda x: aten._linalg_slogdet(x)[:2], regular),
    "inverse_by_elimination": (linalg.inv_ex, regular),
    "solve_by_elimination": (lambda *x: aten._linalg_solve_ex(*x)[0], regular, SIDES),
    "lu_by_elimination": (linalg.lu_factor_ex, regular),
    "lu_in_three": (linalg.lu, regular),
    "lu_unpacked": (lambda x: torch.lu_unpack(*linalg.lu_factor_ex(x)[:2]), regular),
    "solve_from_lu": (lambda x, b: linalg.lu_solve(*linalg.lu_factor_ex(x)[:2], b), regular, SIDES),
    "old_triangular_solve": (lambda x, b: b.triangular_solve(x)[0], definite, SIDES),
    "triangular_solve_by_blocks": (
        lambda *x: linalg.solve_triangular(*x, upper=True),
        definite,
        SIDES,
    ),
    "matrix_exponential_by_squaring": (linalg.matrix_exp, (2, 4, 4)),
    "copysign_by_choice": (torch.copysign, ROWS, ROWS),
    "sign_bit_by_division": (torch.signbit, lambda: torch.tensor([-0.0, 0, 2, -math.inf])),
    "hypot_without_overflow": (lambda x, y: torch.hypot(x * 1e30, y * 1e30), ROWS, ROWS),
    "extreme_without_nans": ([torch.fmax, torch.fmin], with_nans, ROWS),
    "frexp_by_logarithm": (torch.frexp, halves),
    "log_gamma_by_stirling": (torch.lgamma, wide),
    "digamma_by_stirling": (torch.digamma, positive(*ROWS)),
    "polygamma_by_stirling": (calls(Tensor.polygamma, (1,), (3,)), positive(*ROWS)),
    "erfc_by_fraction": (torch.erfc, wide),
    "erfcx_by_fraction": (special.erfcx, ROWS),
    "erfinv_by_newton": (torch.erfinv, inside_one),
    "normal_quantile_by_newton": (lambda x: special.ndtri(x.abs()), inside_one),
    "diagonal_as_flat_index": (lambda x, y: x.diagonal_scatter(y, 1), ROWS, (4,)),
    "put_as_flat_index": (lambda x, at, y: x.put(at, y, True), ROWS, few, (12,)),
    "scatter_with_reduction": (
        lambda x, at, y: x.scatter(0, at, y, reduce="add"),
        (5,),
        few,
        (12,),
    ),
    "fold_as_transposed_convolution": (nn.Fold((5, 6), 2, padding=1, stride=(2, 1)), (2, 8, 21)),
}.items():
    shared(name, model, *inputs)
