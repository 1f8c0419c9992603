"""Lowers a causal language model, with the constant methods that ExecuTorch's runners read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowerdeck.api import lower
from lowerdeck.errors import InputError
from lowerdeck.llm import protocol
from lowerdeck.llm.decoder import CachedDecoder
from lowerdeck.llm.own_text import own_texts
from lowerdeck.lowered import Lowered
from lowerdeck.target import Target

# The most tokens in one call: where the length may vary, and where it may not.
_CHUNK, _FIXED_CHUNK = 128, 32
_STEPS = 3


@dataclass(frozen=True)
class LanguageModel:
    """How one model is lowered for one target."""

    model: Any  # from transformers
    target: Target
    max_context: int
    chunk: int | None = None
    # Whether the runtime has the kernels that work on a cache in place.
    cache_kernels: bool = True

    def __post_init__(self) -> None:
        config = self.model.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or self.max_context
        if not 2 + _STEPS <= self.max_context <= limit:
            raise InputError(f"the context must hold from {2 + _STEPS} to {limit:,} tokens")
        if self.chunk is not None and not 2 <= self.chunk <= self.max_context - _STEPS:
            raise InputError(f"a chunk must have from 2 to {self.max_context - _STEPS} tokens")

    @property
    def _is_dynamic(self) -> bool:
        """An accelerator is compiled for each length, and gets two methods of fixed lengths."""
        return self.target.shares_processor and self.target.dynamic_shapes

    @property
    def _chunk(self) -> int:
        return self.chunk or min(
            _CHUNK if self._is_dynamic else _FIXED_CHUNK, self.max_context // 2
        )

    def own_texts(self, tokenizer: Any) -> list[list[int]]:
        return own_texts(self.model, tokenizer, min(_CHUNK, self.max_context), self.max_context)

    def lower(self, *texts: list[int], **options: Any) -> Lowered:
        """`texts` are tokens to calibrate on, and `options` are those of `lowerdeck.lower`."""
        decoder, calls = CachedDecoder(self.model, self.max_context), self._calibration(texts)
        options |= {
            "target": self.target,
            "calibration": options.get("calibration") or calls,
            "constant_methods": self._constants() | dict(options.get("constant_methods") or {}),
        }
        if self._is_dynamic:
            length = torch.export.Dim("tokens", min=1, max=self._chunk)
            options["dynamic_shapes"] = {protocol.FORWARD: ({1: length}, None)}
            options["runner"] = options.get("runner") or ("llm" if self.cache_kernels else None)
        # The first call of each method is its example.
        examples = {name: dict(reversed(calls))[name] for name in dict(calls)}
        return lower(dict.fromkeys(examples, decoder), examples, **options)

    def first_calls(self, text: list[int]) -> list[tuple[str, tuple[Tensor, Tensor]]]:
        """A prompt and a few steps after it, for `verify`."""
        length = min(max(len(text) - _STEPS, 2), self._chunk) if self._is_dynamic else self._chunk
        return self._calls(_repeated(text, length + _STEPS), length)

    def passages(self, text: list[int]) -> list[tuple[str, tuple[Tensor, Tensor]]]:
        """The calls that feed a text, from position 0 again whenever the context is full."""
        parts = (text[at : at + self.max_context] for at in range(0, len(text), self.max_context))
        return [call for part in parts for call in self._calls(part, len(part))]

    def _calibration(self, texts: Sequence[list[int]]) -> list[tuple[str, tuple[Tensor, Tensor]]]:
        """Each method's first call is its example, so those are of the usual lengths."""
        joined = [token for text in texts for token in text]
        calls = self.first_calls(joined)[: 1 if self._is_dynamic else None]
        if self.target.schemes[0].activations:
            # The whole context is filled, so that no position is new to the ranges.
            whole = (self.max_context - _STEPS) // self._chunk * self._chunk
            calls += self._calls(_repeated(joined, whole + _STEPS), whole)
        for text in texts:
            whole = len(text) if self._is_dynamic else len(text) // self._chunk * self._chunk
            calls += self.passages(text[: whole + _STEPS])
        return calls

    def _calls(self, tokens: list[int], prompt: int) -> list[tuple[str, tuple[Tensor, Tensor]]]:
        interface = protocol.Interface(self._is_dynamic, self._chunk, self.max_context)
        calls = list(interface.calls(tokens[:prompt], 0))
        for position in range(prompt, len(tokens)):
            calls += interface.calls([tokens[position]], position)
        return calls

    def _constants(self) -> dict[str, Any]:
        settings = self.model.generation_config
        ends = settings.eos_token_id
        constants = {
            protocol.MAX_CONTEXT: self.max_context,
            protocol.MAX_CHUNK: self._chunk,
            protocol.IS_DYNAMIC: self._is_dynamic,
            protocol.END_TOKENS: [ends] if isinstance(ends, int) else ends or None,
            "get_bos_id": settings.bos_token_id,
            "get_vocab_size": self.model.config.get_text_config().vocab_size,
            "use_kv_cache": True,
            "use_sdpa_with_kv_cache": self._is_dynamic and self.cache_kernels,
        }
        return {name: value for name, value in constants.items() if value is not None}


def _repeated(tokens: list[int], length: int) -> list[int]:
    if not tokens:
        raise InputError("the text has no tokens")
    return (tokens * (length // len(tokens) + 1))[:length]
