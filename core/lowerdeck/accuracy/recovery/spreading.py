"""Makes the rotation that spreads a stream's large values most evenly over its channels."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize


def spreading(largest: Tensor) -> Tensor:
    """An orthogonal matrix that keeps the all-ones direction, to multiply rows like these by.

    It is a Hartley transform with random signs, which has no large entry at any width. Then the
    direction that the largest rows share is made flat, since it sets the range for all others.
    """
    width = largest.shape[1]
    steps = torch.arange(width, dtype=torch.float64)
    angles = torch.outer(steps, steps) * (2 * math.pi / width)
    signs = torch.randint(2, (width, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    matrix = signs * (angles.cos() + angles.sin()) / math.sqrt(width)
    matrix = _reflected(matrix, matrix.sum(0), torch.ones_like(steps))
    rows = largest.double() @ matrix
    _, sizes, directions = torch.linalg.svd(rows - rows.mean(1, keepdim=True), full_matrices=False)
    # As many entries are to be positive as negative, so that the sum stays zero.
    flat = (directions[0].argsort().argsort() - (width - 1) / 2).sign().double()
    return (_reflected(matrix, directions[0], flat) if sizes[0] > 1e-9 else matrix).float()


def _reflected(matrix: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """The matrix, followed by the reflection that takes one direction to another."""
    normal = normalize(normalize(start, dim=0) - normalize(end, dim=0), dim=0, eps=1e-6)
    return matrix - 2 * torch.outer(matrix @ normal, normal)
