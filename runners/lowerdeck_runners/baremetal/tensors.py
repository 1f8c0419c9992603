"""A tensor as the generator sees it: a strided view of a C array, or of known bytes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lowerdeck.errors import require

_TYPE_NAMES = (
    *("bool", "uint8", "int8", "uint16", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64"),
)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def c_type(dtype: torch.dtype) -> str:
    """The `ld_type` of tensor.h."""
    require(dtype_name(dtype) in _TYPE_NAMES, f"no kernel takes {dtype_name(dtype)}")
    return f"LD_{dtype_name(dtype).upper()}"


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """`order` lists the dimensions from the outermost in memory."""
    strides, size = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], size = size, size * max(shape[dim], 1)
    return tuple(strides)


def as_bytes(values: torch.Tensor) -> bytes:
    flat = values.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def from_bytes(data: bytes, dtype: torch.dtype) -> torch.Tensor:
    whole = bytearray(data[: len(data) - len(data) % dtype.itemsize])
    return torch.frombuffer(whole, dtype=dtype) if whole else torch.empty(0, dtype=dtype)


@dataclass(frozen=True)
class Tensor:
    memory: str | bytes  # the name of a C array, or a constant's contents
    offset: int  # in bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    @classmethod
    def constant(cls, values: torch.Tensor) -> "Tensor":
        shape = tuple(values.shape)
        return cls(as_bytes(values), 0, values.dtype, shape, dense_strides(shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def is_constant(self) -> bool:
        return isinstance(self.memory, bytes)

    @property
    def is_dense(self) -> bool:
        """Whether it is contiguous, in the order of its dimensions."""
        triples = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or have == want for size, have, want in triples)

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides in bytes."""
        return tuple(stride * self.dtype.itemsize for stride in self.strides)

    def is_same_as(self, other: "Tensor") -> bool:
        """Whether each element of both has the same address."""
        is_alike = self.shape == other.shape and self.is_dense and other.is_dense
        return (
            dataclasses.replace(self, strides=other.strides if is_alike else self.strides) == other
        )

    def values(self) -> torch.Tensor:
        """What a constant holds."""
        assert isinstance(self.memory, bytes)
        return self.read(self.memory[self.offset :])

    def read(self, data: bytes) -> torch.Tensor:
        """The tensor whose memory holds `data`."""
        return from_bytes(data, self.dtype).as_strided(self.shape, self.strides)

    def meta(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    def view(self, function: Callable[..., torch.Tensor], *args: object) -> "Tensor":
        """The view that a PyTorch function, such as `torch.permute`, makes of this tensor."""
        return self.viewed_as(function(self.meta(), *args))

    def viewed_as(self, meta: torch.Tensor) -> "Tensor":
        offset = self.offset + int(meta.storage_offset()) * self.dtype.itemsize
        return Tensor(self.memory, offset, self.dtype, tuple(meta.shape), tuple(meta.stride()))

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        """Raises `RuntimeError` where PyTorch's `view` would. `Code.reshaped` copies instead."""
        return self.view(torch.Tensor.view, list(shape))

    def permute(self, order: Sequence[int]) -> "Tensor":
        return self.view(torch.permute, list(order))

    def narrow(self, dim: int, start: int, length: int) -> "Tensor":
        return self.view(torch.narrow, dim, start, length)

    def expand(self, shape: Sequence[int]) -> "Tensor":
        missing = len(shape) - self.ndim
        if missing < 0 or any(
            have not in (1, want) for have, want in zip(self.shape, shape[missing:], strict=True)
        ):
            raise ValueError(f"{self} does not broadcast to {list(shape)}")
        kept = (0 if size == 1 else s for size, s in zip(self.shape, self.strides, strict=True))
        return dataclasses.replace(self, shape=tuple(shape), strides=(*[0] * missing, *kept))

    def along(self, dim: int, ndim: int) -> "Tensor":
        """A vector, shaped to broadcast along one dimension of a tensor of rank `ndim`."""
        return self.reshape([-1, *[1] * (ndim - 1 - dim % ndim)])

    def flip(self, dims: Sequence[int]) -> "Tensor":
        """PyTorch has no negative strides, so this must be the last view that is taken."""
        strides, offset = list(self.strides), self.offset
        for dim in dims if self.ndim else ():
            offset += (self.shape[dim] - 1) * self.steps[dim]
            strides[dim] = -strides[dim]
        return dataclasses.replace(self, offset=offset, strides=tuple(strides))

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"
