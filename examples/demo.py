"""A small image classifier that needs no download. `scripts/demo` lowers it.

`python examples/demo.py` writes photographs.npy, which the manual's commands calibrate on.
"""

import numpy as np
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


def photographs(count: int = 16) -> list[tuple[Tensor]]:
    """Inputs for the classifier: normalized crops of scikit-learn's two sample photographs."""
    from sklearn.datasets import load_sample_images

    images = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 64 - 2
    crops = images.unfold(2, 64, 64).unfold(3, 64, 64).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    order = torch.randperm(len(crops), generator=torch.Generator().manual_seed(0))
    return [(crop[None].contiguous(),) for crop in crops[order[:count]]]


def save_photographs() -> None:
    np.save("photographs.npy", torch.cat([x for (x,) in photographs()]).numpy())


if __name__ == "__main__":
    save_photographs()
