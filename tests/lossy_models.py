"""Small models that plain quantization hurts, each in the way that some trained ones are hurt."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 64


class _Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.second = norm(WIDTH), norm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        h = self.first(x)
        heads = (f(h).unflatten(-1, (2, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        x = x + self.o(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class SpelledNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Transformer(nn.Module):
    """One channel of its stream is `outlier` times the rest, and the gains make up for that."""

    def __init__(self, norm=nn.LayerNorm, outlier=60.0, key_offset=0.0):
        super().__init__()
        self.embed, self.block = nn.Linear(8, WIDTH), _Block(norm)
        self.last, self.head = norm(WIDTH), nn.Linear(WIDTH, 10)
        self.position = nn.Parameter(0.1 * torch.randn(WIDTH))
        self.embed.weight.data[3] *= 1 + outlier
        self.block.k.bias.data.normal_(0, 1).mul_(key_offset)
        for each in (self.block.first, self.block.second, self.last):
            each.weight.data.uniform_(0.5, 1.5).mul_(1 + outlier / 8)[3] = 0.1

    def forward(self, x):
        return self.head(self.last(self.block(self.embed(x) + self.position)))


class Uneven(nn.Module):
    """Its channels differ a hundredfold in size, as they do once batch norms are folded."""

    def __init__(self):
        super().__init__()
        self.first, self.skip = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(3, 8, 1)
        self.depthwise, self.head = nn.Conv2d(8, 8, 3, groups=8), nn.Linear(8 * 9, 10)
        sizes = torch.logspace(-1, 1, 8)
        for layer in (self.first, self.skip):
            layer.weight.data *= sizes[:, None, None, None]
            layer.bias.data *= sizes
        self.depthwise.bias.data *= sizes
        self.head.weight.data /= sizes.repeat_interleave(9)

    def forward(self, x):
        x = self.depthwise((self.first(x) + self.skip(x)).relu()).relu()
        return self.head(F.max_pool2d(x, 2).flatten(1))


def batches(*shape, count=8):
    return [(torch.randn(shape),) for _ in range(count)]


def correlated(rows, width, count=8):
    """Most of their power lies in four directions, as in real activations."""
    mixing = torch.randn(4, width, generator=torch.Generator().manual_seed(0))
    return [(torch.randn(rows, 4) @ mixing + 0.1 * torch.randn(rows, width),) for _ in range(count)]
