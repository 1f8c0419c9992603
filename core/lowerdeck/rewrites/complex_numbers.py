"""Puts a complex value together on a host whose only kernel that makes one is the real FFT."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lowerdeck.ir.nodes import aten
from lowerdeck.ir.tracer import emit
from lowerdeck.rewrites.table import REWRITES


@REWRITES.add(aten.complex.default, fragile=True)
def complex_by_transform(real: Tensor, imag: Tensor) -> Tensor:
    """The second bin of the transform of [a, -b, 0, 0] is exactly a + bi."""
    signal = F.pad(torch.stack(torch.broadcast_tensors(real, -imag), -1), (0, 2))
    return emit(aten._fft_r2c.default, signal, [signal.ndim - 1], 0, True).select(-1, 1)
