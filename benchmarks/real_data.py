"""Pretrained models with real samples: 16 to calibrate on, and others from different sources."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from examples import pretrained

Batches = list[tuple[Tensor, ...]]
_CALIBRATION = 16


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    calibration: Batches
    unseen: Batches


class _Field(nn.Module):
    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name

    def forward(self, *inputs: Tensor) -> Tensor:
        return getattr(self.model(*inputs), self.name)


def _crops(size: int, mean: Any, std: Any) -> tuple[Batches, Batches]:
    """Four crops each of four photographs, and eight each of four others."""
    from torchvision.transforms import RandomResizedCrop, functional

    cut, images = RandomResizedCrop(size, scale=(0.4, 1.0)), list(pretrained.pixels().values())

    def crops(some: list[Tensor], count: int) -> Batches:
        each = (cut(image) for image in some for _ in range(count))
        return [(functional.normalize(x, mean, std)[None].contiguous(),) for x in each]

    with torch.random.fork_rng():
        torch.manual_seed(0)
        return crops(images[1::2], _CALIBRATION // 4), crops(images[::2], 8)


def _passages(name: str, length: int) -> tuple[Batches, Batches]:
    """The start of each of the long topics in Python's own help."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    tokenizer, texts = AutoTokenizer.from_pretrained(name), sorted(set(topics.values()))
    random.Random(0).shuffle(texts)
    tokens = (tokenizer(" ".join(x.split())[:4000], return_tensors="pt").input_ids for x in texts)
    found = [(ids[:, :length],) for ids in tokens if ids.shape[1] >= length]
    return found[:_CALIBRATION], found[_CALIBRATION : 2 * _CALIBRATION]


def _hub(kind: str, name: str, output: str) -> nn.Module:
    import transformers

    return _Field(getattr(transformers, kind).from_pretrained(name), output).eval()


def _vit() -> Subject:
    model = _hub("AutoModelForImageClassification", "google/vit-base-patch16-224", "logits")
    return Subject(model, *_crops(224, 0.5, 0.5))


def _dinov2() -> Subject:
    model = _hub("AutoModel", "facebook/dinov2-small", "last_hidden_state")
    return Subject(model, *_crops(112, *pretrained.IMAGENET))


def _resnet18() -> Subject:
    return Subject(pretrained.resnet18()[0], *_crops(224, *pretrained.IMAGENET))


def _minilm() -> Subject:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return Subject(_hub("AutoModel", name, "last_hidden_state"), *_passages(name, 64))


def _distilbert() -> Subject:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return Subject(_hub("AutoModelForSequenceClassification", name, "logits"), *_passages(name, 64))


def _causal(name: str) -> Subject:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return Subject(pretrained.NextToken(model).eval(), *_passages(name, 256))


SUBJECTS: dict[str, Callable[[], Subject]] = {
    "vit": _vit,
    "dinov2": _dinov2,
    "resnet18": _resnet18,
    "minilm": _minilm,
    "distilbert": _distilbert,
    "smollm2": lambda: _causal("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "distilgpt2": lambda: _causal("distilbert/distilgpt2"),
}
