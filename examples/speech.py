"""From the samples of a recording to Whisper-tiny's encoding of it, all inside the .pte.

    python -m examples.speech RECORDING.wav

It needs the `examples` extra, and downloads its weights from the Hugging Face Hub.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from scipy.io import wavfile
from scipy.signal import resample_poly
from torch import Tensor, nn
from transformers import WhisperFeatureExtractor, WhisperModel

import lowerdeck
from lowerdeck.util.compare import snr_db

NAME, RATE = "openai/whisper-tiny", 16_000


class Listener(nn.Module):
    """Takes 30 seconds of samples. The log-mel front end is that of Whisper's `extractor`."""

    def __init__(self, extractor: Any, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.hop = encoder, extractor.hop_length
        self.window = nn.Buffer(torch.hann_window(extractor.n_fft))
        self.bands = nn.Buffer(torch.tensor(extractor.mel_filters.T.copy(), dtype=torch.float32))

    def forward(self, samples: Tensor) -> Tensor:
        spectrum = torch.stft(
            samples, len(self.window), self.hop, window=self.window, return_complex=True
        )
        levels = (self.bands @ spectrum[..., :-1].abs().square()).clamp(min=1e-10).log10()
        # Whatever is 80 dB below the loudest counts as silence.
        levels = levels.maximum(levels.amax((1, 2), keepdim=True) - 8)
        return self.encoder(levels / 4 + 1).last_hidden_state


def read_samples(path: str) -> Tensor:
    """From a WAV file of 16-bit samples, as one channel at Whisper's rate."""
    rate, samples = wavfile.read(path)
    mono = samples.reshape(len(samples), -1).mean(1) / 2**15
    return torch.from_numpy(resample_poly(mono, RATE, rate)).float()


@torch.no_grad()
def both_encodings(path: str) -> tuple[lowerdeck.Lowered, Tensor, Tensor]:
    """The program, its result, and that of the library's own front end and encoder."""
    extractor, samples = WhisperFeatureExtractor.from_pretrained(NAME), read_samples(path)
    encoder = WhisperModel.from_pretrained(NAME).encoder
    padded = F.pad(samples, (0, extractor.n_samples - len(samples)))[None]
    lowered = lowerdeck.lower(Listener(extractor, encoder).eval(), (padded,))
    lowered.verify(padded)
    features = extractor(samples.numpy(), sampling_rate=RATE, return_tensors="pt").input_features
    return lowered, lowered.run(padded)[0], encoder(features).last_hidden_state


if __name__ == "__main__":
    program, actual, expected = both_encodings(sys.argv[1])
    print(f"{program.report}\n{snr_db(actual, expected):.1f} dB from the library's own result")
