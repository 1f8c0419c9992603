"""Elementwise ops, reductions, data movement and indexing."""

import torch
import torch.nn.functional as F
from torch import nn

from lowerdeck.suite.cases.tools import Group, Lambda, booleans, integers, positive

CASES = Group("op")
case = CASES.function
IMAGE, ROWS = (2, 3, 6, 5), (4, 9)

for name in ("abs", "neg", "exp", "sin", "cos", "tanh", "sigmoid", "relu", "erf", "square"):
    case(name, getattr(torch, name), IMAGE)
for name in ("floor", "ceil", "round", "trunc"):
    case(name, getattr(torch, name), lambda: torch.randn(IMAGE) * 20)
for name in ("log", "log2", "log1p", "sqrt", "rsqrt", "reciprocal"):
    case(name, getattr(torch, name), positive(*ROWS))
for name in ("gelu", "silu", "elu", "selu", "relu6", "hardswish", "hardsigmoid", "hardtanh"):
    case(name, getattr(F, name), lambda: torch.randn(IMAGE) * 3)
for name in ("mish", "softplus", "logsigmoid", "leaky_relu", "glu"):
    case(name, getattr(F, name), (3, 5, 8))
for name in ("add", "sub", "mul", "maximum", "minimum"):
    case(name, getattr(torch, name), IMAGE, IMAGE)
    case(f"{name}_broadcast", getattr(torch, name), (2, 1, 6, 1), (3, 1, 5))
case("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"), ROWS)
case("clamp", lambda x: x.clamp(-0.3, 0.8), ROWS)
case("clamp_tensor", lambda x, low: x.clamp(min=low), ROWS, (9,))
case("div", torch.div, ROWS, positive(9))
case("div_floor_integers", lambda a, b: a // b, integers(-50, 50, 4, 9), integers(1, 7, 9))
case("sub_alpha", lambda x, y: torch.sub(x, y, alpha=3), ROWS, ROWS)
case("scalar_arithmetic", lambda x: (2 - x) * 0.5 / 3 + 1, ROWS)
case("mixed_dtypes", lambda x, n: x * n + 1, ROWS, integers(-3, 4, 9))
case("rank_0", lambda x, y: x * y + x, positive(), positive())
case("pow_3", lambda x: x**3, ROWS)
case("pow_fraction", lambda x: x**1.7, positive(*ROWS))
case("in_place", lambda x: (x * 2).relu_().add_(x), ROWS)
case("compare", lambda x, y: x > y, ROWS, ROWS)
case("where", torch.where, booleans(*ROWS), ROWS, (9,))
case("masked_fill", lambda x, mask: x.masked_fill(mask, 1.5), ROWS, booleans(9))
CASES.module("prelu", lambda: nn.PReLU(3), IMAGE)

for name in ("mean", "sum", "amax", "amin"):
    reduce = getattr(torch, name)
    case(f"{name}_last", lambda x, f=reduce: f(x, -1), IMAGE)
    case(f"{name}_spatial", lambda x, f=reduce: f(x, (2, 3), keepdim=True), IMAGE)
    case(f"{name}_apart", lambda x, f=reduce: f(x, (0, 2)), IMAGE)
case("mean_all", torch.mean, positive(*IMAGE))
case("var", lambda x: x.var(1), ROWS)
case("argmax", lambda x: x.argmax(1), ROWS)
case("max_with_indices", lambda x: tuple(x.max(1)), ROWS)
case("median", lambda x: x.median(1).values, ROWS)
case("topk", lambda x: x.topk(3).values, ROWS)
case("cumsum", lambda x: x.cumsum(1), ROWS)
case("softmax", lambda x: x.softmax(-1), IMAGE)
case("softmax_channels", lambda x: x.softmax(1), IMAGE)
case("log_softmax", lambda x: x.log_softmax(-1), ROWS)
case("normalize", F.normalize, ROWS)

case("reshape", lambda x: x.reshape(6, -1).relu(), IMAGE)
case("permute", lambda x: x.permute(2, 0, 3, 1), IMAGE)
case("permute_rank_5", lambda x: x.permute(4, 2, 0, 3, 1), (2, 3, 4, 3, 2))
case("transpose", torch.t, ROWS)
case("slice", lambda x: x[:, 1:, 2:5, :-1], IMAGE)
case("slice_step", lambda x: x[:, :, 1::2, ::3], IMAGE)
case("select", lambda x: x[:, -1], IMAGE)
case("split", lambda x: x.split(4, 1), ROWS)
case("cat", lambda x, y: torch.cat([x, y * 4, x], 1), IMAGE, IMAGE)
case("cat_many", lambda x: torch.cat([x + step for step in range(7)], -1), ROWS)
case("stack", lambda x, y: torch.stack([x, y], 1), ROWS, ROWS)
case("expand", lambda x: x.expand(3, 4, 5), (4, 1))
case("repeat", lambda x: x.repeat(2, 1, 3), ROWS)
case("flip", lambda x: x.flip(1, 3), IMAGE)
case("roll", lambda x: x.roll(2, 1), ROWS)
case("roll_by_zero", lambda x: x.roll((0, 2), (0, -1)), (3, 4, 5))
case("pixel_shuffle", lambda x: F.pixel_shuffle(x, 2), (1, 8, 3, 4))
case("pad_constant", lambda x: F.pad(x, (1, 2, 0, 3), value=0.7), IMAGE)
case("pad_negative", lambda x: F.pad(x, (-1, 2, 1, -2)), IMAGE)
for name in ("reflect", "replicate", "circular"):
    case(f"pad_{name}", lambda x, mode=name: F.pad(x, (2, 1, 1, 3), mode), IMAGE)
case("index_select", lambda x, index: x.index_select(1, index), ROWS, integers(0, 9, 5))
case("index_constant", lambda x: x[:, [3, 0, 0, 8]], ROWS)
case("gather", lambda x, index: x.gather(1, index), ROWS, integers(0, 9, 4, 3))
CASES.module("embedding", lambda: nn.Embedding(20, 8), integers(0, 20, 2, 5))
CASES.module(
    "constant_operand", lambda: Lambda(lambda x, gain: x * gain, gain=torch.randn(3, 1, 1)), IMAGE
)

case("matmul", torch.matmul, (5, 8), (8, 3))
case("matmul_batched", torch.matmul, (2, 3, 5, 8), (2, 3, 8, 4))
case("matmul_broadcast", torch.matmul, (2, 3, 5, 8), (3, 8, 4))
case("matmul_vector", torch.matmul, (2, 5, 8), (8,))
case("einsum", lambda a, b: torch.einsum("bik,bjk->bij", a, b), (2, 5, 8), (2, 4, 8))
