"""Short-time Fourier transforms, as convolutions or as transforms of frames."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.forms.table import form
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.tracer import is_constant

# A transform of up to this many points is one matrix. A longer one is cheaper in two steps.
LONGEST_MATRIX = 1024


def _whole_window(window: Tensor | None, length: int | None, points: int) -> Tensor:
    window = torch.ones(length or points) if window is None else window
    before = (points - window.shape[0]) // 2
    return F.pad(window, (before, points - window.shape[0] - before))


@form(aten.stft.default)
def stft(x: Tensor, points: int, hop: int | None, length: int | None, *options: Any) -> Tensor:
    window, normalized, onesided, as_complex, aligned = options
    require(not aligned, "its frames are aligned to the window")
    hop, window = hop or points // 4, _whole_window(window, length, points)
    is_real = not (x.is_complex() or window.is_complex())
    transform = torch.fft.rfft if is_real and onesided is not False else torch.fft.fft
    norm = "ortho" if normalized else None
    if is_real and is_constant(window) and points <= LONGEST_MATRIX:
        basis = transform(window.double().diag(), norm=norm).t()[:, None]
        parts = (
            F.conv1d(x.unsqueeze(-2), p.to(x.dtype), stride=hop) for p in (basis.real, basis.imag)
        )
        spectrum = torch.complex(*parts)
    else:
        spectrum = transform(x.unfold(-1, points, hop) * window, norm=norm).transpose(-1, -2)
    return spectrum if as_complex or not is_real else torch.view_as_real(spectrum)


@form(aten.istft.default)
def istft(
    spectrum: Tensor, points: int, hop: int | None, length: int | None, *options: Any
) -> Tensor:
    window, centered, normalized, _, samples, as_complex = options
    require(not as_complex, "its signal is complex")
    hop, window = hop or points // 4, _whole_window(window, length, points)
    bins = spectrum.narrow(-2, 0, points // 2 + 1).transpose(-1, -2)
    frames = torch.fft.irfft(bins, points, norm="ortho" if normalized else None) * window
    signal = _overlapped(frames, hop)
    weight = _overlapped((window * window).expand(frames.shape[-2], points), hop)
    start, total = points // 2 * centered, points + hop * (frames.shape[-2] - 1)
    end = total - start if samples is None else min(start + samples, total)
    signal = signal[..., start:end] / weight[start:end]
    return signal if samples is None else F.pad(signal, (0, start + samples - end))


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """Adds up frames that start `hop` apart, a hop's worth of each at a time."""
    count = math.ceil(frames.shape[-1] / hop)
    first, *others = (
        F.pad(piece, (0, hop - piece.shape[-1], at, count - 1 - at))
        for at, piece in enumerate(frames.split(hop, -1))
    )
    return sum(others, first).flatten(-2)
