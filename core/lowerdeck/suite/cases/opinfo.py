"""Cases from PyTorch's own database of operators, in float32."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowerdeck.suite.cases import Case
from lowerdeck.suite.cases.tools import Lambda

# Random, sparse, masked and uninitialized ops, and those that need a GPU.
_LEFT_OUT = re.compile(
    r"rand|dropout|rrelu|bernoulli|multinomial|cauchy|exponential|geometric|uniform|(log_)?normal\b"
    r"|fractional_|_lowrank|sparse|^masked\.|empty|resize_|jiterator"
)


def cases(samples: int = 2) -> Iterator[Case]:
    """Some of each op's samples, evenly spaced among those whose tensors have several values."""
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if torch.float32 in op.supported_dtypes("cpu") and not _LEFT_OUT.search(op.full_name):
            for number in range(samples):
                build = functools.partial(_sample, op, (2 * number + 1) / (2 * samples))
                yield Case(f"opinfo/{op.full_name}/{number}", build)


def _sample(op: Any, place: float) -> tuple[Any, ...]:
    calls = [(x.input, x.args, x.kwargs) for x in op.sample_inputs("cpu", torch.float32)]
    calls = [each for each in calls if _has_values(each)] or calls
    flat, structure = pytree.tree_flatten(calls[int(place * len(calls))])

    def call(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        values = [next(given) if isinstance(x, torch.Tensor) else x for x in flat]
        first, args, kwargs = pytree.tree_unflatten(values, structure)
        return op.op(first, *args, **kwargs)

    return Lambda(call), tuple(x.detach().clone() for x in flat if isinstance(x, torch.Tensor))


def _has_values(call: Any) -> bool:
    sizes = [x.numel() for x in pytree.tree_leaves(call) if isinstance(x, torch.Tensor)]
    return not sizes or (all(sizes) and max(sizes) > 1)
