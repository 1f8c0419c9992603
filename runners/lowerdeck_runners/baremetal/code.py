"""What a kernel's Python half writes its C calls into, and the sets that kernels come in."""

import contextlib
import fnmatch
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from lowerdeck.errors import require
from lowerdeck_runners.baremetal import syntax
from lowerdeck_runners.baremetal.tensors import Tensor, c_type, dense_strides

ALIGNMENT = 16
# Both are pointers that the firmware may change when it starts.
ARENA, SCRATCH = "arena", "SCRATCH"
_MAX_AXES = 16  # LD_MAX_AXES

# Called with a `Code`, then the op's arguments in the order of its schema, outputs included.
Emit = Callable[..., None]
E = TypeVar("E", bound=Emit)


class Variable(str):
    """The name in C of a whole number that instructions write."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Kernel:
    emit: Emit
    functions: tuple[str, ...]  # patterns for the C functions that `--kernel` keeps in an image


@dataclass(frozen=True)
class Ports:
    """Where in its scratch a delegate takes its inputs, and then leaves its outputs."""

    input_count: int
    offsets: Sequence[int]


@dataclass
class KernelSet:
    """Kernels and delegates by name, with their C files. Sets add up with `|`.

    Each header declares the functions, all named ld_..., of the .c file of the same name.
    """

    files: dict[str, bytes] = field(default_factory=dict)
    kernels: dict[str, Kernel] = field(default_factory=dict)
    # By delegate id: called with a `Code`, a `hybrid.DelegateSite`, and the inputs and outputs.
    delegates: dict[str, Emit] = field(default_factory=dict)
    drivers: dict[str, str] = field(default_factory=dict)  # the CMake target that each one needs
    ports: dict[str, Callable[[Any], Ports]] = field(default_factory=dict)  # from its site

    @classmethod
    def from_folder(cls, folder: Path) -> "KernelSet":
        return cls({path.name: path.read_bytes() for path in sorted(folder.glob("*.[ch]"))})

    def add(self, *names: str, functions: str = "") -> Callable[[E], E]:
        def register(emit: E) -> E:
            self.kernels.update(dict.fromkeys(names, Kernel(emit, tuple(functions.split()))))
            return emit

        return register

    def __or__(self, other: "KernelSet") -> "KernelSet":
        return KernelSet(
            self.files | other.files,
            self.kernels | other.kernels,
            self.delegates | other.delegates,
            self.drivers | other.drivers,
            self.ports | other.ports,
        )

    def headers(self) -> dict[str, str]:
        """For each C function, the header that declares it."""
        return {
            function: name
            for name, text in self.files.items()
            if name.endswith(".h")
            for declared in re.findall(r"^ld_(?:row_function|status) ([^;(]+)", text.decode(), re.M)
            for function in re.findall(r"\w+", declared)
        }

    def functions_of(self, kernel: str) -> list[str]:
        patterns, known = self.kernels[kernel].functions, self.headers()
        return sorted({name for pattern in patterns for name in fnmatch.filter(known, pattern)})

    def sources_for(self, headers: Sequence[str]) -> list[str]:
        """The .c files behind these headers, and behind those that they include."""
        reached, waiting = set[str](), list(headers)
        while waiting:
            name = waiting.pop()
            if name in self.files and name not in reached:
                reached.add(name)
                waiting += re.findall(r'#include "(.+)"', self.files[name].decode(errors="replace"))
                waiting.append(name.removesuffix(".h") + ".c")
        return sorted(name for name in reached if name.endswith(".c"))


@dataclass
class Needs:
    """What the steps written so far need from the rest of the program."""

    headers: Mapping[str, str]
    functions: set[str] = field(default_factory=set)
    constants: dict[bytes, str] = field(default_factory=dict)
    scratch_bytes: int = 0
    data_prefix: str = "model_data"
    # The position in its method and the title of each op, if they are to be profiled.
    steps: list[tuple[int, str]] | None = None
    is_measuring: bool = False  # only the RAM is wanted, so weights need no packing

    def address(self, tensor: Tensor) -> str:
        """A constant takes up flash only once something points to it."""
        base = tensor.memory
        if isinstance(base, bytes):
            base = self.constants.setdefault(base, f"{self.data_prefix}_{len(self.constants)}")
        return f"{base} + {tensor.offset}" if tensor.offset else base


class Code:
    """The C statements of one instruction. A kernel refuses with `require`."""

    def __init__(self, needs: Needs, scratch_taken: int = 0) -> None:
        self.lines: list[str] = []
        self._needs, self._scratch_used = needs, aligned(scratch_taken)
        self.is_measuring = needs.is_measuring

    def has(self, function: str) -> bool:
        return function in self._needs.headers

    def expression(self, value: Any) -> str:
        """A `Tensor` is its address, a `str` is C, and a sequence is an initializer."""
        if isinstance(value, Tensor):
            return f"(void *)({self._needs.address(value)})"
        if isinstance(value, list | tuple):
            return syntax.literal([self.expression(item) for item in value])
        return syntax.literal(value)

    def declare(self, c_type: str, items: Sequence[Any]) -> str:
        """A constant array. Returns its name, which also points to its first item."""
        name = f"{c_type.removeprefix('ld_').removesuffix('_t')}_{len(self.lines)}"
        values = self.expression(list(items))
        # Only an array that does not point into the arena can be in flash.
        storage = "const" if re.search(rf"\(({ARENA}|{SCRATCH})\b", values) else "static const"
        self.lines.append(f"{storage} {c_type} {name}[] = {values};")
        return name

    def call(self, function: str, *arguments: Any) -> None:
        """Call a function that returns an `ld_status`."""
        self._needs.functions.add(function)
        self.lines.append(f"LD_TRY({function}({', '.join(map(self.expression, arguments))}));")

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A dense tensor that lasts until the end of this instruction."""
        tensor = Tensor(SCRATCH, self._scratch_used, dtype, tuple(shape), dense_strides(shape))
        self._scratch_used += aligned(tensor.nbytes)
        self._needs.scratch_bytes = max(self._needs.scratch_bytes, self._scratch_used, ALIGNMENT)
        return tensor

    def walk(
        self,
        function: str,
        *operands: Tensor,
        options: str | None = None,
        shape: Sequence[int] | None = None,
        lanes: bool = False,
    ) -> None:
        """Apply a row function to operands that broadcast to `shape`, by default the first one's.

        With `lanes`, each row is the whole last dimension. Otherwise the longest run is the row.
        """
        require(self.has(function), f"there is no C function {function}")
        if self.is_measuring:
            return
        shape = operands[0].shape if shape is None else shape
        steps = zip(*(operand.expand(shape).steps for operand in operands), strict=True)
        axes: list[_Axis] = list(zip(shape, steps, strict=True))
        if 0 in (shape[:-1] if lanes else shape):
            return
        if lanes:
            axes = [*_joined(axes[:-1]), axes[-1]]
        else:
            axes = _joined(sorted(axes, key=lambda axis: -abs(axis[1][0])))
            axes += [] if axes else [(1, (0,))]
            axes.append(axes.pop(max(range(len(axes)), key=lambda i: (_worth(axes[i]), i))))
        require(len(axes) <= _MAX_AXES, f"it has more than {_MAX_AXES} dimensions")
        self._needs.functions.add(function)
        padded = [*operands, *[None] * (4 - len(operands))]
        self.call("ld_walk", function, self.declare("ld_axis", axes), len(axes), *padded, options)

    def copy(self, out: Tensor, source: Tensor | float) -> None:
        """Broadcast and convert."""
        if not isinstance(source, Tensor) or (source.is_constant and source.numel == 1):
            source = self.typed(source, out.dtype)
        if source.dtype != out.dtype:
            types = self.declare("ld_cast_types", [(c_type(out.dtype), c_type(source.dtype))])
            self.walk("ld_cast", out, source, options=types)
        elif not source.is_same_as(out):
            self.walk(f"ld_copy_{out.dtype.itemsize}", out, source)

    def typed(self, value: Tensor | float, dtype: torch.dtype) -> Tensor:
        """A tensor or a number, as a tensor of `dtype`. Constants are converted here and now."""
        if not isinstance(value, Tensor):
            widest = torch.float64 if isinstance(value, float) else torch.int64
            return Tensor.constant(torch.tensor(value, dtype=widest).to(dtype))
        return value if value.dtype == dtype else self._copied(value, dtype)

    def dense(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or tensor.dtype
        return tensor if tensor.is_dense and tensor.dtype == dtype else self._copied(tensor, dtype)

    def reshaped(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        try:
            return tensor.reshape(shape)
        except RuntimeError:
            return self.dense(tensor).reshape(shape)

    @contextlib.contextmanager
    def result(self, out: Tensor, dtype: torch.dtype, dense: bool = False) -> Iterator[Tensor]:
        """Somewhere to compute `out` as `dtype`: itself if it can be, or else scratch memory."""
        direct = out.dtype == dtype and (out.is_dense or not dense)
        target = out if direct else self.scratch(out.shape, dtype)
        yield target
        self.copy(out, target)

    def _copied(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.is_constant:
            return Tensor.constant(tensor.values().to(dtype))
        copy = self.scratch(tensor.shape, dtype)
        self.copy(copy, tensor)
        return copy


_Axis = tuple[int, tuple[int, ...]]


def _joined(axes: Sequence[_Axis]) -> list[_Axis]:
    """Without axes of size one, and with those that run on in every operand's memory as one."""
    joined: list[_Axis] = []
    for size, steps in (axis for axis in axes if axis[0] != 1):
        if joined and joined[-1][1] == tuple(size * step for step in steps):
            size *= joined.pop()[0]
        joined.append((size, steps))
    return joined


def _worth(axis: _Axis) -> int:
    """Starting a row costs about as much as a few elements, so past that, length is no gain."""
    return min(axis[0], 16)
