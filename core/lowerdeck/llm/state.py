"""Keeps whatever transformers' caches hold for a model in buffers, which export can see."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils
from transformers.cache_utils import Cache, StaticCache, StaticLayer, StaticSlidingWindowLayer

# A layer's index, its attribute, and the key if that is a dict.
_Place = tuple[int, str, Any]
_BY_POSITION = ("keys", "values")
# A layer with both kinds of state has to initialize both.
_WITH_ATTENTION: dict[type, type] = {
    cache_utils.LinearAttentionLayer: cache_utils.LinearAttentionAndStaticFullAttentionLayer
}


class _Ring(StaticLayer):
    """For a sliding window: room for the window and one call, in which positions wrap around."""

    is_sliding = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        keys, values = key_states, value_states
        if self.keys is None:
            StaticLayer.lazy_initialization(self, keys, values)
        (room, first), count = self.get_mask_sizes(keys.shape[2]), keys.shape[2]
        written = (self.cumulative_length + torch.arange(count)) % room
        self.cumulative_length = self.cumulative_length + count
        pairs: Any = ((self.keys, keys), (self.values, values))
        in_order = (first + torch.arange(room)) % room
        return tuple(x.index_copy_(2, written, new).index_select(2, in_order) for x, new in pairs)

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        room = self.max_cache_len
        return room, (self.cumulative_length + query_length - room).clamp(min=0)


def empty_cache(config: Any, room: int, chunk: int, has_rings: bool) -> Cache:
    """The library's static cache. Its sliding layers count in Python, so ours replace them."""
    cache: Any = StaticCache(config, room)
    kinds, _ = cache_utils.get_layer_types_and_kwargs(config.get_text_config(decoder=True))
    for layer, kind in zip(cache.layers, kinds, strict=True):
        if isinstance(layer, StaticSlidingWindowLayer):
            reach = layer.max_cache_len + chunk - 1
            is_ring = has_rings and kind == "sliding_attention" and reach < room
            # With room for the whole context, the model's own mask keeps a layer to its window.
            others = [
                _WITH_ATTENTION.get(x, x)
                for x in type(layer).__bases__
                if x not in (StaticSlidingWindowLayer, StaticLayer)
            ]
            bases = (*others, _Ring if is_ring else StaticLayer)
            layer.__class__ = type(type(layer).__name__, bases, {"is_sliding": True})
            layer.max_cache_len = reach if is_ring else room
    return cache


class State(nn.Module):
    """The tensors of a cache that one call has filled, as buffers that start at zero."""

    def __init__(self, filled: Cache) -> None:
        super().__init__()
        self._template = [filled]  # In a list, export does not look into it.
        found = {place: x for place, x in _tensors(filled) if x.ndim}
        self._places = {
            f"{name}_{at}" + f"_{key}" * (key is not None): (at, name, key)
            for at, name, key in found
        }
        for name, place in self._places.items():
            self.register_buffer(name, torch.zeros_like(found[place]), persistent=False)
        # What is kept by position can be written again, so tokens past the end do no harm.
        self.is_by_position = all(name in _BY_POSITION for _, name, _ in found)

    def opened(self, start: Tensor) -> Cache:
        """The cache as it is before the token at this position. At 0 it is empty."""
        cache: Any = copy.copy(self._template[0])
        cache.layers = list(map(copy.copy, cache.layers))
        for layer in cache.layers:
            vars(layer).update({k: v.copy() for k, v in vars(layer).items() if isinstance(v, dict)})
        for place, counter in list(_tensors(cache)):
            if not counter.ndim and "length" in place[1]:
                _put(cache, place, start[0].clone())
        for name, place in self._places.items():
            buffer = getattr(self, name)
            _put(cache, place, buffer if place[1] in _BY_POSITION else buffer.where(start > 0, 0))
        return cache

    def close(self, cache: Cache) -> None:
        now = dict(_tensors(cache))
        for name, place in self._places.items():
            if now[place] is not getattr(self, name):
                getattr(self, name).copy_(now[place])


def _tensors(cache: Cache) -> Iterator[tuple[_Place, Tensor]]:
    for at, layer in enumerate(cache.layers):
        for name, value in vars(layer).items():
            items = value.items() if isinstance(value, dict) else [(None, value)]
            yield from (((at, name, key), x) for key, x in items if isinstance(x, Tensor))


def _put(cache: Cache, place: _Place, value: Tensor) -> None:
    at, name, key = place
    holder = vars(cache.layers[at])
    holder[name] = value if key is None else holder[name] | {key: value}
