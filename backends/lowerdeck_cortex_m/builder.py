"""Records `cortex_m::` kernel calls, with the scratch memory that CMSIS-NN asks for."""

from collections.abc import Sequence
from typing import Any

import executorch.backends.cortex_m.ops.operators  # noqa: F401  (the op schemas)
import numpy as np
import torch
from executorch.backends.cortex_m.library import cmsis_nn
from executorch.backends.cortex_m.target_config import CortexMTargetConfig
from numpy.typing import ArrayLike
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.ir.axes import joined_for_permute
from lowerdeck.kernel_calls import KernelCalls, call, fixed_points, reshaped
from lowerdeck_cortex_m import NAMESPACE, Cpu

cortex_m = torch.ops.cortex_m
Ints = Sequence[int]


class Builder(KernelCalls):
    def __init__(self, cpu: Cpu, converts_floats: bool) -> None:
        super().__init__(NAMESPACE)
        self.converts_floats = converts_floats
        self._instruction_set = CortexMTargetConfig.from_target_string(cpu).backend

    def scratch_for(self, layer: str, **sizes: Any) -> Tensor:
        return self.scratch(self._scratch_bytes(layer, **sizes))

    def window_scratch(
        self, x: Ints, weight: Ints, out: Ints, options: Sequence[Ints], is_depthwise: bool
    ) -> int:
        """The bytes for a convolution. `options` are its stride, its padding and its dilation."""
        shapes = zip(("input", "filter", "output"), (x, weight, out), strict=True)
        sizes = {f"{name}_nhwc": list(shape) for name, shape in shapes}
        named = zip(("stride", "padding", "dilation"), options, strict=True)
        sizes |= {f"{name}_hw": list(each[:2]) for name, each in named}
        if is_depthwise:
            return self._scratch_bytes("depthwise_conv_wrapper", **sizes, ch_mult=out[3] // x[3])
        return self._scratch_bytes("convolve_wrapper", **sizes)

    def _scratch_bytes(self, layer: str, **sizes: Any) -> int:
        """The stock kernels insist on the size that CMSIS-NN's own function gives."""
        size_of = getattr(cmsis_nn, f"{layer}_buffer_size")
        return size_of(self._instruction_set, cmsis_nn.DataType.A8W8, **sizes)


def factor(scale: ArrayLike, largest_sum: ArrayLike) -> list[Any]:
    """A multiplier and a shift, or a list of each for the scales of several channels.

    CMSIS-NN shifts a sum to the left first, and lets it overflow.
    """
    multiplier, shift = fixed_points(np.abs(scale))
    fits = np.all(np.asarray(largest_sum) * 2.0 ** np.maximum(shift, 0) < 2**31)
    require(bool(fits), "its scaled sums could overflow 32 bits")
    return np.where(shift < -31, 0, [np.sign(scale) * multiplier, shift]).astype(int).tolist()


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    shape = [x.shape[axis] for axis in order]
    sizes, joined = joined_for_permute(x.shape, order)
    if len(sizes) < 2:
        return reshaped(x, shape)
    if len(sizes) > 4:
        return x.permute(*order)
    # On two axes, CMSIS-NN keeps its offsets in 16 bits. On three it does not.
    if len(sizes) == 2 and max(sizes) > 2**13:
        sizes, joined = [1, *sizes], [0, 2, 1]
    turned = [sizes[axis] for axis in joined]
    return reshaped(call(cortex_m.transpose.default, turned, reshaped(x, sizes), joined), shape)


def padded(x: Tensor, amounts: Sequence[tuple[int, int]], value: int) -> Tensor:
    """`amounts` are those before and after each axis."""
    shape = [size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True)]
    axes = [axis for axis, pair in enumerate(amounts) if any(pair)]
    if axes and is_padded_as_stored(x.shape):
        before, after = ([0] * (4 - x.ndim) + list(side) for side in zip(*amounts, strict=True))
        return call(cortex_m.pad.default, shape, x, before, after, value)
    if axes and x.ndim - axes[0] <= 2:
        flat = reshaped(x, [x.shape[:-2].numel(), *x.shape[-2:]])
        return reshaped(padded(flat, [(0, 0), *amounts[-2:]], value), shape)
    for axis in axes:
        rows = reshaped(x, [x.shape[:axis].numel(), x.shape[axis], x.shape[axis + 1 :].numel()])
        grown = padded(rows, [(0, 0), amounts[axis], (0, 0)], value)
        x = reshaped(grown, [*shape[: axis + 1], *x.shape[axis + 1 :]])
    return x


def is_padded_as_stored(shape: Ints) -> bool:
    """The kernel takes a tensor of rank 4 for channels-last if its shape would allow that."""
    return len(shape) < 4 or (len(shape) == 4 and shape[1] > 1 and tuple(shape[2:]) != (1, 1))
