"""Each C kernel against PyTorch, on seeded shapes, under the sanitizers.

The programs come from ExecuTorch's own emitter, and each op is called as the kernel it is.
"""

import random

import pytest
import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch._higher_order_ops.map import map as map_rows
from torch.utils import _pytree as pytree

import lowerdeck.pte.exir
from lowerdeck import ExecutionError
from lowerdeck.pte import Pte
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck_runners.baremetal.kernels import LIBRARY
from lowerdeck_runners.baremetal.native import CHECKED, NativeExecutor

aten, quantized = torch.ops.aten, torch.ops.quantized_decomposed
INT8 = (-128, 127, torch.int8)


def each(names, *arguments):
    return [getattr(aten, name)(*arguments) for name in names.split()]


# x and y are noise, p lies in (0, 1), i and j are small integers, and m is a mask.
def arithmetic(x, y, p, i, j, m, **_):
    compared = "eq ne gt ge lt le"
    return [
        each("abs neg asinh atan ceil floor round trunc cos cosh sin sinh tanh erf exp expm1", x),
        each("sigmoid sign relu gelu elu hardtanh leaky_relu", x * 2),
        each("acos asin atanh tan log log10 log1p log2 sqrt rsqrt reciprocal", p),
        each("isinf isnan", (x * m) / (i * m)),
        each(f"add sub mul div atan2 maximum minimum fmod remainder {compared}", x, y[..., :1]),
        each(f"add sub rsub mul div fmod remainder pow {compared}", p, 0.3),
        [getattr(aten, name).Scalar(x, 0.3) for name in ("add", "sub", "mul", "div")],
        each(f"add mul floor_divide fmod remainder maximum {compared}", i, j),
        each("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", i + 5, j),
        each("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", i + 5, 2),
        each("logical_and logical_or logical_xor", m, i),
        each("logical_not bitwise_not", m),
        aten.div.Tensor_mode(i, j, rounding_mode="floor"),
        aten.div.Scalar_mode(i, 3, rounding_mode="trunc"),
        [aten.acosh(p + 1), aten.pow(p, y), aten.pow(2.0, x), aten.gelu(x, approximate="tanh")],
        [aten.clamp(x, -0.5, 1), aten.clamp(x, y, p + 1), aten.add(x, i, alpha=3)],
        [aten.where(m, x, y[:1]), aten.masked_fill(x, m, 2.0), aten.glu(aten.cat([x, y], 1), 1)],
        [(x * 9).to(t) for t in (torch.int8, torch.int32, torch.float16, torch.bfloat16, bool)],
    ]


def reductions(x, y, p, i, m, axis, **_):
    weight, channel = y[0, 0, 0], p[0, :, 0, 0]
    return [
        each("amax amin sum mean", x, [axis]),
        each("amax sum mean var", x, [1, 3]),
        each("argmax argmin max min cumsum prod", x, axis),
        each("argmax max cumsum", i, axis),
        each("max min mean prod", x),
        each("_softmax _log_softmax", x * 9, axis, False),
        [aten.any(m), aten.any.dim(m, axis), aten.any.dims(m, [0, 2])],
        [aten.var.dim(x, [axis], False), aten.var.correction(x, [axis], correction=1)],
        aten.topk(x, 2, axis),
        aten.native_layer_norm(x, weight.shape, weight, weight * 2, 1e-5),
        aten.native_group_norm(x, channel, channel, *x.shape[:2], x[0, 0].numel(), 1, 1e-5),
        aten._native_batch_norm_legit_no_training(x, *[channel] * 4, 0.1, 1e-5)[0],
    ]


def layers(x, y, p, axis, **_):
    rows, step, channels = x.flatten(0, 2), [1 + axis % 2], x.shape[1]
    kernel, scales = y[:, :, :2, :2], p[0, :, 0, 0] / 30 + 0.01
    grid, points = (scales[:1], torch.tensor([3])), torch.arange(channels)
    per_tensor = quantized.quantize_per_tensor(x, 0.013, 3, *INT8)
    per_channel = quantized.quantize_per_channel(x, scales, points, 1, *INT8)
    return [
        aten.convolution(x, kernel, p[:, 0, 0, 0], step * 2, [1, 0], [2, 1], False, [0, 0], 1),
        aten.convolution(
            x, kernel[0][:, None], None, [2, 2], [1, 0], [1, 1], True, [1, 0], channels
        ),
        aten.convolution(x[None], y[None], None, step * 3, [1, 1, 2], [1] * 3, False, [0] * 3, 1),
        aten.convolution(x[0], y[0], None, step, [2], [1], False, [0], 1),
        [aten.mm(rows, rows.t()), aten.bmm(x[0], y[0].mT), aten.linear(x, y[0, 0], y[0, 0, :, 0])],
        aten.addmm(rows[:, 0], rows, rows.t(), beta=2, alpha=0.5),
        aten.max_pool2d_with_indices(x, [2, 2], step * 2, [1, 0], [1, 1], True),
        aten.avg_pool2d(x, [2, 2], step * 2, [1, 1], True, axis > 1),
        aten._adaptive_avg_pool2d(x, [3, 2]),
        aten.upsample_bilinear2d.vec(x, [7, 4], axis > 1, None),
        aten.upsample_nearest2d.vec(x, [7, 4], None),
        [per_tensor, quantized.dequantize_per_tensor(per_tensor, 0.013, 3, *INT8)],
        [per_channel, quantized.dequantize_per_channel(per_channel, scales, points, 1, *INT8)],
        quantized.quantize_per_tensor.tensor(x, *grid, *INT8),
        quantized.dequantize_per_tensor.tensor(per_tensor, *grid, *INT8),
    ]


def movement(x, y, j, m, axis, layout, **_):
    index, tall, wide = j % 2, aten.repeat(x, [1, 4, 2, 2]), x[:1, :, :1]
    picks, corner = index.flatten()[:5], aten.narrow_copy(y, axis, 0, 1)
    return [
        each("clone alias_copy detach_copy tril diagonal_copy", x),
        aten.select_copy(x, axis, 1),
        [aten.permute_copy(x, [2, 0, 3, 1]), aten.transpose_copy(x, axis, 1), aten.t_copy(x[0, 0])],
        [aten.squeeze_copy(wide, 2), aten.squeeze_copy(wide, [0, 2]), aten.unsqueeze_copy(x, axis)],
        [aten.expand_copy(wide, x.shape), aten.view_copy(x, [-1]), aten.flip(x, [axis])],
        [
            aten.slice_copy(x, axis, 1, 9, 2),
            aten.unfold_copy(x, axis, 2, 1),
            aten.roll(x, [1], [axis]),
        ],
        [aten.as_strided_copy(x, [2, 3], [1, 2], 1), aten.unbind_copy(x, axis), corner],
        [aten.split_copy(x, 2, axis), aten.split_with_sizes_copy(x, [1, x.shape[0] - 1])],
        each("cat stack", [x, y], axis),
        each("pixel_shuffle pixel_unshuffle", tall, 2),
        each("reflection_pad1d replication_pad1d", x[0], [1, 0]),
        each("reflection_pad2d replication_pad2d constant_pad_nd", x, [1, 0, 1, 1]),
        each("reflection_pad3d replication_pad3d", x, [1, 0, 1, 1, 0, 1]),
        [
            aten.gather(x, axis, index),
            aten.index_select(x, axis, picks),
            aten.embedding(x[0, 0], index),
        ],
        aten.index(x, [None, picks, None, picks - 2]),
        aten.index_put(x, [picks], y[0], True),
        each("scatter scatter_add", x, axis, aten.narrow_copy(index, axis, 0, 1), y),
        aten.scatter(x, axis, index, 2.0),
        [aten.select_scatter(x, y[1], 0, 0), aten.slice_scatter(x, corner, axis, 1, 2)],
        [aten.copy(x, corner), aten.fill(x, 3), aten.fill(x, y[0, 0, 0, 0]), aten.full_like(m, 1)],
        [aten.full([2], 3.5), aten.ones([2]), aten.zeros([2]), aten.scalar_tensor(2)],
        [aten.arange(5), aten.arange.start_step(1, 9, 3), aten.empty([0])],
        x.clone(memory_format=layout).contiguous(),
        x.to(torch.int32, memory_format=layout).contiguous(),
    ]


GROUPS = [arithmetic, reductions, layers, movement]


def emitted(model, inputs, dim_order):
    """No decomposition runs, so each op stays the kernel that it names."""
    program = torch.export.export(model, inputs).run_decompositions({})
    ops = [node.target for node in program.graph.nodes if node.op == "call_function"]
    kept = [op for op in set(ops) if getattr(op, "namespace", "") == "aten" and not op.is_view]
    config = EdgeCompileConfig(
        _check_ir_validity=False, _skip_dim_order=not dim_order, preserve_ops=kept
    )
    return Pte(to_edge(program, compile_config=config).to_executorch().buffer)


def checked(group, seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    shape, axis = [rng.randint(2, 6) for _ in range(4)], rng.randrange(4)
    values = {
        **{name: torch.randn(shape) for name in "xy"},
        "p": torch.rand(shape) * 0.9 + 0.05,
        "i": torch.randint(-5, 6, shape),
        "j": torch.randint(1, 5, shape),
        "m": torch.rand(shape) > 0.5,
    }
    layout = torch.channels_last if seed % 2 else torch.contiguous_format

    def forward(*given):
        named = dict(zip(values, given, strict=True))
        return pytree.tree_leaves(group(**named, axis=axis, layout=layout))

    model, inputs = Lambda(forward), tuple(values.values())
    pte = emitted(model, inputs, dim_order=seed % 2)
    executor = NativeExecutor(pte, flags=CHECKED)
    torch.testing.assert_close(
        executor.run("forward", inputs), model(*inputs), rtol=1e-4, atol=1e-5
    )
    return set(pte.kernels)


def writes(in_place):
    class Writes(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(4, 3))

        def forward(self, x, row):
            self.cache[row] = x
            return self.cache * 2

    model, calls = Writes(), [(torch.randn(1, 3), torch.tensor([row])) for row in (2, 0)]
    config = ExecutorchBackendConfig(
        passes=[InitializedMutableBufferPass(["cache"])], run_reinplace_pass=in_place
    )
    pte = Pte(to_edge(torch.export.export(model, calls[0])).to_executorch(config).buffer)
    executor = NativeExecutor(pte, flags=CHECKED)
    for inputs in calls:
        assert torch.equal(executor.run("forward", inputs)[0], model(*inputs))
    with pytest.raises(ExecutionError, match="an index is out of range"):
        executor.run("forward", (calls[0][0], torch.tensor([4])))
    return set(pte.kernels)


def loop():
    """ExecuTorch's emitter reads the count of rows while it runs, so this program is ours."""
    model, inputs = Lambda(lambda x: map_rows(torch.neg, x)), (torch.arange(120).reshape(40, 3),)
    pte = Pte(lowerdeck.lower(model, inputs, "cortex-m-int8", calibration=[inputs]).buffer)
    assert torch.equal(NativeExecutor(pte, flags=CHECKED).run("forward", inputs)[0], -inputs[0])
    return set(pte.kernels)


def test_every_kernel():
    covered = writes(True).union(
        loop(), writes(False), *(checked(group, seed) for group in GROUPS for seed in range(2))
    )
    assert set(LIBRARY.kernels) - covered == set()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2, 22))
@pytest.mark.parametrize("group", GROUPS)
def test_more_shapes(group, seed):
    checked(group, seed)
