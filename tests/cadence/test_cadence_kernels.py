"""Our int8 C kernels against the wheel's `ref_implementations`, under the sanitizers."""

import random

import executorch.backends.cadence.aot.ref_implementations  # noqa: F401
import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge

from lowerdeck.kernel_calls import fixed_point
from lowerdeck.pte import Pte
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck_cadence.builder import cadence
from lowerdeck_cadence.runner.kernels import KERNELS
from lowerdeck_runners.baremetal.native import CHECKED, NativeExecutor

TYPED = "asym8sxasym8s_asym8s"


def layers(seed, sign):
    """The oracle negates some multipliers. So does Cadence's C++, where 1 << 31 is negative too."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, height, width, channels = rng.randint(1, 2), *(rng.randint(5, 9) for _ in range(3))
    a, b, c = (rng.randint(-20, 20) for _ in range(3))
    window = [[rng.randint(low, 2) for _ in range(2)] for low in (1, 0, 1)]
    multiplier, shift = fixed_point(rng.uniform(0.001, 0.003))
    rescale, scale = (sign * multiplier, shift), rng.uniform(0.01, 0.03)

    def noise(*shape):
        return torch.randint(-128, 128, shape, dtype=torch.int8)

    parts = {
        "dense": noise(4, 3, 2, channels),
        "depthwise": noise(3, 2, channels),
        "matrix": noise(4, channels),
        "bias": torch.randint(-3000, 3000, [channels], dtype=torch.int32),
        "gain": torch.randn(channels),
    }

    def forward(x, y, real, dense, depthwise, matrix, bias, gain):
        numbers, first = (
            (a, 0, scale * 1e-3, scale, c, *rescale),
            x.permute(0, 3, 1, 2).contiguous(),
        )
        grid, sizes = (scale, a, -128, 127, torch.int8), ([3, 2], window[0], [1, 0], [1, 1], False)
        operands = (x, scale, a, y[:, :1], 0.02, b, 0.04, c)
        nchw = dense.permute(0, 3, 1, 2).contiguous()
        return (
            cadence.quantize_per_tensor(real, *grid),
            cadence.dequantize_per_tensor(x, *grid),
            getattr(cadence, f"quantized_add_{TYPED}").per_tensor(*operands),
            cadence.quantized_mul.per_tensor(*operands),
            cadence.quantized_relu_asym8s_asym8s.per_tensor(x, a, c, rescale[0], 0),
            cadence.quantized_conv2d_nhwc.per_tensor(x, dense, bias[:4], *window, 1, *numbers),
            cadence.quantized_conv2d_nhwc.per_tensor(
                x, depthwise, bias, *window, channels, *numbers
            ),
            cadence.quantized_conv2d_nchw.per_tensor(first, nchw, bias[:4], *window, 1, *numbers),
            getattr(cadence, f"quantized_linear_{TYPED}").per_tensor(
                x, matrix, bias[:4], a, 0, *rescale, c, None
            ),
            getattr(cadence, f"quantized_matmul_{TYPED}")(x, a, y, b, None, *rescale, c, True),
            cadence.quantized_max_pool2d_nhwc(x, *sizes),
            cadence.quantized_max_pool2d_nchw(first, *sizes),
            cadence.quantized_layer_norm.per_tensor(
                x, scale, a, [channels], gain, gain, 1e-5, 0.03, c
            ),
        )

    shape = (batch, height, width, channels)
    return Lambda(forward, **parts), (noise(*shape), noise(*shape), torch.randn(shape))


@pytest.mark.parametrize("seed", range(4))
def test_kernels_are_within_one_step_of_the_oracle(seed):
    model, inputs = layers(seed, 1)
    config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True)
    edge = to_edge(torch.export.export(model, inputs), compile_config=config)
    actual = NativeExecutor(Pte(edge.to_executorch().buffer), KERNELS, CHECKED).run(
        "forward", inputs
    )
    for index, (ours, theirs) in enumerate(zip(actual, layers(seed, -1)[0](*inputs), strict=True)):
        error = (ours.float() - theirs.float()).abs()
        assert ours.shape == theirs.shape and theirs.unique().numel() > 8, index
        assert error.max() <= 1 and error.mean() < 0.05, index
