"""Pretrained models on real data. Each function can be given to `lowerdeck lower`:

    lowerdeck lower examples/pretrained.py:resnet18 --target xnnpack-fp32 -o resnet18.pte

They need the `examples` extra, and download their weights from the Hugging Face Hub. The
photographs are the samples that ship with scikit-image and scikit-learn.
"""

import torch
from torch import Tensor, nn

SENTENCES = (
    "The ferry leaves the harbour at seven, whatever the weather.",
    "A quantized model trades a little accuracy for a lot of speed.",
    "She planted tomatoes and basil along the south wall.",
    "Nobody expected the goalkeeper to score.",
)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # each channel's mean and deviation


def pixels() -> dict[str, Tensor]:
    """The photographs whole, from 0 to 1."""
    from skimage import data
    from sklearn.datasets import load_sample_image
    from torchvision.transforms import functional

    arrays = {name: getattr(data, name)() for name in ("chelsea", "coffee", "astronaut", "rocket")}
    arrays |= {name: load_sample_image(f"{name}.jpg") for name in ("china", "flower")}
    arrays |= {
        "motorcycle": data.stereo_motorcycle()[0],
        "camera": data.camera()[..., None].repeat(3, 2),
    }
    return {name: functional.to_tensor(array.copy()) for name, array in arrays.items()}


def photographs() -> dict[str, Tensor]:
    """Each as a normalized 1x3x224x224 batch."""
    from torchvision.transforms import functional

    batches = {}
    for name, image in pixels().items():
        image = functional.center_crop(functional.resize(image, [256]), [224, 224])
        batches[name] = functional.normalize(image, *IMAGENET)[None].contiguous()
    return batches


def resnet18() -> tuple[nn.Module, tuple[Tensor]]:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), (
        photographs()["chelsea"],
    )


class SentenceEmbedder(nn.Module):
    """The encoder, and the mean over real tokens that makes one vector of a sentence."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        weights = attention_mask[..., None].to(tokens.dtype)
        return (tokens * weights).sum(1) / weights.sum(1)


_MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def tokenized(sentence: str, length: int = 32) -> tuple[Tensor, Tensor]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(_MINILM)
    tokens = tokenizer(
        sentence, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
    )
    return tokens["input_ids"], tokens["attention_mask"]


def minilm() -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    from transformers import AutoModel

    return SentenceEmbedder(AutoModel.from_pretrained(_MINILM)).eval(), tokenized(SENTENCES[0])


class NextToken(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.model(input_ids, use_cache=False).logits


def distilgpt2() -> tuple[nn.Module, tuple[Tensor], dict[str, object]]:
    """Takes from 2 to 128 tokens."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    ids = AutoTokenizer.from_pretrained(name)(" ".join(SENTENCES), return_tensors="pt")["input_ids"]
    shapes: dict[str, object] = {"input_ids": {1: torch.export.Dim("tokens", min=2, max=128)}}
    return NextToken(AutoModelForCausalLM.from_pretrained(name)).eval(), (ids,), shapes
