"""Writes one method of a .pte as a C function."""

import contextlib
import dataclasses
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.errors import (
    InputError,
    LoweringError,
    Refusal,
    UnsupportedError,
    first_line,
    require,
)
from lowerdeck.execute.hybrid import DelegateSite
from lowerdeck.pte import Pte, describe_value, kernel_name, notes, schema
from lowerdeck.pte.lifetimes import VIEW, WRITE_ROW, Lifetime, calls_of, kernel_called
from lowerdeck_runners.baremetal import syntax
from lowerdeck_runners.baremetal.code import ARENA, SCRATCH, Code, KernelSet, Needs, Variable
from lowerdeck_runners.baremetal.folding import folded
from lowerdeck_runners.baremetal.memory import Memory, Place, in_scratch
from lowerdeck_runners.baremetal.tensors import Tensor, dense_strides

__all__ = ["VIEW", "Method", "MethodWriter", "Port"]


@dataclass(frozen=True)
class Port:
    """A tensor that a method takes or returns. One of integers for real numbers has a scale."""

    tensor: Tensor
    scale: float = 0.0
    zero_point: int = 0


@dataclass
class Method:
    name: str
    inputs: list[Any]  # a `Tensor` for each tensor, and the fixed value of anything else
    outputs: list[Any]
    ports: tuple[list[Port], list[Port]]  # the tensors among the inputs, and among the outputs
    setup: list[str]  # statements that give its mutable buffers their first values
    body: list[str]


class MethodWriter:
    def __init__(
        self, pte: Pte, name: str, kernels: KernelSet, needs: Needs, memory: Memory
    ) -> None:
        self._pte, self._plan, self._kernels, self._needs = pte, pte.plans[name], kernels, needs
        self._memory, self._calls, self._setup = memory, calls_of(self._plan), Code(needs)
        self._moved_to = {c.move_to for c in self._calls if isinstance(c, schema.MoveCall)}
        named = [
            (kernel_called(self._plan, call), getattr(call, "args", [])) for call in self._calls
        ]
        # The runtime grows these as a loop fills them, and in the end they are whole.
        self._stacks = {args[0] for name, args in named if name == WRITE_ROW}
        computed = {args[-1] for name, args in named if name.endswith(".Scalar")} | self._moved_to
        self._variables = {
            index: Variable(f"number_{index}")
            for index in sorted(computed)
            if isinstance(self._plan.values[index].val, schema.Int | schema.Bool)
        }
        self._tensors: dict[int, Tensor] = {}
        self._folded: dict[int, Tensor] = {}
        self._places: dict[int, Place] = {}
        self._in_scratch: dict[Lifetime, int] = {}

    def write(self, custom: Container[str] = ()) -> Method:
        """`custom` names the kernels that must really be called, even on constants."""
        plan, body = (
            self._plan,
            [f"int32_t {name} = 0; (void){name};" for name in self._variables.values()],
        )
        self._folded = folded(plan, self._value, custom)
        self._tensors |= self._folded
        self._in_scratch = in_scratch(plan, self._delegates_ports())
        moved = {i: (SCRATCH, at) for each, at in self._in_scratch.items() for i in each.indices}
        self._places = self._memory.places(plan, {*self._folded, *self._moved_to, *moved}) | moved
        inputs = [self._value(index) for index in plan.inputs]
        jumps = [c for c in self._calls if isinstance(c, schema.JumpFalseCall)]
        labels = {jump.destination_instruction for jump in jumps}
        for position, call in enumerate([*self._calls, None]):
            body += [f"step_{position}:;"] if position in labels else []
            body += self._step(position, call) if call else []
        outputs = [self._value(index) for index in plan.outputs]
        ports = self._ports("inputs", inputs), self._ports("outputs", outputs)
        return Method(plan.name, inputs, outputs, ports, self._setup.lines, body)

    def _delegates_ports(self) -> dict[int, Any]:
        """Methods share the scratch, so one of several keeps its tensors out of it."""
        calls = {at: x for at, x in enumerate(self._calls) if isinstance(x, schema.DelegateCall)}
        sites = {at: DelegateSite.of(self._pte, self._plan, call) for at, call in calls.items()}
        is_alone = sum(bool(calls_of(each)) for each in self._pte.plans.values()) == 1
        if not (is_alone and all(x.backend_id in self._kernels.ports for x in sites.values())):
            return {}
        return {at: self._kernels.ports[site.backend_id](site) for at, site in sites.items()}

    def _ports(self, side: str, values: list[Any]) -> list[Port]:
        tensors = [value for value in values if isinstance(value, Tensor)]
        try:
            noted = notes.read(self._pte.file, notes.INTEGER_IO, {}).get(self._plan.name)
            pairs = zip(tensors, noted[side] if noted else [None] * len(tensors), strict=True)
            return [Port(x, float(grid[0]), int(grid[1])) if grid else Port(x) for x, grid in pairs]
        except (AttributeError, LookupError, TypeError, ValueError):
            raise InputError(
                f"the program is corrupt: its {side} do not fit their scales"
            ) from None

    def _step(self, position: int, call: Any) -> list[str]:
        alive = (at + x.size for x, at in self._in_scratch.items() if x.first <= position <= x.last)
        code = Code(
            self._needs, 0 if isinstance(call, schema.DelegateCall) else max(alive, default=0)
        )
        if self._needs.is_measuring:
            # A call that this library cannot make is the user's own, or for another runtime.
            with contextlib.suppress(Refusal, KeyError, InputError):
                self._instruction(code, call)
            return []
        title = self._title(call)
        try:
            self._instruction(code, call)
        except Refusal as refusal:
            raise UnsupportedError(f"cannot generate {title}: {refusal}") from None
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, InputError):
                raise
            raise LoweringError(f"cannot generate {title}: {first_line(error)}", "build") from error
        if not code.lines:
            return []
        if (steps := self._needs.steps) is not None:
            code.lines.append(f"ld_step_done({len(steps)});")
            steps.append((position, title))
        return [syntax.comment(title), "{", *(f"  {line}" for line in code.lines), "}"]

    def _title(self, call: Any) -> str:
        if isinstance(call, schema.KernelCall):
            name, indices = kernel_name(self._plan.operators[call.op_index]), call.args[:-1]
        elif isinstance(call, schema.DelegateCall):
            name, indices = self._plan.delegates[call.delegate_index].id, call.args
        else:
            return "control flow"
        values = [self._plan.values[index].val for index in indices]
        shown = [str(describe_value(v)) for v in values if isinstance(v, schema.Tensor)]
        return f"{name}({', '.join(shown)})"

    def _instruction(self, code: Code, call: Any) -> None:
        if isinstance(call, schema.KernelCall):
            self._kernel_call(code, call)
        elif isinstance(call, schema.DelegateCall):
            self._delegate_call(code, call)
        elif isinstance(call, schema.MoveCall) and call.move_to in self._variables:
            source = code.expression(self._value(call.move_from))
            code.lines.append(f"{self._variables[call.move_to]} = {source};")
        elif isinstance(call, schema.MoveCall):
            require(isinstance(self._value(call.move_to), Tensor), "it chooses between numbers")
            code.copy(self._value(call.move_to), self._value(call.move_from))
        elif isinstance(call, schema.JumpFalseCall) and call.cond_value_index in self._variables:
            test: str = self._variables[call.cond_value_index]
            code.lines.append(f"if (!{test}) goto step_{call.destination_instruction};")
        elif isinstance(call, schema.JumpFalseCall):
            flag = code.typed(self._value(call.cond_value_index), torch.bool)
            require(flag.numel == 1, "its condition has several elements")
            test = f"!*(const uint8_t *){code.expression(flag)}"
            code.lines.append(f"if ({test}) goto step_{call.destination_instruction};")

    def _kernel_call(self, code: Code, call: Any) -> None:
        """The last argument is the returned value, which only repeats the outputs."""
        name, (*given, returned) = kernel_name(self._plan.operators[call.op_index]), call.args
        if returned in self._folded:
            return
        arguments = [self._value(index) for index in given]
        if name == VIEW:
            shape = tuple(self._plan.values[returned].val.sizes)
            require(arguments[0].is_dense, "it is a view of a tensor that is not contiguous")
            self._tensors[returned] = arguments[0].reshape(shape)
            return
        arguments += [self._variables[returned]] if returned in self._variables else []
        self._kernels.kernels[name].emit(code, *arguments)
        if name.endswith("_"):
            self._tensors[returned] = arguments[0]

    def _delegate_call(self, code: Code, call: Any) -> None:
        delegate = self._plan.delegates[call.delegate_index]
        site = DelegateSite.of(self._pte, self._plan, call)
        self._kernels.delegates[delegate.id](code, site, [self._value(i) for i in call.args])

    def _value(self, index: int) -> Any:
        value = self._plan.values[index].val
        if isinstance(value, schema.Tensor):
            if index not in self._tensors:
                self._tensors[index] = self._placed(index, value)
            return self._tensors[index]
        if isinstance(value, schema.IntList | schema.TensorList | schema.OptionalTensorList):
            return [self._value(item) if item >= 0 else None for item in value.items]
        return self._variables.get(index) or describe_value(value)

    def _placed(self, index: int, value: Any) -> Tensor:
        info, extra, place = describe_value(value), value.extra_tensor_info, value.allocation_info
        # The stock runtime can run such a program, in the RAM that its bounds need.
        if info.dynamic and index not in self._stacks and not self._needs.is_measuring:
            raise InputError(
                f"{self._plan.name} has a tensor of dynamic shape ({info}), and firmware is "
                "generated for static shapes only"
            )
        if extra and extra.location == schema.TensorDataLocation.EXTERNAL:
            raise InputError(f"the weights {extra.fully_qualified_name} are not inside the .pte")
        strides = dense_strides(info.shape, list(value.dim_order))
        tensor = Tensor(b"", 0, info.dtype, info.shape, strides)
        if value.data_buffer_idx and not place:
            return _holding(tensor, self._pte.file.program.constant_buffer[value.data_buffer_idx])
        # For one without a place, the runtime would borrow the caller's memory or another tensor's.
        name, offset = self._places.get(index) or self._memory.take(ARENA, tensor.nbytes)
        placed = dataclasses.replace(tensor, memory=name, offset=offset)
        if value.data_buffer_idx:
            first = _holding(tensor, self._pte.file.mutable_data[value.data_buffer_idx])
            self._setup.copy(placed, first)
        return placed


def _holding(tensor: Tensor, buffer: Any) -> Tensor:
    if len(buffer.storage) < tensor.nbytes:
        raise InputError(f"the program is corrupt: a constant is too short for {tensor}")
    return dataclasses.replace(tensor, memory=bytes(buffer.storage[: tensor.nbytes]))
