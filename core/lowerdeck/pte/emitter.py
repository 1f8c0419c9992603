"""Writes a program from its methods' host graphs, which consist of kernel and delegate calls."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from lowerdeck import constants
from lowerdeck.errors import InputError
from lowerdeck.ir.buckets import BUCKETS, by_method
from lowerdeck.ir.guards import Guards, tests_of
from lowerdeck.ir.nodes import arg, aten, is_tensor
from lowerdeck.ir.program import (
    inputs_with_specs,
    is_channels_last,
    is_text,
    placeholders,
    results,
    user_inputs,
)
from lowerdeck.ir.shapes import TensorType, is_static, settled
from lowerdeck.ir.state import is_shared
from lowerdeck.options import Feeding
from lowerdeck.pte import calls, notes
from lowerdeck.pte.assembler import Assembler, Ref, Storage, upper_bound
from lowerdeck.pte.container import PteFile, write_pte
from lowerdeck.pte.feeding import Piece, feed, tokens_input
from lowerdeck.pte.guards import GuardWriter
from lowerdeck.pte.instructions import DebugInfo, GraphWriter
from lowerdeck.pte.memory import Block
from lowerdeck.pte.state_arena import StateArena, has_flag, keep_own_state_private, state_arena

# The constant method that asks for the whole arena of shared state, and returns its size.
STATE_METHOD = "get_shared_state_bytes"
_CHANNELS_LAST = (0, 2, 3, 1)


@dataclass(frozen=True)
class Emitted:
    file: PteFile
    debug: dict[str, dict[int, DebugInfo]]  # by method, and by the position of a call

    def to_bytes(self) -> bytes:
        return write_pte(self.file)


def emit_program(
    programs: Mapping[str, ExportedProgram],
    banks: Sequence[int] = (),
    constant_methods: Mapping[str, Any] | None = None,
    guards: Mapping[str, Guards] | None = None,
    feeding: Feeding | None = None,
) -> Emitted:
    """`banks` are the sizes of the memories that tensors may be in. `guards` are by method."""
    keep_own_state_private(programs)
    storage, state, debug, sharing = Storage(), state_arena(programs), {}, set()
    plans, guards = storage.file.program.execution_plan, guards or {}
    for name, own in by_method({key: key for key in programs}).items():
        code, debug[name] = Assembler(storage), dict[int, DebugInfo]()
        buffers: dict[str, Ref] = {}
        writers = [
            _MethodWriter(code, programs[key], guards.get(key), state, banks, debug[name], buffers)
            for key in own
        ]
        if feeding and name == "forward":
            inputs, outputs = _in_pieces(code, writers, feeding)
        elif len(own) > 1:
            outputs = _by_size(code, writers, inputs := _inputs_of_all(code, writers))
        else:
            outputs = writers[0].write(inputs := writers[0].inputs())
        plans.append(code.finish(name, [x for x in inputs if x is not None], outputs, banks))
        if any(is_shared(node) for key in own for node in placeholders(programs[key].graph)):
            sharing.add(name)
    size = state.size + storage.overread
    for plan in plans if state.size else ():
        # Asking for none of the arena, a method loads only where it gets the one that all share,
        # which is as large as any method asks for. With one of its own it would be silently wrong.
        plan.non_const_buffer_sizes.append(0 if plan.name in sharing else size)
    plans += [_constant_method(storage, *pair) for pair in (constant_methods or {}).items()]
    if sharing:
        plans.append(_constant_method(storage, STATE_METHOD, size))
        plans[-1].non_const_buffer_sizes = [0, *[0] * len(banks or [0]), size]
    storage.file.named_data |= notes.about(programs)
    return Emitted(storage.file, debug)


def _constant_method(storage: Storage, name: str, value: Any) -> Any:
    code = Assembler(storage)
    outputs = [
        code.constant(leaf) if isinstance(leaf, torch.Tensor) else code.variable(leaf)
        for leaf in pytree.tree_leaves(value)
    ]
    plan = code.finish(name, [], outputs)
    plan.non_const_buffer_sizes = [0]
    return plan


def _inputs_of_all(code: Assembler, buckets: Sequence["_MethodWriter"]) -> list[Any]:
    columns = zip(
        *([n.meta.get("val") for n in user_inputs(x.program)] for x in buckets), strict=True
    )
    inputs = [None if is_text(likes[0]) else _holding_any(code, likes, True) for likes in columns]
    code.keep([each for each in inputs if each is not None], -1)
    return inputs


def _by_size(code: Assembler, buckets: Sequence["_MethodWriter"], inputs: list[Any]) -> list[Ref]:
    """Writes each bucket behind a test of the inputs' sizes. Any other size fails."""
    names = [node.name for node in user_inputs(buckets[0].program)]
    if len({str(each.program.graph_module.meta.get(notes.INTEGER_IO)) for each in buckets}) > 1:
        raise InputError("each bucket has scales of its own, so integer_io cannot have buckets")
    checks = GuardWriter(code, dict(zip(names, inputs, strict=True)))
    tests, ends = tests_of([each.program for each in buckets]), []
    checks.write(" or ".join(tests))
    outputs = [
        _holding_any(code, x) for x in zip(*(each.returned for each in buckets), strict=True)
    ]
    for bucket, test in zip(buckets, tests, strict=True):
        to_next = code.jump(unless=checks.holds(test))
        own = zip(inputs, user_inputs(bucket.program), strict=True)
        found = bucket.write([code.alias(ref, node.meta.get("val")) for ref, node in own])
        for value, output in zip(found, outputs, strict=True):
            code.copy(value, output)
        ends.append(code.jump())
        code.land(to_next)
    for jump in ends:
        code.land(jump)
    return outputs


def _in_pieces(
    code: Assembler, buckets: Sequence["_MethodWriter"], feeding: Feeding
) -> tuple[list[Any], list[Ref]]:
    inputs = [tokens_input(code, feeding), *_inputs_of_all(code, buckets)[1:]]
    code.keep(inputs, -1)
    outputs = [
        _holding_any(code, x) for x in zip(*(each.returned for each in buckets), strict=True)
    ]
    code.keep(outputs, code.position)

    def piece(bucket: _MethodWriter) -> Piece:
        def write(given: list[Any]) -> None:
            for value, output in zip(bucket.write(given), outputs, strict=True):
                code.copy(value, output)

        tokens = user_inputs(bucket.program)[0].meta["val"]
        listed = bucket.program.graph_module.meta.get(BUCKETS, ())
        if isinstance(size := settled(tokens.shape[1]), int):
            return Piece(tokens, [size], write)
        return Piece(tokens, [each[size.node.expr] for each in listed], write)

    feed(code, feeding, inputs, list(map(piece, buckets)))
    return inputs, outputs


def _holding_any(code: Assembler, likes: Sequence[Any], is_input: bool = False) -> Ref:
    """A value that can be like any one of these."""
    if not isinstance(likes[0], torch.Tensor):
        return code.variable(0 if isinstance(likes[0], torch.SymInt) else likes[0])
    if len({each.ndim for each in likes}) > 1:
        raise InputError("an output's number of dimensions differs between the buckets")
    shapes = {tuple(map(upper_bound, each.shape)) for each in likes}
    largest = TensorType(tuple(map(max, zip(*shapes, strict=True))), likes[0].dtype)
    ref = code.tensor(largest, order=_CHANNELS_LAST * (is_input and is_channels_last(likes[-1])))
    if len(shapes) > 1 or not is_static(likes[0].shape):
        code.make_resizable(ref)
    return ref


class _MethodWriter:
    """Adds what a method has and a body has not: inputs, guards, buffers and outputs."""

    def __init__(
        self,
        code: Assembler,
        program: ExportedProgram,
        guards: Guards | None,
        state: StateArena,
        banks: Sequence[int],
        debug: dict[int, DebugInfo],
        buffers: dict[str, Ref],
    ) -> None:
        """`buffers` holds, by name, those that the method's buckets have in common."""
        self._code, self.program, self._state, self._banks = code, program, state, banks
        self._guards, self._buffers = guards, buffers
        self._graph = GraphWriter(code, program.graph_module, debug)

    def inputs(self) -> list[Any]:
        given = user_inputs(self.program)
        return [None if is_text(node.meta.get("val")) else self._input(node) for node in given]

    def write(self, inputs: Sequence[Any]) -> list[Ref]:
        """Gives the values that the method returns."""
        code, graph, program = self._code, self._graph, self.program
        written = constants.mutated_targets(program)
        graph.values |= zip(user_inputs(program), inputs, strict=True)
        if self._guards:
            checks = GuardWriter(code, dict(zip(self._guards.names, inputs, strict=True)))
            for guard in self._guards.on_runtime:
                checks.write(guard)
        for node, spec in inputs_with_specs(program):
            if spec.kind != InputKind.USER_INPUT:
                data = constants.stored_tensor(program, spec)
                is_buffer = spec.target in written
                graph.values[node] = (
                    self._buffer(node, str(spec.target), data) if is_buffer else code.constant(data)
                )

        outputs, writes = self._outputs_and_writes()
        graph.own_inputs = set(user_inputs(program)).difference(writes)
        code.is_tight |= calls.PEAK in program.graph_module.meta
        # A reshape that is only stored need not copy, unless another store may change its base.
        graph.copied -= {
            node
            for node in writes.values()
            if node.target is aten.view_copy.default and arg(node).op != "placeholder"
        }.difference(outputs)
        due = self._when_to_write(writes)
        for node in program.graph.nodes:
            graph.write(node)
            for holder in due.get(node, ()):
                self._store(graph.values[writes[holder]], graph.values[holder])
        return list(map(code.literal, graph.read(outputs)))

    @property
    def returned(self) -> list[Any]:
        """The `meta["val"]` of each output."""
        return [x.meta["val"] if isinstance(x, Node) else x for x in self._outputs_and_writes()[0]]

    def _outputs_and_writes(self) -> tuple[list[Any], dict[Node, Node]]:
        """What the method returns, and the new value of each buffer or input that it writes."""
        program, outputs, writes = self.program, [], {}
        inputs = {node.name: node for node in placeholders(program.graph)}
        buffers = {spec.target: node for node, spec in inputs_with_specs(program)}
        pairs = zip(results(program.graph), program.graph_signature.output_specs, strict=True)
        for result, spec in pairs:
            if spec.kind == OutputKind.USER_INPUT_MUTATION:
                outputs.append(holder := inputs[str(spec.target)])
                writes[holder] = result
            elif spec.kind != OutputKind.USER_OUTPUT:
                writes[buffers[spec.target]] = result
            elif not is_text(result):
                outputs.append(result)
        return outputs, {holder: new for holder, new in writes.items() if new is not holder}

    def _input(self, node: Node) -> Ref:
        value: Any = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            raise InputError(
                f"input {node.name} is a dynamic number, and the runtime takes a number only at "
                "the value that it was exported with: pass it as a tensor"
            )
        if not is_tensor(node):
            return self._code.variable(value)
        ref = self._code.tensor(value, order=_CHANNELS_LAST if is_channels_last(value) else ())
        self._code.keep([ref], -1)
        return ref

    def _buffer(self, node: Node, name: str, first: torch.Tensor) -> Ref:
        code, offset = self._code, self._state.offsets.get(node)

        def in_state_arena(like: torch.Tensor, offset: int) -> Ref:
            arena = len(self._banks or [0]) + 1
            return code.tensor(like, Block(like.nbytes, arena=arena, offset=offset))

        if name not in self._buffers:
            self._buffers[name] = (
                code.tensor(first) if offset is None else in_state_arena(first, offset)
            )
        ref = self._buffers[name]
        code.keep([ref], -1)
        code.keep([ref], math.inf)
        if offset is not None and has_flag(node):
            true = torch.tensor([True])
            flag = in_state_arena(true, offset + first.nbytes)
            to_fill, to_end = code.jump(unless=flag), code.jump()
            code.land(to_fill)
            self._store(code.constant(first), ref)
            self._store(code.constant(true), flag)
            code.land(to_end)
        elif node.meta[calls.INITIALIZED]:
            code.initialize(ref, first)
        return ref

    def _store(self, value: Ref, holder: Ref) -> None:
        if self.program.graph_module.meta.get(calls.LACKS_COPY):
            self._code.copy(value, holder)
        else:
            self._code.call("aten::copy_", holder, value, False, holder)

    def _when_to_write(self, writes: Mapping[Node, Node]) -> dict[Node, list[Node]]:
        """A new value is stored as soon as nothing reads the old one, which frees its memory."""
        order = {node: position for position, node in enumerate(self.program.graph.nodes)}
        due = defaultdict(list)
        for holder, value in writes.items():
            aliases = [holder, *filter(self._graph.is_view, holder.users)]
            readers = [user for each in aliases for user in each.users if user.op != "output"]
            due[max([value, *readers], key=order.__getitem__)].append(holder)
        return due
