"""Features of models as people really have them: caches, sound, detectors, cameras, checkpoints."""

import importlib.util

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowerdeck.suite.cases.tools import Group, Lambda, integers

CASES = Group("field")
module = CASES.module

# State


class CachedAttention(nn.Module):
    """Writes each head's keys and values to a buffer, at the positions that it is given."""

    def __init__(self, heads: int = 3, width: int = 4, context: int = 10) -> None:
        super().__init__()
        self.heads, self.project = heads, nn.Linear(heads * width, 3 * heads * width)
        self.merge = nn.Linear(heads * width, heads * width)
        self.keys, self.values = (nn.Buffer(torch.zeros(1, heads, context, width)) for _ in "kv")

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for part in self.project(tokens).chunk(3, dim=2)
        )
        self.keys[:, :, positions], self.values[:, :, positions] = key, value
        visible = positions.unsqueeze(1) >= torch.arange(self.keys.shape[2])
        attended = F.scaled_dot_product_attention(query, self.keys, self.values, visible)
        return self.merge(attended.transpose(1, 2).flatten(2))


def _with_history(frames: Tensor, conv: nn.Module, past: Tensor) -> Tensor:
    window = torch.cat([past, frames], dim=-1)
    past.copy_(window[..., -past.shape[-1] :])
    return F.relu(conv(window))


def _into_an_input(x: Tensor, cache: Tensor, layer: nn.Module) -> Tensor:
    cache[:, 1:4] = layer(x)
    return cache.mean(dim=1)


module("attention_cache", CachedAttention, (1, 2, 12), lambda: torch.arange(2))
module(
    "streaming_history",
    lambda: Lambda(_with_history, conv=nn.Conv1d(5, 12, 3, dilation=3), past=torch.zeros(1, 5, 6)),
    (1, 5, 3),
)
module(
    "cache_as_input", lambda: Lambda(_into_an_input, layer=nn.Linear(6, 10)), (2, 3, 6), (2, 7, 10)
)

# Lengths


def _by_duration(phonemes: Tensor, durations: Tensor, layer: nn.Module) -> Tensor:
    frames = torch.repeat_interleave(phonemes, durations, dim=0)
    torch._check(frames.shape[0] >= 2)
    torch._check(frames.shape[0] <= 30)
    return layer(frames)


def _two_way_lstm() -> nn.Module:
    lstm = nn.LSTM(7, 4, batch_first=True, bidirectional=True)
    return Lambda(lambda x, lstm: lstm(x)[0], lstm=lstm)


module("lstm_of_any_length", _two_way_lstm, (1, 4, 7), dynamic={1: 16})
module(
    "repeated_by_duration",
    lambda: Lambda(_by_duration, layer=nn.Linear(10, 6)),
    (6, 10),
    integers(1, 5, 6),
)

# Complex numbers and spectra


def _rotated(x: Tensor, layer: nn.Module, phases: Tensor) -> Tensor:
    heads = torch.view_as_complex(layer(x).unflatten(2, (3, 2, 2)))
    return torch.view_as_real(heads * phases.unsqueeze(1)).flatten(2)


def _rotary() -> nn.Module:
    angles = torch.outer(torch.arange(5.0), torch.tensor([1, 0.1]))
    return Lambda(_rotated, layer=nn.Linear(12, 12), phases=torch.polar(angles**0, angles))


def _log_mel(audio: Tensor, window: Tensor, bands: Tensor, conv: nn.Module) -> Tensor:
    spectrum = torch.stft(audio, 48, hop_length=16, window=window, return_complex=True)
    return conv(torch.log10(torch.clamp(bands @ spectrum.abs().pow(2), min=1e-7)))


module("rotary_as_complex", _rotary, (1, 5, 12))
module(
    "log_mel",
    lambda: Lambda(
        _log_mel, window=torch.hann_window(48), bands=torch.rand(10, 25), conv=nn.Conv1d(10, 6, 3)
    ),
    (1, 240),
)
module(
    "power_spectrum",
    lambda: Lambda(lambda x, layer: layer(torch.fft.rfft(x).abs() ** 2), layer=nn.Linear(13, 6)),
    (5, 24),
)

# Vision


def _decoded(x: Tensor, places: nn.Module, classes: nn.Module, grid: Tensor) -> Tensor:
    """Boxes in pixels beside scores under one, which a common scale would round to zero."""
    cells = torch.cat([places(x), torch.sigmoid(classes(x))], dim=1).flatten(2).mT
    moves, log_sizes, scores = cells[..., :2], cells[..., 2:4], cells[..., 4:]
    return torch.cat([16 * (grid + moves), 16 * torch.exp(log_sizes), scores], dim=2)


def _grid(*sizes: int) -> Tensor:
    return torch.cartesian_prod(*map(torch.arange, sizes)).float()


def _suppressed(x: Tensor, head: nn.Module, anchors: Tensor, priors: Tensor) -> Tensor:
    from torchvision.ops import nms

    changes = torch.tanh(head(x))
    boxes = anchors + changes[:, :4] / 4
    return boxes[nms(boxes, priors + changes[:, 4] / 50, iou_threshold=0.45)]


def _detector() -> nn.Module:
    """Three anchors at each of four places. No rounding can change which of them is the best."""
    corners = 8 * _grid(2, 2).repeat(3, 1)
    anchors = torch.cat([corners, corners + 6], dim=1)
    return Lambda(
        _suppressed, head=nn.Linear(6, 5), anchors=anchors, priors=torch.randperm(12) / 12
    )


def _warped(image: Tensor, flow: nn.Module, blend: nn.Module, identity: Tensor) -> Tensor:
    places = identity + flow(image).movedim(1, -1) / 8
    return blend(F.grid_sample(image, places, padding_mode="border", align_corners=True))


def _warp() -> nn.Module:
    rows, columns = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in (10, 14)), indexing="ij")
    identity = torch.stack([columns, rows], dim=2)
    flow, blend = nn.Conv2d(3, 2, 3, padding="same"), nn.Conv2d(3, 5, 1)
    return Lambda(_warped, flow=flow, blend=blend, identity=identity)


def _from_camera(frame: Tensor, conv: nn.Module, mean: Tensor, deviation: Tensor) -> Tensor:
    image = frame.movedim(3, 1).to(torch.float32) / 255
    return F.relu(conv((image - mean) / deviation)).mean(dim=(2, 3))


def _camera() -> nn.Module:
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return Lambda(_from_camera, conv=nn.Conv2d(3, 12, 3, 2), mean=mean, deviation=deviation)


def _style_block() -> nn.Module:
    first = nn.ReflectionPad2d(1), nn.Conv2d(3, 6, 3), nn.InstanceNorm2d(6), nn.ReLU()
    return nn.Sequential(*first, nn.Conv2d(6, 12, 1), nn.GroupNorm(3, 12, affine=False))


module(
    "boxes_beside_scores",
    lambda: Lambda(
        _decoded, places=nn.Conv2d(6, 4, 1), classes=nn.Conv2d(6, 4, 1), grid=_grid(12, 12)
    ),
    (1, 6, 12, 12),
)
if importlib.util.find_spec("torchvision"):
    module("detector_with_nms", _detector, (12, 6))
module("warped_by_flow", _warp, (1, 3, 10, 14))
module("camera_frame", _camera, integers(0, 256, 1, 18, 20, 3, dtype=torch.uint8))
module("norms_without_weights", _style_block, (2, 3, 9, 11))

# Checkpoints


def _gated_block(tokens: Tensor, positions: Tensor, places: Tensor, **layers: nn.Module) -> Tensor:
    normed = layers["norm"](layers["words"](tokens) + places[positions])
    return layers["narrow"](F.silu(layers["widen"](normed)))


def _decoder_in_bf16() -> nn.Module:
    block = Lambda(
        _gated_block,
        words=nn.Embedding(30, 24),
        places=torch.randn(9, 24),
        norm=nn.RMSNorm(24, eps=1e-6),
        widen=nn.Linear(24, 40),
        narrow=nn.Linear(40, 24),
    )
    return block.to(torch.bfloat16)


def _tied() -> nn.Module:
    words, scores = nn.Embedding(200, 32), nn.Linear(32, 200, bias=False)
    scores.weight = words.weight
    return nn.Sequential(words, nn.Tanh(), scores)


def _by_torchao() -> nn.Module:
    from torchao import quantization as ao

    model = nn.Sequential(nn.Embedding(48, 96), nn.Linear(96, 64), nn.SiLU(), nn.Linear(64, 48))
    int4 = torch.int4  # type: ignore[attr-defined]
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(int4, ao.PerGroup(32)))
    return model


module("decoder_in_bf16", _decoder_in_bf16, integers(0, 30, 1, 5), integers(0, 9, 5))
module("tied_table", _tied, integers(0, 200, 1, 6))
module("torchao_8da4w", _by_torchao, integers(0, 48, 1, 5))
