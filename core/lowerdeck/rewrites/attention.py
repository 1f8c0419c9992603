"""Attention as the matrix products and the softmax that it stands for."""

import math

import torch
from torch import Tensor

from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import is_static, same_size
from lowerdeck.ir.tracer import is_constant
from lowerdeck.rewrites.table import REWRITES


@REWRITES.add(aten.scaled_dot_product_attention.default)
def attention_as_products(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    product = _grouped_product if enable_gqa else torch.matmul
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = product(query * scale, key.transpose(-1, -2))
    if causal:
        rows, columns = (torch.arange(x.shape[-2]) for x in (query, key))
        scores = scores + torch.where(rows[:, None] >= columns, 0.0, -math.inf).to(scores.dtype)
    if mask is None:
        return product(torch.dropout(scores.softmax(-1), dropout, True), value)
    bias, live = bias_of(mask)
    if not is_constant(bias) or bias.any():
        scores = scores + bias.to(scores.dtype)
    return only_live(product(torch.dropout(scores.softmax(-1), dropout, True), value), live)


def bias_of(mask: Tensor) -> tuple[Tensor, Tensor]:
    """What to add to the scores, and which rows have anything to attend to.

    The other rows are to give zeros, where a plain softmax would give NaN.
    """
    allowed = mask if mask.dtype == torch.bool else mask != -math.inf
    live = allowed.any(-1, keepdim=True)
    bias = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
    return torch.where(live, bias, 0.0), live


def only_live(attended: Tensor, live: Tensor) -> Tensor:
    return attended if is_constant(live) and live.all() else attended * live.to(attended.dtype)


def _grouped_product(rows: Tensor, shared: Tensor) -> Tensor:
    """Each head of `shared` serves a group of heads, whose rows are stacked to spare a copy."""
    (*batch, heads, length, width), groups = rows.shape, shared.shape[-3]
    if same_size(heads, groups):
        return rows @ shared
    if not is_static(shared.shape):
        repeated = shared.unsqueeze(-3).expand(*batch, groups, heads // groups, *shared.shape[-2:])
        return rows @ repeated.reshape(*batch, heads, *shared.shape[-2:])
    stacked = rows.reshape(*batch, groups, heads // groups * length, width)
    return (stacked @ shared).reshape(*batch, heads, length, shared.shape[-1])
