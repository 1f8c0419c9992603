"""Ops that only QNN's rewrites make, since a rule takes an op with one output."""

import torch
from torch import Tensor


@torch.library.custom_op("lowerdeck_qnn::largest_positions", mutates_args=())
def _largest_positions(x: Tensor, k: int) -> Tensor:
    """Where the `k` largest of the last axis are. Of equal values, the HTP takes the first."""
    return x.argsort(dim=-1, descending=True, stable=True)[..., :k].contiguous()


@_largest_positions.register_fake
def _(x: Tensor, k: int) -> Tensor:
    return x.new_empty([*x.shape[:-1], k], dtype=torch.int64)


LARGEST_POSITIONS = torch.ops.lowerdeck_qnn.largest_positions.default
