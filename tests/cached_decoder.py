"""A small language model with a static cache, written the way that such models usually are."""

import torch
import torch.nn.functional as F
from torch import nn

CONTEXT, WORDS = 96, 50
_WIDTH, _HEADS, _KEY_HEADS, _HEAD = 32, 4, 2, 8


def _norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


def _turned(x, angles):
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.out = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.k, self.v = (nn.Linear(_WIDTH, _KEY_HEADS * _HEAD) for _ in range(2))
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, _KEY_HEADS, CONTEXT, _HEAD))

    def forward(self, x, positions, angles, mask):
        q, k, v = (
            layer(_norm(x)).unflatten(2, (-1, _HEAD)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        self.keys.index_copy_(2, positions, _turned(k, angles))
        self.values[:, :, positions] = v
        y = F.scaled_dot_product_attention(
            _turned(q, angles), self.keys, self.values, mask, enable_gqa=True
        )
        return x + self.out(y.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, _WIDTH), nn.Linear(_WIDTH, WORDS)
        self.blocks = nn.ModuleList(_Block() for _ in range(2))
        self.register_buffer("rates", 100 ** -torch.linspace(0, 1, _HEAD // 2))

    def forward(self, tokens, start):
        positions = start + torch.arange(tokens.shape[1])
        angles = torch.outer(positions.float(), self.rates).repeat(1, 2)
        mask = torch.arange(CONTEXT) <= positions[:, None]
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, positions, angles, mask)
        return self.head(_norm(x))


def step(start, count=1):
    return torch.randint(WORDS, (1, count)), torch.tensor([start])
