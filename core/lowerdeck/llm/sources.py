"""Makes the input of an encoder-decoder from a text or a recording."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from lowerdeck.errors import InputError
from lowerdeck.execute import media_files
from lowerdeck.execute.data_files import files_in
from lowerdeck.hub.checkpoints import loading
from lowerdeck.llm.own_text import OPENINGS
from lowerdeck.util import files


def load_listener(name: str, revision: str | None = None) -> Any:
    """The feature extractor of a model for speech."""
    with loading(name):
        return transformers.AutoFeatureExtractor.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )


def heard(listener: Any, path: Path) -> Tensor:
    if path.suffix.lower() not in media_files.SOUNDS:
        raise InputError(f"{path} is not a WAV file")
    samples = media_files.mono(*media_files.read(path), listener.sampling_rate)  # type: ignore[call-arg]
    if len(samples) > (most := getattr(listener, "n_samples", len(samples))):
        raise InputError(
            f"{path} is longer than the {most / listener.sampling_rate:g} s that the model hears"
        )
    return _features(listener, samples)


def sounds_to_lower_with(listener: Any, paths: Sequence[Path]) -> list[Tensor]:
    found = [
        x
        for path in paths
        for x in files_in(path)
        if x == path or x.suffix.lower() in media_files.SOUNDS
    ]
    noise = torch.randn(listener.sampling_rate, generator=torch.Generator().manual_seed(0)) / 100
    return [heard(listener, path) for path in found] or [_features(listener, noise.numpy())]


def texts_to_lower_with(tokenizer: Any, paths: Sequence[Path], most: int) -> list[Tensor]:
    """One for each line."""
    lines = [line for path in paths for line in files.read_text(path).splitlines() if line.strip()]
    return [torch.tensor([tokenizer.encode(line)[:most]]) for line in lines or OPENINGS]


def _features(listener: Any, samples: Any) -> Tensor:
    made = listener(samples, sampling_rate=listener.sampling_rate, return_tensors="pt")
    return made[listener.model_input_names[0]]
