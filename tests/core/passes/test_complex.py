"""Complex values are carried as pairs of reals."""

import pytest
import torch
from torch import fft

import lowerdeck
from lowerdeck import UnsupportedError
from lowerdeck.suite.cases.tools import Lambda
from toolkit import assert_matches, lowered_and_verified, target_or_skip

TURN = torch.polar(torch.ones(6, 16), torch.arange(96.0).reshape(6, 16))
WINDOW = torch.hann_window(12)


def round_trip(x, **options):
    spectrum = torch.stft(x, 16, 4, 12, WINDOW, return_complex=True, **options)
    return torch.istft(spectrum * 2, 16, 4, 12, WINDOW, length=30, **options)


DELEGATED = {
    "round trip": lambda x: fft.irfft(fft.rfft(x) * 2),
    "odd": lambda x: fft.irfft(fft.rfft(x, 21, norm="ortho"), 21, norm="forward"),
    "power": lambda x: fft.rfft(x, dim=0).abs().square(),
    "two axes": lambda x: fft.irfft2(fft.rfft2(x)[:, :16] * TURN),
    "complex transform": lambda x: fft.ifft(fft.fft(x) / (fft.fft(x.flip(0)) + 20)).real,
    "correlation": lambda x: fft.irfft(fft.rfft(x) * fft.rfft(x.flip(0)).conj()),
    "long": lambda x: fft.irfft(fft.rfft(x, 1200)[:, :500], 1200),
    "rotary": lambda x: torch.view_as_real(torch.view_as_complex(x.reshape(6, 16, 2)) * TURN),
    "product": lambda x: (torch.complex(x, x.tanh())[:, :6] @ TURN).exp().imag,
    "spectrogram": lambda x: torch.stft(x, 16, 4, 12, WINDOW, return_complex=True).abs(),
    "short-time round trip": round_trip,
    "normalized round trip": lambda x: round_trip(x, normalized=True),
}


@pytest.mark.parametrize("name", DELEGATED)
def test_no_complex_value_is_left(name):
    lowered = lowered_and_verified(DELEGATED[name], torch.randn(6, 32))
    assert not any("fft" in kernel or "as_real" in kernel for kernel in lowered.report.kernels)
    assert lowered.report.verification[0].outputs[0].snr_db > 100


@pytest.mark.parametrize("target", ["xnnpack-int8", "coreml-fp16", "ethos-u85", "qnn-8a8w"])
def test_round_trip_runs_on_the_target_in_a_wide_format(target):
    x = torch.randn(6, 32)
    lowered = lowered_and_verified(DELEGATED["round trip"], x, target=target_or_skip(target))
    assert not lowered.report.fallbacks
    assert_matches(lowered.run(x), x * 2, db=40)


@pytest.mark.parametrize(
    "function",
    [lambda z: z * z.conj() + 1j, lambda z: fft.fft(z).angle(), lambda z: fft.rfft(z.real) * 2],
)
def test_complex_inputs_and_outputs(function):
    lowered_and_verified(function, torch.randn(3, 8, dtype=torch.complex64))


def test_complex_op_that_the_host_cannot_run_is_refused_when_lowering():
    with pytest.raises(UnsupportedError, match=r"aten\.sin"):
        lowerdeck.lower(
            Lambda(lambda x: fft.rfft(x).sin().real),
            (torch.randn(2, 8),),
            target_or_skip("coreml-fp32"),
        )
