"""Ops that only Arm's rewrites make, since a rule takes an op with one output."""

import torch
from torch import Tensor


@torch.library.custom_op("lowerdeck_arm::kth_smallest", mutates_args=())
def _kth_smallest(x: Tensor, k: int) -> Tensor:
    """Of the last axis, which is kept. `k` counts from one."""
    return x.kthvalue(k, -1, keepdim=True).values


@_kth_smallest.register_fake
def _(x: Tensor, k: int) -> Tensor:
    return x.new_empty([*x.shape[:-1], 1])


@torch.library.custom_op("lowerdeck_arm::label_of_largest", mutates_args=())
def _label_of_largest(x: Tensor, labels: Tensor) -> Tensor:
    """That of the first largest value of the last axis, which is kept. Labels rise along it."""
    return labels.expand(x.shape).gather(-1, x.argmax(-1, keepdim=True))


@_label_of_largest.register_fake
def _(x: Tensor, labels: Tensor) -> Tensor:
    return labels.new_empty([*x.shape[:-1], 1])


KTH_SMALLEST = torch.ops.lowerdeck_arm.kth_smallest.default
LABEL_OF_LARGEST = torch.ops.lowerdeck_arm.label_of_largest.default
