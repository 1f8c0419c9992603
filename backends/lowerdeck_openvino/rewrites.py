"""OpenVINO's own rewrites, which go before the shared ones."""

from typing import Any

import torch
from torch import Tensor

from lowerdeck import rewrites as shared
from lowerdeck.ir.nodes import aten
from lowerdeck.rewrites.selection import embedding_bag_as_masked_sum

_own = shared.Rewrites()


@_own.add(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag_with_bounded_offsets(
    table: Tensor, indices: Tensor, offsets: Tensor, *options: Any
) -> list[Any]:
    """Looking an offset up among all that are valid proves its range."""
    bounded = torch.arange(indices.shape[0] + 1, dtype=offsets.dtype).index_select(0, offsets)
    return embedding_bag_as_masked_sum(table, indices, bounded, *options)


REWRITES = shared.REWRITES.extended_with(_own)
