"""Gives a causal language model the interface that ExecuTorch's LLM runners call."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, StaticLayer

from lowerdeck.errors import InputError, first_line


class CachedDecoder(nn.Module):
    """Takes tokens and the position of the first, and gives the scores of the token after them.

    Each layer's keys and values are buffers with room for the whole context. A layer with a
    sliding window gets as much, and the model's own mask keeps it to the window.
    """

    def __init__(self, model: Any, max_context: int) -> None:
        super().__init__()
        self.model, self._max_context = model, max_context
        takes = inspect.signature(model.forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        self._keyword = "cache" if "cache" in takes else "past_key_values"
        layers = self._filled_layers()
        self._layer_count = len(layers)
        for index, layer in enumerate(layers):
            for name in ("keys", "values"):
                (batch, heads, _, width), dtype = getattr(layer, name).shape, layer.keys.dtype
                empty = torch.zeros(batch, heads, max_context, width, dtype=dtype)
                self.register_buffer(f"{name}_{index}", empty, persistent=False)
        self.eval()

    def _filled_layers(self) -> list[Any]:
        """One call shows the shapes of the keys and values, whatever its config calls them."""
        cache, name = DynamicCache(), type(self.model).__name__
        try:
            with torch.no_grad():
                self._scores(torch.zeros(1, 1, dtype=torch.long), cache)
        except Exception as error:  # It is the model's own code, which may raise anything.
            raise InputError(
                f"{name} does not run with a cache of keys and values: {first_line(error)}"
            ) from error
        keys = [getattr(layer, "keys", None) for layer in cache.layers]
        if not keys or not all(each is not None and each.ndim == 4 for each in keys):
            raise InputError(f"{name} has layers whose state is not a cache of keys and values")
        return list(cache.layers)

    def forward(self, tokens: Tensor, start: Tensor) -> Tensor:
        layers: list[Any] = []
        for index in range(self._layer_count):
            layer: Any = StaticLayer(self._max_context)
            layer.keys, layer.values = (getattr(self, f"{n}_{index}") for n in ("keys", "values"))
            layer.cumulative_length, layer.is_initialized = start[0].clone(), True
            layer.device, layer.dtype = layer.keys.device, layer.keys.dtype
            layers.append(layer)
        return self._scores(tokens, Cache(layers=layers))

    def _scores(self, tokens: Tensor, cache: Cache) -> Tensor:
        options = {**self._options, self._keyword: cache, "use_cache": True}
        return self.model(input_ids=tokens, **options).logits[:, -1].float()
