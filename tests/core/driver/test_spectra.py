"""A log-mel front end on a quantized target keeps the quiet parts of a sound."""

import math

import pytest
import torch
from torch import nn

from lowerdeck.suite.cases.tools import Lambda
from toolkit import assert_matches, host_ops, lowered_and_verified, target_or_skip

WINDOW = torch.hann_window(128)
BANDS = (1 - (torch.arange(65) - torch.linspace(2, 60, 12)[:, None]).abs() / 5).clamp(min=0)


def voice(seed):
    """Syllables whose harmonics fall by 12 dB an octave, over a hiss 60 dB below them."""
    dice, time = torch.Generator().manual_seed(seed), torch.arange(4000) / 8000
    pitch, start = torch.rand(2, generator=dice)
    harmonics = torch.arange(1, 16)[:, None]
    tone = (torch.sin(2 * math.pi * (100 + 120 * pitch) * harmonics * time) / harmonics**2).sum(0)
    loudness = torch.sin(2 * math.pi * (2 * time + start)).clamp(min=0) ** 2
    return (0.4 * tone * loudness + 3e-4 * torch.randn(4000, generator=dice))[None]


def log_of_power(audio):
    power = torch.stft(audio, 128, 80, window=WINDOW, return_complex=True).abs() ** 2
    return (BANDS @ power + 1e-6).log()


def log_of_magnitude(audio):
    frames = (audio[:, 1:] - 0.5 * audio[:, :-1]).unfold(1, 128, 80) * WINDOW
    return (torch.fft.rfft(frames).abs() @ BANDS.t()).clamp(min=1e-5).log10().mT


def spotter(front_end, target, sounds):
    torch.manual_seed(0)
    model = Lambda(lambda audio, conv: conv(front_end(audio)), conv=nn.Conv1d(12, 8, 3))
    calibration = [(each,) for each in sounds]
    lowered = lowered_and_verified(
        model, sounds[0], target=target_or_skip(target), calibration=calibration
    )
    assert_matches(lowered.run(sounds[0]), model(sounds[0]), db=30)
    return lowered


@pytest.mark.parametrize("front_end", [log_of_power, log_of_magnitude])
@pytest.mark.parametrize("target", ["ethos-u55", "qnn-8a8w", "cadence-int8"])
def test_voice_keeps_its_range(front_end, target):
    lowered = spotter(front_end, target, list(map(voice, range(4))))
    assert target == "cadence-int8" or "fft_rfft" not in host_ops(lowered)
    assert not any("conv" in kernel and "aten" in kernel for kernel in lowered.report.kernels)


def test_sound_of_little_range_stays_in_one_partition():
    lowered = spotter(log_of_power, "ethos-u55", list(torch.randn(4, 1, 4000)))
    assert len(lowered.report.partitions) == 1
