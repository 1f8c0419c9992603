"""A small image classifier that needs no download. `scripts/demo` lowers it."""

import torch
from torch import Tensor, nn


def classifier() -> tuple[nn.Module, tuple[Tensor]]:
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [
            nn.Conv2d(inputs, outputs, 3, 2, 1),
            nn.BatchNorm2d(outputs, momentum=None),
            nn.ReLU(),
        ]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    model(torch.randn(8, 3, 64, 64))  # gives the batch norms real statistics
    return model.eval(), (torch.randn(1, 3, 64, 64),)
