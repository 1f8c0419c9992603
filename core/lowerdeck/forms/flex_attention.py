"""`flex_attention` as matrix products, with its functions applied to all scores at once."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from lowerdeck.errors import require
from lowerdeck.forms.table import form
from lowerdeck.ir.nodes import is_tensor, rank_of
from lowerdeck.ir.tracer import is_constant

_LARGE = 6e4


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
    allowed = allows(*places, *for_mask)

    def changed(given: Tensor) -> Tensor:
        found = modify(given, *places, *for_scores).to(scores.dtype)
        return (
            found
            if is_constant(allowed) and allowed.all()
            else torch.where(allowed, found, -math.inf)
        )

    # A row with nothing to attend to gives zeros. Most masks plainly leave none such.
    tried = [
        changed(torch.full([1] * 4, each, dtype=scores.dtype)) for each in (-_LARGE, 0, _LARGE)
    ]
    is_live = all(is_constant(each) and (each > -math.inf).any(-1).all() for each in tried)
    scores = changed(scores).expand(scores.shape)
    top, shares = scores.amax(-1, keepdim=True), scores.softmax(-1)
    attended = (shares if is_live else torch.where(top == -math.inf, 0, shares)) @ value
    # PyTorch's op gives these in base 2.
    return [attended, *(x / math.log(2) for x in (scores.logsumexp(-1), top.squeeze(-1)))]
