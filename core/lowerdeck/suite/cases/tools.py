"""Helpers for writing cases in a line each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lowerdeck.suite.cases import Case

# A shape stands for normal noise of that shape, and a function makes an input itself.
Input = tuple[int, ...] | Callable[[], torch.Tensor]


class Lambda(nn.Module):
    """Calls a function on its inputs, and then on its own modules and buffers by keyword."""

    def __init__(self, function: Callable[..., Any], **parts: Any) -> None:
        super().__init__()
        self.function, self._names = function, list(parts)
        for name, part in parts.items():
            (self.add_module if isinstance(part, nn.Module) else self.register_buffer)(name, part)

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs, **{name: getattr(self, name) for name in self._names})


def trained(model: nn.Module) -> nn.Module:
    """Give norms values far from the identity, which would hide a wrong fold."""
    norms = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.PReLU)
    for module in model.modules():
        for name, tensor in module.state_dict().items() if isinstance(module, norms) else ():
            if name in ("weight", "running_var"):
                tensor.uniform_(0.4, 1.8)
            elif name in ("bias", "running_mean"):
                tensor.normal_(0, 0.5)
    return model.eval()


def positive(*shape: int) -> Input:
    return lambda: torch.rand(shape) * 3 + 0.5


def integers(low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Input:
    return lambda: torch.randint(low, high, shape, dtype=dtype)


def booleans(*shape: int) -> Input:
    return lambda: torch.rand(shape) > 0.5


class Group(list[Case]):
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def module(
        self,
        name: str,
        make: Callable[[], nn.Module],
        *inputs: Input,
        dynamic: dict[int, int] | None = None,
    ) -> None:
        """`dynamic` gives upper bounds for some dimensions, which all inputs then share."""

        def build() -> tuple[Any, ...]:
            model = trained(make())
            values = tuple(given() if callable(given) else torch.randn(given) for given in inputs)
            if not dynamic:
                return model, values
            shapes = torch.export.ShapesCollection()
            dims = {
                axis: torch.export.Dim(f"size{axis}", min=2, max=most)
                for axis, most in dynamic.items()
            }
            for value in values:
                shapes[value] = dims
            return model, values, shapes.dynamic_shapes(model, values)

        self.append(Case(f"{self._prefix}/{name}", build))

    def function(
        self, name: str, function: Callable[..., Any], *inputs: Input, **options: Any
    ) -> None:
        self.module(name, lambda: Lambda(function), *inputs, **options)
