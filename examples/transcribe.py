"""Whisper-tiny as two methods of one program: `encode` fills a cache that `decode` reads.

    python -m examples.transcribe RECORDING.wav

It needs the `examples` extra, and downloads its weights from the Hugging Face Hub.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.cache_utils import Cache, EncoderDecoderCache, StaticLayer

import lowerdeck
from examples.speech import NAME, RATE, read_samples

_OPENING = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


class Memory(nn.Module):
    """One attention's keys and values."""

    def __init__(self, attention: Any, length: int) -> None:
        super().__init__()
        shape = (1, attention.num_heads, length, attention.head_dim)
        self.keys, self.values = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(shape))

    def as_layer(self, filled: Any) -> StaticLayer:
        layer = StaticLayer(self.keys.shape[2])
        layer.keys, layer.values, layer.device = self.keys, self.values, self.keys.device
        layer.cumulative_length, layer.is_initialized = filled, True
        return layer


class Encode(nn.Module):
    def __init__(self, whisper: Any, heard: nn.ModuleList) -> None:
        super().__init__()
        self.whisper, self.heard = whisper, heard

    def forward(self, features: Tensor) -> Tensor:
        states = self.whisper.model.encoder(features).last_hidden_state
        for layer, memory in zip(self.whisper.model.decoder.layers, self.heard, strict=True):
            cross = layer.encoder_attn
            for kept, project in ((memory.keys, cross.k_proj), (memory.values, cross.v_proj)):
                kept.copy_(project(states).unflatten(2, (cross.num_heads, -1)).transpose(1, 2))
        return states


class Decode(nn.Module):
    def __init__(self, whisper: Any, heard: nn.ModuleList) -> None:
        super().__init__()
        self.whisper, self.heard, length = whisper, heard, whisper.config.max_target_positions
        layers = whisper.model.decoder.layers
        self.said = nn.ModuleList(Memory(layer.self_attn, length) for layer in layers)

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        own = Cache(layers=[each.as_layer(position[0].clone()) for each in self.said])
        heard = Cache(layers=[each.as_layer(each.keys.shape[2]) for each in self.heard])
        # The decoder attends to the encoder only if it is given states, but then reads the cache.
        unread = torch.zeros(1, 1, self.whisper.config.d_model)
        states = self.whisper.model.decoder(
            token, encoder_hidden_states=unread, cache=EncoderDecoderCache(own, heard)
        )
        return self.whisper.proj_out(states.last_hidden_state)[:, -1]


def lower(whisper: Any, features: Tensor) -> lowerdeck.Lowered:
    layers, length = whisper.model.decoder.layers, whisper.config.max_source_positions
    heard = nn.ModuleList(Memory(layer.encoder_attn, length) for layer in layers)
    methods = {"encode": Encode(whisper, heard).eval(), "decode": Decode(whisper, heard).eval()}
    first = torch.tensor([[whisper.config.decoder_start_token_id]]), torch.tensor([0])
    return lowerdeck.lower(methods, {"encode": (features,), "decode": first}, runner="llm")


def lowered_steps(lowered: lowerdeck.Lowered, features: Tensor) -> Callable[[int, int], Tensor]:
    lowered.run(features, method="encode")
    return lambda token, at: lowered.run(
        torch.tensor([[token]]), torch.tensor([at]), method="decode"
    )[0]


def eager_steps(whisper: Any, features: Tensor) -> Callable[[int, int], Tensor]:
    """The library's own way, with its growing cache."""
    given = {"encoder_outputs": whisper.model.encoder(features), "cache": None}

    def step(token: int, _: int) -> Tensor:
        result = whisper(decoder_input_ids=torch.tensor([[token]]), **given)
        given["cache"] = result.cache
        return result.logits

    return step


def transcript(
    processor: Any, step: Callable[[int, int], Tensor], most: int = 100
) -> tuple[str, float]:
    """The likeliest token each time, and the median milliseconds for one."""
    tokenizer, seconds = processor.tokenizer, []
    tokens = tokenizer.convert_tokens_to_ids(_OPENING)
    for position in range(most):
        start = time.perf_counter()
        chosen = int(step(tokens[position], position).argmax())
        seconds.append(time.perf_counter() - start)
        tokens += [chosen] * (position + 1 == len(tokens))
        if tokens[-1] == tokenizer.eos_token_id:
            break
    return tokenizer.decode(tokens, skip_special_tokens=True), 1000 * statistics.median(seconds)


@torch.no_grad()
def both_transcripts(path: str) -> dict[str, tuple[str, float]]:
    processor = WhisperProcessor.from_pretrained(NAME)
    whisper = WhisperForConditionalGeneration.from_pretrained(NAME).eval()
    samples = read_samples(path).numpy()
    features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    lowered = lower(whisper, features)
    opening = torch.tensor(processor.tokenizer.convert_tokens_to_ids(_OPENING))
    first = [("decode", (x.view(1, 1), torch.tensor([at]))) for at, x in enumerate(opening)]
    lowered.verify(calls=[("encode", (features,)), *first])
    steps = {"lowered": lowered_steps(lowered, features), "eager": eager_steps(whisper, features)}
    return {name: transcript(processor, step) for name, step in steps.items()}


if __name__ == "__main__":
    for name, (text, milliseconds) in both_transcripts(sys.argv[1]).items():
        print(f"{name}, {milliseconds:.1f} ms a token:{text}")
