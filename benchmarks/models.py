"""The five benchmark models, with seeded weights and inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torchvision
from torch import nn

CALIBRATION_BATCHES = 4
HELD_OUT_BATCHES = 4
Inputs = tuple[torch.Tensor]


def ds_cnn(channels: int = 64, blocks: int = 4, classes: int = 12) -> nn.Module:
    def unit(
        inputs: int, kernel: tuple[int, int], stride: int, padding: tuple[int, int], groups: int = 1
    ) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, channels, kernel, stride, padding, groups=groups)
        return [conv, nn.BatchNorm2d(channels), nn.ReLU()]

    layers = unit(1, (10, 4), 2, (5, 1))
    for _ in range(blocks):
        layers += unit(channels, (3, 3), 1, (1, 1), channels) + unit(channels, (1, 1), 1, (0, 0))
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    )


def encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    # The layers start as copies of one, and equal weights would be stored only once.
    for parameter in model.parameters():
        if parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)
    return model


_IMAGE = (1, 3, 224, 224)
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "mobilenet_v2": (torchvision.models.mobilenet_v2, _IMAGE),
    "mobilenet_v3_small": (torchvision.models.mobilenet_v3_small, _IMAGE),
    "resnet18": (torchvision.models.resnet18, _IMAGE),
    "ds_cnn": (ds_cnn, (1, 1, 49, 10)),
    "encoder": (encoder, (1, 64, 128)),
}


@dataclass
class Workload:
    model: nn.Module
    example: Inputs
    calibration: list[Inputs]
    held_out: list[Inputs]


def with_statistics(model: nn.Module, sample_shape: tuple[int, ...]) -> nn.Module:
    """With default batch-norm statistics the output is almost zero, and any comparison passes."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(8, *sample_shape))
    return model.eval()


def workload(name: str) -> Workload:
    build, shape = MODELS[name]
    torch.manual_seed(0)
    model = with_statistics(build(), shape[1:])
    batches = [(torch.randn(shape),) for _ in range(1 + CALIBRATION_BATCHES + HELD_OUT_BATCHES)]
    return Workload(model, batches[0], batches[1:-HELD_OUT_BATCHES], batches[-HELD_OUT_BATCHES:])
