"""The fixed sizes that one method is compiled for, and inputs brought to those sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# The key, in a graph module's metadata, of the value of each dynamic size in each bucket.
BUCKETS = "lowerdeck.buckets"
# By an input's position among the flat ones, and by its axis.
Sizes = Mapping[tuple[int, int], int]


class BucketName(str):
    """The name of a method at one size, such as "forward[n=16]"."""

    method: str


def method_of(name: str) -> str:
    """The name that the runtime knows a method, or one bucket of it, by."""
    return name.method if isinstance(name, BucketName) else name


def bucket_name(method: str, dims: Mapping[str, int]) -> BucketName:
    name = BucketName(f"{method}[{', '.join(f'{dim}={size}' for dim, size in dims.items())}]")
    name.method = method
    return name


def by_method(named: Mapping[str, Any]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for name, each in named.items():
        found.setdefault(method_of(name), []).append(each)
    return found


def resized(inputs: Sequence[Any], sizes: Sizes) -> list[Any]:
    found = list(inputs)
    for (position, axis), size in sizes.items():
        found[position] = continued(found[position], axis, size)
    return found


def repeated(x: Tensor, dim: int, length: int) -> Tensor:
    return x.index_select(dim, torch.arange(length) % x.shape[dim])


def continued(x: Tensor, dim: int, length: int) -> Tensor:
    """Positions count on, since writing to one twice has no certain result."""
    if length == x.shape[dim] or not counts_up(x, dim):
        return x if length == x.shape[dim] else repeated(x, dim, length)
    steps = torch.arange(length, dtype=x.dtype).reshape(-1, *[1] * (x.ndim - dim - 1))
    return x.narrow(dim, 0, 1) + steps


def counts_up(x: Tensor, dim: int) -> bool:
    return x.dtype in (torch.int32, torch.int64) and bool((x.diff(dim=dim) == 1).all())
