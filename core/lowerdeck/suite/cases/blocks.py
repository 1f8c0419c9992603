"""Building blocks of recent models, each of which has stopped some converter."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan
from torch.export import Dim
from torch.nn.attention.flex_attention import flex_attention

from lowerdeck.suite.cases import Case
from lowerdeck.suite.cases.tools import Group, Lambda, integers

CASES = Group("block")


def _add(function: Any, *inputs: Any, dynamic: Any = None, **parts: Any) -> None:
    """Each part is a function that makes a layer or a buffer. `dynamic` is for the first input."""

    def build() -> tuple[Any, ...]:
        model = Lambda(function, **{name: make() for name, make in parts.items()})
        values = tuple(each() if callable(each) else torch.randn(each) for each in inputs)
        return model, values, dynamic and ((dynamic, *[None] * len(values[1:])),)

    CASES.append(Case(f"block/{function.__name__}", build))


def _linear(inputs: int, outputs: int) -> Any:
    return lambda: nn.Linear(inputs, outputs)


def _two_heads(x: Tensor) -> list[Tensor]:
    return [part.unflatten(-1, (2, -1)).transpose(1, 2) for part in x.chunk(3, -1)]


def moe_token_dispatch(x: Tensor, router: Any, experts: Any) -> Tensor:
    gates, picks = router(x).softmax(-1).topk(2)
    mixed = torch.zeros_like(x)
    for index, expert in enumerate(experts):
        tokens, ranks = torch.where(picks == index)
        mixed = mixed.index_add(0, tokens, expert(x[tokens]) * gates[tokens, ranks, None])
    return mixed


def moe_grouped_mm(x: Tensor, router: Any, stack: Tensor) -> Tensor:
    gates, picks = router(x).softmax(-1).topk(2)
    owners, order = picks.reshape(-1).sort()
    ends = owners.float().histc(len(stack), 0, len(stack) - 1).cumsum(0).int()
    rows = F.grouped_mm(x[order // 2], stack.mT, offs=ends)[order.argsort()]
    return (rows.unflatten(0, (-1, 2)) * gates.unsqueeze(-1)).sum(1)


def state_space_scan(x: Tensor, into: Any, out: Any) -> Tensor:
    def advance(state: Tensor, given: Any) -> tuple[Tensor, Tensor]:
        following = given[0] * state + given[1]
        return following, following.clone()

    decay, drive = into(x).chunk(2, -1)
    return out(scan(advance, torch.zeros(8), (decay.sigmoid(), drive.contiguous()))[1])


def delta_rule_chunk(x: Tensor, qkv: Any, gates: Any) -> Tensor:
    query, key, value = qkv(x).chunk(3, -1)
    key, (beta, forget) = F.normalize(key, dim=-1), gates(x).chunk(2, -1)
    faded = (-F.softplus(forget)).cumsum(1)
    decay = (faded - faded.mT).tril().exp().tril()
    system, wanted = beta.sigmoid() * (key @ key.mT) * decay, beta.sigmoid() * value
    updates = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    return (query @ key.mT * decay) @ updates


def diffusion_timestep_block(x: Tensor, step: Tensor, film: Any, norm: Any, conv: Any) -> Tensor:
    angles = step.float().unsqueeze(1) * 10000 ** (-torch.arange(16) / 16)
    scale, offset = film(torch.cat([angles.cos(), angles.sin()], 1))[:, :, None, None].chunk(2, 1)
    return conv(F.silu(offset + (scale + 1) * norm(x)))


def snake_decoder_with_noise(x: Tensor, rate: Tensor, up: Any, out: Any) -> Tensor:
    """The noise is too faint to matter to a comparison."""
    wave = up(x + (x * rate).sin() ** 2 / rate)
    return out(wave + torch.empty_like(wave).normal_() * 1e-5).tanh()


def sampling_head(x: Tensor, head: Any) -> Tensor:
    """One class is all but certain, so that draws can be compared."""
    return (head(x) + 30 * torch.eye(len(x), 32)).softmax(-1).multinomial(1)


def relative_position_buckets(x: Tensor, table: Any, qkv: Any) -> Tensor:
    places = torch.arange(x.shape[1])
    offset = places - places.unsqueeze(1)
    coarse = ((offset.abs() / 8).log() * (8 / math.log(16)) + 8).long().clamp(max=15)
    buckets = torch.where(offset.abs() < 8, offset.abs(), coarse) + 16 * (offset > 0)
    query, key, value = _two_heads(qkv(x))
    return (query @ key.mT + table(buckets).movedim(2, 0)).softmax(-1) @ value


def conformer_relative_shift(x: Tensor, length: Tensor, down: Any, qkv: Any, table: Any) -> Tensor:
    query, key, value = qkv(F.glu(down(x), 1).mT).chunk(3, -1)
    frames = query.shape[1]
    relative = F.pad(query @ table[32 - frames : 31 + frames].T, (1, 0)).view(1, -1, frames)
    scores = query @ key.mT + relative[:, 1:].reshape(1, frames, -1)[..., :frames]
    is_padding = torch.arange(frames) >= ((length.float() - 1) / 2 + 1).floor().long()
    return (scores / 3).masked_fill(is_padding, -1e4).softmax(-1) @ value


def flex_attention_softcap(x: Tensor, qkv: Any) -> Any:
    def capped(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return torch.where(column <= row, (score / 5).tanh() * 5, -math.inf)

    query, key, value = _two_heads(qkv(x).detach())
    return flex_attention(query, key, value, capped)


def camera_matrix_inverse(x: Tensor, camera: Tensor, points: Any) -> Tensor:
    return points(x) @ camera.inverse().mT


def bucketized_pitch(x: Tensor, own: Tensor, edges: Tensor, table: Any, out: Any) -> Tensor:
    return out(table(torch.bucketize(x, edges)) + table(torch.searchsorted(own, x, right=True)))


def overlapping_fold(x: Tensor, mix: Any) -> Tensor:
    return F.fold(mix(F.unfold(x, 3, 1, 1, 2).mT).mT, x.shape[2:], 3, 1, 1, 2)


@torch.library.custom_op("lowerdeck_suite::codebook_linear", mutates_args=())
def _codebook_linear(x: Tensor, codes: Tensor, book: Tensor) -> Tensor:
    return F.linear(x, book[codes].flatten(1))


_codebook_linear.register_fake(lambda x, codes, book: x.new_empty(len(x), len(codes)))


def custom_library_op(x: Tensor, first: Any, codes: Tensor, book: Tensor) -> Tensor:
    return _codebook_linear(first(x), codes, book).relu()


def pad_to_multiple_dynamic(x: Tensor, conv: Any) -> Tensor:
    rows, columns = x.shape[2:]
    whole = F.pad(x, (0, -columns % 4, 0, -rows % 4), "reflect")
    return F.pixel_shuffle(conv(F.pixel_unshuffle(whole, 4)), 4)[:, :, :rows, :columns]


def _eager_qat_fake_quantize() -> tuple[Any, ...]:
    from torch.ao import quantization

    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 8)
    model: Any = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("qnnpack")
    model = quantization.prepare_qat(model)
    model(torch.randn(32, 3, 6, 6))
    return model.apply(quantization.disable_observer), (torch.randn(1, 3, 6, 6),)


def _experts() -> nn.Module:
    return nn.ModuleList(
        nn.Sequential(nn.Linear(16, 8), nn.SiLU(), nn.Linear(8, 16)) for _ in "abc"
    )


_add(moe_token_dispatch, (6, 16), router=_linear(16, 3), experts=_experts)
_add(moe_grouped_mm, (6, 16), router=_linear(16, 4), stack=lambda: torch.randn(4, 16, 16) / 4)
_add(state_space_scan, (6, 8), into=_linear(8, 16), out=_linear(8, 8))
_add(delta_rule_chunk, (1, 8, 8), qkv=_linear(8, 24), gates=_linear(8, 2))
_add(
    diffusion_timestep_block,
    *((2, 8, 6, 6), integers(0, 1000, 2)),
    film=_linear(32, 16),
    norm=lambda: nn.GroupNorm(2, 8),
    conv=lambda: nn.Conv2d(8, 8, 3, padding=1),
)
_add(
    snake_decoder_with_noise,
    (1, 8, 10),
    rate=lambda: torch.rand(8, 1) + 0.5,
    up=lambda: nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(8, 4, 10, 5, 3, 1)),
    out=lambda: nn.Conv1d(4, 1, 7, padding=3),
)
_add(sampling_head, (2, 16), head=_linear(16, 32))
_add(
    relative_position_buckets,
    (1, 12, 16),
    dynamic={1: Dim("tokens", min=2, max=48)},
    table=lambda: nn.Embedding(32, 2),
    qkv=_linear(16, 48),
)
_add(
    conformer_relative_shift,
    *((1, 8, 20), integers(10, 21, 1)),
    dynamic={2: Dim.DYNAMIC(min=8, max=60)},
    down=lambda: nn.Conv1d(8, 16, 3, 2, 1),
    qkv=_linear(8, 24),
    table=lambda: torch.randn(63, 8),
)
_add(flex_attention_softcap, (1, 8, 32), qkv=_linear(32, 96))
_add(
    camera_matrix_inverse,
    *((1, 10, 8), lambda: 2 * torch.eye(3) + torch.randn(1, 3, 3) / 3),
    points=_linear(8, 3),
)
_add(
    bucketized_pitch,
    *((2, 12), lambda: torch.randn(2, 7).sort()[0]),
    edges=lambda: torch.linspace(-2, 2, 15),
    table=lambda: nn.Embedding(16, 8),
    out=_linear(8, 8),
)
_add(overlapping_fold, (1, 4, 8, 8), mix=_linear(36, 36))
_add(
    custom_library_op,
    (2, 8),
    first=_linear(8, 8),
    codes=integers(0, 16, 6, 2),
    book=lambda: torch.randn(16, 4),
)
_add(
    pad_to_multiple_dynamic,
    (1, 3, 13, 18),
    dynamic=dict.fromkeys((2, 3), Dim.DYNAMIC(min=9, max=40)),
    conv=lambda: nn.Conv2d(48, 48, 1),
)
CASES.append(Case("block/eager_qat_fake_quantize", _eager_qat_fake_quantize))
