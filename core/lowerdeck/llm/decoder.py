"""Gives a language model the interface that ExecuTorch's LLM runners call."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from lowerdeck.errors import InputError, first_line
from lowerdeck.llm.state import State, empty_cache

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class CachedDecoder(nn.Module):
    """Takes tokens and the position of the first, and gives the scores of the token after them.

    With `is_padded`, tokens of -1 fill the call up. An encoder-decoder also takes what `Encoder`
    gives.
    """

    def __init__(
        self,
        model: Any,
        room: int,
        chunk: int,
        is_padded: bool = False,
        source: tuple[Tensor, ...] = (),
    ) -> None:
        super().__init__()
        self.model, self._is_padded = model.eval(), is_padded
        self._takes = set(inspect.signature(model.forward).parameters)
        # Some models count their own positions from an offset, and would take ours as they are.
        self._needs_positions = (
            not source and "position_ids" in self._takes and _counts_from_0(model)
        )
        with _as_refusal(model), torch.no_grad():
            cache = empty_cache(model.config, room, chunk, not source and _masks_its_window(model))
            self._scores(torch.zeros(1, 2, dtype=torch.long), torch.tensor([0]), cache, source)
        self.state = State(cache)
        if not list(self.state.buffers()):
            raise InputError(f"{type(model).__name__} keeps no state in transformers' caches")
        self.eval()

    def forward(self, tokens: Tensor, start: Tensor, *source: Tensor) -> Tensor:
        cache = self.state.opened(start)
        scores = self._scores(tokens, start, cache, source)
        self.state.close(cache)
        return scores

    def _scores(
        self, tokens: Tensor, start: Tensor, cache: Any, source: tuple[Tensor, ...]
    ) -> Tensor:
        last = (tokens >= 0).sum(1) - 1 if self._is_padded else None
        tokens = tokens.clamp(min=0) if self._is_padded else tokens
        given: dict[str, Any] = {"input_ids": tokens}
        if source:
            cache = _with_source(cache, source)
            # The decoder attends to the encoder only if it gets states, but reads the cache.
            unread = torch.zeros(
                1, source[0].shape[2], self.model.get_input_embeddings().weight.shape[1]
            )
            given = {"decoder_input_ids": tokens, "encoder_outputs": BaseModelOutput(unread)}
        elif self._needs_positions:
            given["position_ids"] = start + torch.arange(tokens.shape[1])[None]
        if "logits_to_keep" in self._takes:
            given["logits_to_keep"] = 1 if last is None else last
        scores = self.model(**given, **{cache_argument(self.model): cache}, use_cache=True).logits
        is_picked = last is None or "logits_to_keep" in self._takes
        return (scores[:, -1] if is_picked else scores[0].index_select(0, last)).float()


class Encoder(nn.Module):
    """Gives each decoder layer's keys and values for attending to the encoded input."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, source: Tensor) -> tuple[Tensor, ...]:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        # Nothing reads what the decoder makes of this token, so that is not lowered.
        given = {self.model.main_input_name: source, cache_argument(self.model): cache}
        self.model(**given, decoder_input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=True)
        layers: Any = cache.cross_attention_cache.layers
        return tuple(x.contiguous() for layer in layers for x in (layer.keys, layer.values))


def cache_argument(model: Any) -> str:
    takes = inspect.signature(model.forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in takes), _CACHE_ARGUMENTS[0])


@torch.no_grad()
def _counts_from_0(model: Any) -> bool:
    given = {"input_ids": torch.tensor([[3, 4, 5]]), "use_cache": False}
    with _as_refusal(model):
        own, ours = model(**given), model(**given, position_ids=torch.arange(3)[None])
    return torch.equal(own.logits, ours.logits)


def _masks_its_window(model: Any) -> bool:
    """A ring holds more than the window, so the model's own mask has to hide the rest."""
    config = model.config.get_text_config(decoder=True)
    if not isinstance(window := vars(config).get("sliding_window"), int):
        return False
    given = {"input_ids": torch.tensor([[3, 4, 5, 6]]), "use_cache": False}
    own, config.sliding_window = model(**given), 2
    try:
        return not torch.equal(own.logits, model(**given).logits)
    finally:
        config.sliding_window = window


def _with_source(own: Any, source: tuple[Tensor, ...]) -> Any:
    attended: Any = DynamicCache()
    for keys, values in zip(source[::2], source[1::2], strict=True):
        attended.layers.append(layer := attended.layer_class_to_replicate())
        layer.keys, layer.values, layer.is_initialized = keys, values, True
    return EncoderDecoderCache(own, attended)


@contextlib.contextmanager
def _as_refusal(model: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # It is the model's own code, which may raise anything.
        name = type(model).__name__
        raise InputError(f"{name} does not run with a static cache: {first_line(error)}") from error
