"""Rules for convolutions, matrix products, pooling, resizing and normalization."""

import numpy as np

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.rewrites.pooling import end_padding
from lowerdeck.rules import Op, Rules
from lowerdeck_openvino.builder import Builder, integers, is_guarded
from lowerdeck_openvino.rules.elementwise import require_float

LAYER_RULES = rules = Rules()


@rules.add(aten.convolution.default, fuses_clamp=True)
def convolution(op: Op, out: Builder) -> None:
    require_float(op)
    x, weight, groups = out.read(op.input), out.read(op.weight), op.groups
    is_exact = op.scheme.is_float or op.input.rank < 5 or groups == 1
    require(is_exact, "OpenVINO's grouped 3-D convolution is several steps off in int8")
    function = "group_" * (groups > 1) + "convolution" + "_backprop_data" * op.transposed
    if groups > 1:
        weight = out.reshape(weight, integers([groups, -1, *op.weight.shape[1:]]), False)
    window = {"strides": op.stride, "dilations": op.dilation}
    window |= dict.fromkeys(("pads_begin", "pads_end"), op.padding)
    extra = op.output_padding
    y = getattr(out, function)(
        x, weight, **window, **{"output_padding": extra} if op.transposed else {}
    )
    if op.bias:
        along = integers([1, -1, *[1] * len(op.stride)])
        y = out.add(y, out.reshape(out.read(op.bias), along, False))
    out.write(op, y)


@rules.add(aten.linear.default, fuses_clamp=True)
def linear(op: Op, out: Builder) -> None:
    require_float(op)
    y = out.matmul(out.read(op.input), out.read(op.weight), False, True)
    out.write(op, out.add(y, out.read(op.bias)) if op.bias else y)


@rules.add(aten.matmul.default, symmetric_operands=(1,))
def matmul(op: Op, out: Builder) -> None:
    require_float(op)
    out.write(op, out.matmul(out.read(op.input), out.read(op.other), False, False))


def _ends(op: Op, dilation: list[int]) -> list[int]:
    """The padding after each axis with which `ceil_mode` is not needed."""
    op.ignore("ceil_mode")
    require(op.input.rank == len(op.kernel_size) + 2, "it has no batch")
    sizes = op.input.shape[2:], op.output.shape[2:]
    axes = zip(*sizes, op.kernel_size, op.stride, op.padding, dilation, strict=True)
    return [max(end_padding(*each), 0) for each in axes]


@rules.add(aten.max_pool2d.default, aten.max_pool3d.default, shares_scale=True)
def max_pool(op: Op, out: Builder) -> None:
    require_float(op)
    window = op.stride, op.dilation, op.padding, _ends(op, op.dilation), op.kernel_size
    found = out.max_pool(x := out.read(op.input), *window)
    if is_guarded(op):
        has_nan = out.max_pool(out.convert(out.is_nan(x), np.float32), *window)
        found = out.select(out.greater(has_nan, np.float32(0)), np.float32("nan"), found)
    out.write(op, found)


@rules.add(aten.avg_pool2d.default, aten.avg_pool3d.default)
def average_pool(op: Op, out: Builder) -> None:
    require_float(op)
    ends = _ends(op, [1] * len(op.stride))
    counts_padding = op.count_include_pad and any(op.padding)
    is_within = all(end <= start for start, end in zip(op.padding, ends, strict=True))
    require(is_within or not counts_padding, "its last windows count only a part of their padding")
    window = op.stride, op.padding, ends, op.kernel_size
    out.write(op, out.avg_pool(out.read(op.input), *window, not counts_padding))


@rules.add(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average_pool(op: Op, out: Builder) -> None:
    require(op.input.rank == len(op.output_size) + 2, "it has no batch")
    out.write(op, out.adaptive_avg_pool(out.read(op.input), integers(op.output_size)))


@rules.add(aten.upsample_bilinear2d.vec)
def resize(op: Op, out: Builder) -> None:
    require_float(op)
    op.ignore("output_size")
    sizes, pairs = (
        op.output.shape[2:],
        zip(op.input.shape[2:], op.scale_factors or (), strict=False),
    )
    is_by_sizes = all((size * factor).is_integer() for size, factor in pairs)
    require(is_by_sizes or op.align_corners, "its factors are not those of its sizes")
    corners = "align_corners" if op.align_corners else "half_pixel"
    given = {"coordinate_transformation_mode": corners, "axes": integers([2, 3])}
    out.write(
        op, out.interpolate(out.read(op.input), integers(sizes), "linear_onnx", "sizes", **given)
    )


@rules.add(aten.softmax.int, aten.log_softmax.int)
def softmax(op: Op, out: Builder) -> None:
    require_float(op)
    require(op.input.rank, "it has no axes")
    function = out.softmax if op.target is aten.softmax.int else out.log_softmax
    found = function(x := out.read(op.input), op.dim)
    if is_guarded(op):
        axes = integers([op.dim]), True
        total = out.reduce_sum(out.subtract(x, out.reduce_max(x, *axes)), *axes)
        found = out.with_nans(op, found, total)
    out.write(op, found)


@rules.add(aten.layer_norm.default)
def layer_norm(op: Op, out: Builder) -> None:
    op.ignore("cudnn_enable")
    axes = integers(range(op.input.rank - len(op.normalized_shape), op.input.rank))
    y = out.mvn(out.read(op.input), axes, True, float(op.eps), "inside_sqrt")
    y = out.multiply(y, out.read(op.weight)) if op.weight else y
    out.write(op, out.add(y, out.read(op.bias)) if op.bias else y)
