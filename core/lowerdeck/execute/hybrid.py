"""Runs a .pte whose delegates the Python runtime lacks.

The saved program is cut at each delegate call, and at the jumps around one. The stock runtime runs
the instructions in between, as methods of their own, and the delegate's backend serves the call.
Delegates that the stock runtime has, such as a fallback target's, stay among those instructions.
"""

import copy
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.errors import ExecutionError
from lowerdeck.execute.own_kernels import in_pytorch, needs_pytorch
from lowerdeck.execute.stock import StockExecutor, stock_delegates
from lowerdeck.pte import (
    Pte,
    TensorInfo,
    describe_value,
    offset_of,
    schema,
)
from lowerdeck.pte.container import DTYPES, SCALAR_TYPES, write_pte
from lowerdeck.pte.lifetimes import VIEW, WRITE_ROW, arguments_of, kernel_called, tensors_among

_ALIGNMENT = 64
_STATE_ARENA = 2
_NUMBERS = {schema.Int: torch.int64, schema.Bool: torch.bool, schema.Double: torch.float64}


@dataclass(frozen=True)
class DelegateSite:
    """One delegate call, as the .pte describes it."""

    backend_id: str
    blob: bytes
    compile_specs: Mapping[str, bytes]
    named_data: Mapping[str, bytes]
    tensors: Sequence[TensorInfo]  # inputs, then outputs; only the blob says how many of each

    @classmethod
    def of(cls, pte: Pte, plan: Any, call: Any) -> "DelegateSite":
        delegate = plan.delegates[call.delegate_index]
        return cls(
            delegate.id,
            bytes(pte.file.program.backend_delegate_data[delegate.processed.index].data),
            {spec.key: bytes(spec.value) for spec in delegate.compile_specs},
            pte.named_data,
            [describe_value(plan.values[index].val) for index in call.args],
        )


@dataclass(frozen=True)
class Server:
    """A backend's stand-in for one delegate call."""

    input_count: int
    run: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]


# Does its part on a method's values, by their indices. It gives the next stage's position, if any.
_Stage = Callable[[dict[int, Any]], int | None]


class HybridExecutor:
    """`backends` maps a delegate id to a function that prepares a server for one call."""

    def __init__(self, pte: Pte, backends: Mapping[str, Callable[[DelegateSite], Server]]) -> None:
        if others := sorted(set(pte.delegates) - set(backends) - set(stock_delegates())):
            raise ExecutionError(f"{others[0]} cannot run beside {', '.join(backends)}", "load")
        self._pte, self._backends = pte, backends
        self._segments: list[Any] = []
        self._in_arena = {name: _in_state_arena(pte, plan) for name, plan in pte.plans.items()}
        self._arena: dict[int, torch.Tensor] = {}  # by offset
        self._stages = {name: self._split(copy.deepcopy(plan)) for name, plan in pte.plans.items()}
        self._values: dict[str, dict[int, Any]] = {}
        program = dataclasses.replace(pte.file.program, execution_plan=self._segments)
        data = write_pte(dataclasses.replace(pte.file, program=program))
        self._host = StockExecutor(data, stateless=True)

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        plan, (setup, stages) = self._pte.plans[method], self._stages[method]
        if method not in self._values:
            setup(self._values.setdefault(method, {}))
        values, shared = self._values[method], self._in_arena[method]
        for offset, index in shared.items():
            own = values[index]
            first = own if plan.values[index].val.data_buffer_idx else torch.zeros_like(own)
            values[index] = self._arena.get(offset, first).reshape(own.shape)
        values.update(zip(plan.inputs, inputs, strict=True))
        position: int | None = 0
        while position is not None:
            position = stages[position](values)
        self._arena.update((offset, values[index]) for offset, index in shared.items())
        return [values[index] for index in plan.outputs]

    def _split(self, plan: Any) -> tuple[_Stage, dict[int, _Stage]]:
        """A stage that gives the buffers' first values, and the others by their positions."""
        calls = [instruction.instr_args for instruction in plan.chains[0].instructions]
        servers = {
            id(c): self._server(plan, c)
            for c in calls
            if isinstance(c, schema.DelegateCall)
            and plan.delegates[c.delegate_index].id in self._backends
        }
        for at, call in enumerate(calls):
            if (name := kernel_called(plan, call)) and needs_pytorch(name):
                # Like a delegate's, its arguments then end with its outputs, each given once.
                calls[at] = dataclasses.replace(call, args=call.args[:-1])
                servers[id(calls[at])] = Server(*in_pytorch(name))
        written = {c.args[0] for c in calls if kernel_called(plan, c).endswith("_")} - set(
            plan.inputs
        )
        state = sorted({*written, *self._in_arena[plan.name].values()})
        calls = _with_explicit_views(plan, calls, servers, state)
        _separate_memory(plan)
        plan.operators.append(schema.Operator("aten::_local_scalar_dense", ""))
        results = (index for index in map(_result, calls) if index is not None)
        numbers = {index for index in results if type(plan.values[index].val) in _NUMBERS}
        touched = [
            {*tensors_among(plan, x := arguments_of(c)), *_numbers(plan, x, numbers)} for c in calls
        ]
        last_use = _last_uses(calls, touched) | dict.fromkeys([*state, *plan.outputs], len(calls))
        driven = _driven(calls, {at for at, call in enumerate(calls) if id(call) in servers})
        landings = (getattr(calls[at], "destination_instruction", 0) for at in driven)
        starts = sorted({0, len(calls), *driven, *(at + 1 for at in driven), *landings})
        stacks = {call.args[0] for call in calls if kernel_called(plan, call) == WRITE_ROW}
        stages, known = dict[int, _Stage](), {*plan.inputs, *state}
        for start, end in itertools.pairwise(starts):
            seen, call = set[int]().union(*touched[start:end]), calls[start]
            own = {index for index in seen if index in numbers or not _is_fixed(plan, index)}
            if start not in driven:
                body = [_retargeted(each, (-start).__add__) for each in calls[start:end]]
                live = {index for index in own if last_use[index] >= end}
                stages[start] = self._segment(plan, body, own & (known | stacks), live, end)
                known |= live
            elif id(call) in servers:
                stages[start] = self._served(plan, call, servers[id(call)], end)
                known |= own
            else:
                stages[start] = self._jump(plan, call, end, is_known=bool(own))
        fixed = {index for index in plan.outputs if index not in known}
        stages[len(calls)] = self._segment(plan, [], (), fixed, None)
        return self._segment(plan, [], (), state, None), stages

    def _served(self, plan: Any, call: Any, server: Server, then: int) -> _Stage:
        reads, writes = (
            call.args[: server.input_count],
            tensors_among(plan, call.args[server.input_count :]),
        )
        fixed = {index for index in tensors_among(plan, reads) if _is_fixed(plan, index)}
        constants = self._segment(plan, [], (), fixed, None)

        def read(values: dict[int, Any], index: int) -> Any:
            value = plan.values[index].val if index >= 0 else schema.Null()
            if isinstance(value, schema.IntList | schema.TensorList | schema.OptionalTensorList):
                return [read(values, item) for item in value.items]
            return values[index] if index in values else describe_value(value)

        def run(values: dict[int, Any]) -> int:
            constants(values)
            for index, x in zip(writes, server.run([read(values, i) for i in reads]), strict=True):
                values[index] = x.clone(memory_format=torch.contiguous_format)
            return then

        return run

    def _jump(self, plan: Any, call: Any, otherwise: int, is_known: bool) -> _Stage:
        test = call.cond_value_index
        constant = self._segment(plan, [], (), [test] * (not is_known), None)

        def run(values: dict[int, Any]) -> int:
            constant(values)
            return otherwise if values[test] else call.destination_instruction

        return run

    def _segment(
        self, plan: Any, calls: list[Any], reads: Iterable[int], writes: Iterable[int], then: Any
    ) -> _Stage:
        """Some instructions as a method. That takes a number only as a tensor."""
        reads, writes, name = sorted(reads), sorted(writes), f"segment_{len(self._segments)}"
        if not writes:
            return lambda values: then
        inputs, unpacking = list(reads), list[Any]()
        for at, index in enumerate(reads):
            if kind := _NUMBERS.get(type(plan.values[index].val)):
                inputs[at] = _new_scalar(plan, kind)
                unpacking.append(schema.KernelCall(len(plan.operators) - 1, [inputs[at], index]))
        calls = [*unpacking, *(_retargeted(call, len(unpacking).__add__) for call in calls)]
        # The runtime sets up every delegate that a method lists, so each lists only its own.
        delegates = list[Any]()
        for at, call in enumerate(calls):
            if isinstance(call, schema.DelegateCall):
                calls[at] = dataclasses.replace(call, delegate_index=len(delegates))
                delegates.append(plan.delegates[call.delegate_index])
        instructions = list(map(schema.Instruction, calls))
        chain = dataclasses.replace(plan.chains[0], instructions=instructions, stacktrace=None)
        self._segments.append(
            dataclasses.replace(
                plan, name=name, inputs=inputs, outputs=writes, chains=[chain], delegates=delegates
            )
        )

        def given(values: dict[int, Any], index: int, holder: int) -> Any:
            like = describe_value(plan.values[holder].val)
            if index not in values:  # Only a branch that was not taken writes it before.
                return torch.zeros(like.shape, dtype=like.dtype)
            return (
                values[index] if index == holder else torch.tensor(values[index], dtype=like.dtype)
            )

        def run(values: dict[int, Any]) -> Any:
            arguments = [given(values, *pair) for pair in zip(reads, inputs, strict=True)]
            values.update(zip(writes, self._host.run(name, arguments), strict=True))
            return then

        return run

    def _server(self, plan: Any, call: Any) -> Server:
        site = DelegateSite.of(self._pte, plan, call)
        return self._backends[site.backend_id](site)


def _in_state_arena(pte: Pte, plan: Any) -> dict[int, int]:
    """The buffer at each offset of the arena that methods share. Views of it come later."""
    found: dict[int, int] = {}
    for index, entry in enumerate(plan.values if len(pte.plans) > 1 else ()):
        place = getattr(entry.val, "allocation_info", None)
        if place and place.memory_id == _STATE_ARENA:
            found.setdefault(offset_of(place), index)
    return found


def _driven(calls: Sequence[Any], served: set[int]) -> set[int]:
    """The positions of the served calls, and of the jumps that no one segment can hold."""
    jumps = {at: c.destination_instruction for at, c in enumerate(calls) if _is_jump(c)}
    found, count = set(served), -1
    while len(found) > count:
        count, edges = len(found), {*found, *(at + 1 for at in found)}
        edges |= {jumps[at] for at in found - served}
        for at, to in jumps.items():
            if any(min(at, to) < edge < max(at + 1, to) for edge in edges):
                found.add(at)
    return found


def _last_uses(calls: Sequence[Any], touched: Sequence[set[int]]) -> dict[int, int]:
    """What a loop reads from before, and the stacks that it fills, last for all of its rounds."""
    last = {index: at for at, indices in enumerate(touched) for index in indices}
    for end, call in enumerate(calls):
        if _is_jump(call) and (start := call.destination_instruction) <= end:
            for index in set[int]().union(*touched[:start]) & set[int]().union(*touched[start:end]):
                last[index] = max(last[index], end + 1)
    return last


def _is_jump(call: Any) -> bool:
    return isinstance(call, schema.JumpFalseCall)


def _result(call: Any) -> int | None:
    return None if _is_jump(call) else next(reversed(arguments_of(call)), None)


def _numbers(plan: Any, indices: Sequence[int], computed: Container[Any]) -> list[int]:
    values = ((index, plan.values[index].val) for index in indices)
    flat = (i for at, v in values for i in (v.items if isinstance(v, schema.IntList) else [at]))
    return [index for index in flat if index in computed]


def _new_scalar(plan: Any, dtype: torch.dtype) -> int:
    sizes = plan.non_const_buffer_sizes
    tensor = schema.Tensor(scalar_type=SCALAR_TYPES[dtype], sizes=[], dim_order=b"")
    tensor.allocation_info = schema.AllocationDetails(1, sizes[1] % 2**32, sizes[1] >> 32)
    sizes[1] += _ALIGNMENT
    plan.values.append(schema.EValue(tensor))
    return len(plan.values) - 1


def _is_fixed(plan: Any, index: int) -> bool:
    value = plan.values[index].val
    return not isinstance(value, schema.Tensor) or (
        value.data_buffer_idx > 0 and not value.allocation_info
    )


def _retargeted(call: Any, change: Callable[..., int]) -> Any:
    if not isinstance(call, schema.JumpFalseCall):
        return call
    return dataclasses.replace(call, destination_instruction=change(call.destination_instruction))


def _with_explicit_views(
    plan: Any, calls: list[Any], servers: Mapping[int, Server], state: list[int]
) -> list[Any]:
    """Make every view a copy. The emitter writes no instruction for a static view: it only gives
    the view its base's place in memory, so the base is whatever was last written there."""
    plan.operators.append(schema.Operator("aten::view_copy", "out"))
    view_copy, result, position = len(plan.operators) - 1, list[Any](), []

    def place(index: int) -> Any:
        allocation = plan.values[index].val.allocation_info
        return allocation and dataclasses.astuple(allocation)

    defined = {*tensors_among(plan, plan.inputs), *state}
    # A slice or a concatenation may start where another tensor does.
    holders = defaultdict[Any, list[int]](list)
    for index in defined:
        holders[place(index)].append(index)
    for call in calls:
        position.append(len(result))
        arguments, server = arguments_of(call), servers.get(id(call))
        outputs = arguments[server.input_count :] if server else arguments[-1:]
        outputs = arguments[:1] if kernel_called(plan, call) == WRITE_ROW else outputs
        written = [] if isinstance(call, schema.JumpFalseCall) else tensors_among(plan, outputs)
        # Only its blob says which arguments a stock delegate writes. Any new one may be a view,
        # and filling an output like one does no harm.
        is_opaque = isinstance(call, schema.DelegateCall) and not server
        for index in dict.fromkeys(tensors_among(plan, arguments)):
            if index in defined or index in written or not place(index):
                continue
            fitting = (x for x in reversed(holders[place(index)]) if _may_view(plan, x, index))
            if (base := next(fitting, None)) is None:
                continue
            if not is_opaque or _holds_as_much(plan, base, index):
                first = len(plan.values)
                plan.values += [
                    schema.EValue(schema.Int(size)) for size in plan.values[index].val.sizes
                ]
                plan.values.append(
                    schema.EValue(schema.IntList(list(range(first, len(plan.values)))))
                )
                result.append(
                    schema.KernelCall(view_copy, [base, len(plan.values) - 1, index, index])
                )
        if is_opaque:
            written = [i for i in tensors_among(plan, arguments) if i not in defined and place(i)]
        is_view = kernel_called(plan, call) == VIEW
        result.append(
            schema.KernelCall(view_copy, [*call.args, call.args[-1]]) if is_view else call
        )
        defined.update(written)
        for index in written:
            holders[place(index)].append(index)
    position.append(len(result))
    return [_retargeted(call, position.__getitem__) for call in result]


def _may_view(plan: Any, base: int, view: int) -> bool:
    a, b = (describe_value(plan.values[index].val) for index in (base, view))
    return a.dtype == b.dtype and (a.dynamic or math.prod(a.shape) == math.prod(b.shape))


def _holds_as_much(plan: Any, first: int, second: int) -> bool:
    a, b = (describe_value(plan.values[index].val) for index in (first, second))
    is_static = not (a.dynamic or b.dynamic)
    return is_static and (a.dtype, math.prod(a.shape)) == (b.dtype, math.prod(b.shape))


def _separate_memory(plan: Any) -> None:
    """With memory of its own, any tensor can be the input or the output of a method."""
    offset = 0
    for index, entry in enumerate(plan.values):
        if not _is_fixed(plan, index):
            entry.val.allocation_info = schema.AllocationDetails(1, offset % 2**32, offset >> 32)
            size = math.prod(entry.val.sizes) * DTYPES[entry.val.scalar_type].itemsize
            offset += (size // _ALIGNMENT + 1) * _ALIGNMENT
    plan.non_const_buffer_sizes = [0, offset]
