"""The model that the stored build and precision file are for."""

import torch
from torch import nn


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, left, right):
        return self.second(self.first(left - right).tanh())


def model():
    torch.manual_seed(0)
    return Difference().eval(), (torch.randn(3, 4), torch.randn(3, 4))
