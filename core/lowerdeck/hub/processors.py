"""A checkpoint's own way from a line of text, a picture or a sound to its inputs."""

import abc
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

from lowerdeck.errors import InputError
from lowerdeck.execute import media_files

Inputs = dict[str, Tensor]
_SENTENCE = "The lighthouse keeper climbed the stairs each evening at six, and wrote in the log."
_FIXED_TOKENS, _MOST_TOKENS = 128, 8192
_LEAST_SECONDS, _USUAL_SECONDS, _FIXED_SECONDS, _MOST_SECONDS = 0.1, 2, 10, 30
_SIDE, _WIDEST_ASPECT = 480, 8


class Processor(abc.ABC):
    """It is a `preprocess` function. `lengths` are the only ones that the program takes, if any."""

    kind: str
    axes: tuple[str, ...]  # the names of the `Dim`s
    lengths: Sequence[int] = ()

    def __call__(self, content: Any, *more: Any) -> Any:
        if not isinstance(content, str | Image.Image) and not more:
            return content  # A file of tensors has been through a processor.
        found = "sound" if more else "text" if isinstance(content, str) else "a picture"
        if found != self.kind:
            raise InputError(f"the model takes {self.kind}, not {found}")
        return self.inputs(content, *more)

    @abc.abstractmethod
    def inputs(self, *content: Any) -> Inputs: ...

    @abc.abstractmethod
    def example(self) -> Inputs: ...

    @abc.abstractmethod
    def extremes(self) -> list[Inputs]:
        """Inputs among which each axis has its least size and its greatest."""

    @abc.abstractmethod
    def fix_size(self) -> None:
        """From now on all inputs have one size, for a target that needs that."""

    def _length_for(self, length: int) -> int:
        return min((x for x in self.lengths if x >= length), default=max(self.lengths))


class Text(Processor):
    """A tab in a line parts two texts, such as a question and its passage."""

    kind, axes = "text", ("tokens",)

    def __init__(self, tokenizer: Any, takes: Collection[str], limits: Sequence[Any]) -> None:
        self._tokenizer, self._takes = tokenizer, takes
        self._most = min(x for x in (*limits, tokenizer.model_max_length, _MOST_TOKENS) if x)

    def inputs(self, *content: Any) -> Inputs:
        texts, most = content[0].split("\t", 1), max(self.lengths, default=self._most)
        made = self._tokenizer(*texts, truncation=True, max_length=most)
        if self.lengths:
            length = self._length_for(len(made["input_ids"]))
            made = self._tokenizer.pad(made, "max_length", length, return_attention_mask=True)
        return {name: torch.tensor([x]) for name, x in made.items() if name in self._takes}

    def example(self) -> Inputs:
        return self.inputs(_SENTENCE)

    def extremes(self) -> list[Inputs]:
        return [
            {name: x[:, :1].expand(1, n) for name, x in self.example().items()}
            for n in (1, self._most)
        ]

    def fix_size(self) -> None:
        self.lengths = [min(_FIXED_TOKENS, self._most)]


class Pictures(Processor):
    kind, axes = "a picture", ("height", "width")

    def __init__(self, transform: Any) -> None:
        self._transform = transform

    def inputs(self, *content: Any) -> Inputs:
        picture = content[0].convert("RGB")
        picture = picture.resize((max(picture.size),) * 2) if self.lengths else picture
        return {"pixel_values": self._transform(picture)}

    def example(self) -> Inputs:
        noise = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
        return self.inputs(Image.fromarray(noise).resize((_SIDE * 4 // 3, _SIDE)))

    def extremes(self) -> list[Inputs]:
        sides = (_SIDE * _WIDEST_ASPECT, _SIDE)
        return [self.inputs(Image.new("RGB", size)) for size in (sides, sides[::-1])]

    def fix_size(self) -> None:
        """A processor that keeps a picture's proportions gets square ones."""
        wide, tall = (each["pixel_values"].shape for each in self.extremes())
        self.lengths = [1] * (wide != tall)


class Sound(Processor):
    kind, axes = "sound", ("samples",)

    def __init__(self, extractor: Any) -> None:
        self._extractor, self._rate = extractor, extractor.sampling_rate

    def inputs(self, *content: Any) -> Inputs:
        samples = media_files.mono(content[0], content[1], self._rate)[: self._rate * _MOST_SECONDS]
        made = dict(self._extractor(samples, sampling_rate=self._rate, return_tensors="pt"))
        return {name: self._fitted(x) for name, x in made.items()} if self.lengths else made

    def example(self) -> Inputs:
        return self._noise(_USUAL_SECONDS)

    def extremes(self) -> list[Inputs]:
        return [self._noise(_LEAST_SECONDS), self._noise(_MOST_SECONDS)]

    def fix_size(self) -> None:
        self.lengths = [next(iter(self._noise(_FIXED_SECONDS).values())).shape[1]]

    def _fitted(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 0) * (x.ndim - 2) + (0, self._length_for(x.shape[1]) - x.shape[1]))

    def _noise(self, seconds: float) -> Inputs:
        dice = torch.Generator().manual_seed(0)
        return self.inputs(
            torch.randn(1, int(self._rate * seconds), generator=dice) / 8, self._rate
        )


def processor_of(
    name: str, revision: str | None, takes: Collection[str], limits: Sequence[Any]
) -> Processor:
    """`takes` names the model's arguments, and `limits` are any bounds on its tokens."""
    where: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    if "input_ids" in takes and "pixel_values" in takes:
        raise InputError("it takes text and pictures together: write a file.py for one of them")
    if "input_ids" in takes:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **where)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # The library has made one up.
            raise InputError("it has no tokenizer: save one beside the weights")
        return Text(tokenizer, takes, limits)
    if "pixel_values" in takes:
        own = transformers.AutoImageProcessor.from_pretrained(name, **where)
        return Pictures(lambda picture: own(picture, return_tensors="pt")["pixel_values"])
    return Sound(transformers.AutoFeatureExtractor.from_pretrained(name, **where))
