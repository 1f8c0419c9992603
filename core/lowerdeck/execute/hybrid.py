"""Runs a .pte whose delegates the Python runtime lacks.

The saved program is cut at each delegate call. The stock runtime runs the instructions in between,
as methods of their own, and the delegate's backend serves the call. Delegates that the stock
runtime has, such as a fallback target's, stay among those instructions.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.errors import ExecutionError
from lowerdeck.execute.stock import StockExecutor, stock_delegates
from lowerdeck.pte import (
    Pte,
    TensorInfo,
    describe_value,
    is_built_in,
    kernel_name,
    offset_of,
    schema,
)
from lowerdeck.pte.container import DTYPES, write_pte

_VIEW = "executorch_prim::et_view.default"
_WRITE_ROW = "executorch_prim::et_copy_index.tensor"
_ALIGNMENT = 64
_STATE_ARENA = 2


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


@dataclass
class _Stage:
    run: Callable[[list[Any]], Sequence[Any]]
    reads: list[int]
    writes: list[int]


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
        plan, (setup, *stages) = self._pte.plans[method], self._stages[method]
        if method not in self._values:
            self._values[method] = dict(zip(setup.writes, setup.run([]), strict=True))
        values, shared = self._values[method], self._in_arena[method]
        for offset, index in shared.items():
            own = values[index]
            first = own if plan.values[index].val.data_buffer_idx else torch.zeros_like(own)
            values[index] = self._arena.get(offset, first).reshape(own.shape)
        values.update(zip(plan.inputs, inputs, strict=True))
        for stage in stages:
            results = stage.run([values[index] for index in stage.reads])
            values.update(zip(stage.writes, results, strict=True))
        self._arena.update((offset, values[index]) for offset, index in shared.items())
        return [values[index] for index in plan.outputs]

    def _split(self, plan: Any) -> list[_Stage]:
        """The first stage gives the buffers' initial values, and is run once."""
        calls = [instruction.instr_args for instruction in plan.chains[0].instructions]
        servers = {
            id(c): self._server(plan, c)
            for c in calls
            if isinstance(c, schema.DelegateCall)
            and plan.delegates[c.delegate_index].id in self._backends
        }
        written = {c.args[0] for c in calls if _name(plan, c).endswith("_")} - set(plan.inputs)
        state = sorted({*written, *self._in_arena[plan.name].values()})
        calls = _with_explicit_views(plan, calls, servers, state)
        _separate_memory(plan)
        touched = [_tensors(plan, _arguments(call)) for call in calls]
        last_use = {index: at for at, indices in enumerate(touched) for index in indices}
        # No method can take a size as an input, so each segment works the earlier ones out again.
        sizes = [at for at, call in enumerate(calls) if _computes_size(plan, call)]
        lasting = [*state, *plan.outputs, *(index for at in sizes for index in touched[at])]
        last_use.update(dict.fromkeys(lasting, len(calls)))

        stages, known, start = [self._segment(plan, [], [], state)], {*plan.inputs, *state}, 0
        for end in [*(at for at, call in enumerate(calls) if id(call) in servers), len(calls)]:
            earlier = [at for at in sizes if at < start]
            seen = {index for at in [*earlier, *range(start, end)] for index in touched[at]}
            handed = calls[end].args if end < len(calls) else plan.outputs
            fixed = {index for index in handed if index not in known and _is_fixed(plan, index)}
            live = {
                index for index in seen if last_use[index] >= end and not _is_fixed(plan, index)
            }
            body = [calls[at] for at in earlier]
            body += [_retargeted(call, (len(earlier) - start).__add__) for call in calls[start:end]]
            stages.append(self._segment(plan, body, sorted(seen & known), sorted(live | fixed)))
            known |= live
            if end < len(calls):
                server = servers[id(calls[end])]
                stages.append(
                    _Stage(
                        _contiguous(server),
                        handed[: server.input_count],
                        handed[server.input_count :],
                    )
                )
                known |= set(stages[-1].writes)
            start = end + 1
        return stages

    def _segment(self, plan: Any, calls: list[Any], reads: list[int], writes: list[int]) -> _Stage:
        # The runtime sets up every delegate that a method lists, so each lists only its own.
        delegates, calls = list[Any](), list(calls)
        for at, call in enumerate(calls):
            if isinstance(call, schema.DelegateCall):
                calls[at] = dataclasses.replace(call, delegate_index=len(delegates))
                delegates.append(plan.delegates[call.delegate_index])
        name, instructions = f"segment_{len(self._segments)}", list(map(schema.Instruction, calls))
        chain = dataclasses.replace(plan.chains[0], instructions=instructions, stacktrace=None)
        self._segments.append(
            dataclasses.replace(
                plan, name=name, inputs=reads, outputs=writes, chains=[chain], delegates=delegates
            )
        )
        return _Stage(lambda inputs: self._host.run(name, inputs) if writes else [], reads, writes)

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


def _contiguous(server: Server) -> Callable[[list[Any]], list[Any]]:
    return lambda inputs: [
        x.clone(memory_format=torch.contiguous_format) for x in server.run(inputs)
    ]


def _is_fixed(plan: Any, index: int) -> bool:
    value = plan.values[index].val
    return not isinstance(value, schema.Tensor) or (
        value.data_buffer_idx > 0 and not value.allocation_info
    )


def _arguments(call: Any) -> list[int]:
    """The values that an instruction names. What it writes comes last."""
    if isinstance(call, schema.MoveCall):
        return [call.move_from, call.move_to]
    return (
        [call.cond_value_index]
        if isinstance(call, schema.JumpFalseCall)
        else getattr(call, "args", [])
    )


def _tensors(plan: Any, indices: Sequence[int]) -> list[int]:
    lists = (schema.TensorList, schema.OptionalTensorList)
    values = [(index, plan.values[index].val) for index in indices]
    flat = [i for index, v in values for i in (v.items if isinstance(v, lists) else [index])]
    return [i for i in flat if i >= 0 and isinstance(plan.values[i].val, schema.Tensor)]


def _name(plan: Any, call: Any) -> str:
    return kernel_name(plan.operators[call.op_index]) if isinstance(call, schema.KernelCall) else ""


def _computes_size(plan: Any, call: Any) -> bool:
    return is_built_in(_name(plan, call)) and "::et_" not in _name(plan, call)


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

    defined = {*_tensors(plan, plan.inputs), *state}
    holders = {place(index): index for index in defined}
    for call in calls:
        position.append(len(result))
        arguments, server = _arguments(call), servers.get(id(call))
        outputs = arguments[server.input_count :] if server else arguments[-1:]
        outputs = arguments[:1] if _name(plan, call) == _WRITE_ROW else outputs
        written = [] if isinstance(call, schema.JumpFalseCall) else _tensors(plan, outputs)
        # Only its blob says which arguments a stock delegate writes. Any new one may be a view,
        # and filling an output like one does no harm.
        is_opaque = isinstance(call, schema.DelegateCall) and not server
        for index in dict.fromkeys(_tensors(plan, arguments)):
            base = holders.get(place(index)) if place(index) else None
            if index in defined or index in written or base is None:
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
            written = [i for i in _tensors(plan, arguments) if i not in defined and place(i)]
        is_view = _name(plan, call) == _VIEW
        result.append(
            schema.KernelCall(view_copy, [*call.args, call.args[-1]]) if is_view else call
        )
        defined.update(written)
        holders.update((place(index), index) for index in written)
    position.append(len(result))
    return [_retargeted(call, position.__getitem__) for call in result]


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
