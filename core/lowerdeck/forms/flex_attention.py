"""`flex_attention` as matrix products, with its functions applied to all scores at once."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from lowerdeck.errors import require
from lowerdeck.forms.table import form
from lowerdeck.ir.nodes import is_tensor, rank_of


@form(torch.ops.higher_order.flex_attention)
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    modify: GraphModule,
    blocks: Any,
    scale: float,
    *rest: Any,
) -> list[Tensor]:
    """The blocks only say where the mask's function need not be asked."""
    (_, for_scores, for_mask), allows = rest, blocks[-1]
    for node in (node for each in (modify, allows) for node in each.graph.nodes):
        is_scalar = node.op != "call_function" or not is_tensor(node) or not rank_of(node)
        require(is_scalar, "its function takes a slice of a tensor: write x[b, i] for x[b][i]")
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    scores = query @ key.mT * scale
    places = [
        torch.arange(size, dtype=torch.int32).reshape(size, *[1] * (3 - axis))
        for axis, size in enumerate(scores.shape)
    ]
    modified = modify(scores, *places, *for_scores).to(scores.dtype).expand(scores.shape)
    scores = torch.where(allows(*places, *for_mask), modified, -math.inf)
    top = scores.amax(-1, keepdim=True)
    attended = torch.where(top == -math.inf, 0, scores.softmax(-1)) @ value
    # PyTorch's op gives these in base 2.
    return [attended, *(x / math.log(2) for x in (scores.logsumexp(-1), top.squeeze(-1)))]
