"""Trains a small CNN on scikit-learn's digits, lowers it to int8, and compares accuracy.

python examples/digits.py [TARGET]

The data is the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import sys
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import lowerdeck

_HELD_OUT = 500


def split() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Training images and labels, then held-out ones."""
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    labels = torch.tensor(digits.target)[order]
    return images[_HELD_OUT:], labels[_HELD_OUT:], images[:_HELD_OUT], labels[:_HELD_OUT]


def trained() -> tuple[nn.Module, tuple[Tensor]]:
    torch.manual_seed(0)
    images, labels, _, _ = split()
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(128, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(8):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model.eval(), (images[:1].clone(),)


def accuracies(target: str, recover: bool | None = None) -> tuple[float, float]:
    """Held-out accuracy in percent, in PyTorch and as lowered."""
    model, example = trained()
    images, _, held_out, labels = split()
    batches = [(x,) for x in images[:128].split(1)]
    lowered = lowerdeck.lower(model, example, target, calibration=batches, recover=recover)

    def accuracy(classify: Callable[[Tensor], Tensor]) -> float:
        guesses = torch.cat([classify(image).argmax(1) for image in held_out.split(1)])
        return 100 * (guesses == labels).float().mean().item()

    return accuracy(model), accuracy(lambda image: lowered.run(image)[0])


if __name__ == "__main__":
    chosen = sys.argv[1] if len(sys.argv) > 1 else "xnnpack-int8"
    in_float, as_lowered = accuracies(chosen)
    print(f"held-out accuracy: {in_float:.1f}% in PyTorch, {as_lowered:.1f}% on {chosen}")
