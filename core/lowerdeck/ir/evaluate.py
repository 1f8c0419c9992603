"""Runs a program in PyTorch, on flat inputs, leaving the program and the inputs as they were."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Interpreter, Node

from lowerdeck.constants import stored_tensor
from lowerdeck.errors import first_line
from lowerdeck.ir.draws import pinning
from lowerdeck.ir.nodes import leaves, map_nested
from lowerdeck.ir.program import user_outputs
from lowerdeck.ir.regions import CLOSERS, Region, Regions, end_loop, has_regions
from lowerdeck.ir.state import Sharing

Visitor = Callable[[Node, Any], None]


class ModelRefuses(Exception):
    """The user's own model raised, as opposed to our code around it."""


@contextlib.contextmanager
def as_refusal() -> Iterator[None]:
    """For `around_model`, where the model may not take its inputs."""
    try:
        yield
    except Exception as error:  # A model refuses in whatever way it likes.
        raise ModelRefuses(first_line(error)) from error


class Evaluator(Interpreter):
    """Calling it is like calling the model: buffers keep their values from call to call."""

    def __init__(self, program: ExportedProgram, visit: Visitor | None = None) -> None:
        super().__init__(program.graph_module)
        self.extra_traceback = False
        self._program, self._visit = program, visit
        self._specs = program.graph_signature.input_specs
        self._state = {
            spec.target: stored_tensor(program, spec)
            for spec in self._specs
            if spec.kind != InputKind.USER_INPUT
        }
        self.sharing = Sharing()
        self.around_model: Callable[[], Any] = contextlib.nullcontext  # covers the ops alone
        self.around_draws = pinning(program)
        self.overrides: Mapping[Node, Callable[..., Any]] = {}  # in place of these nodes' ops
        self.inputs_after: list[Any] = []  # the last call's inputs, with what it wrote to them
        # Whether it also runs what the data skips, so that each op gets some values.
        self.runs_skipped: Callable[[Node], bool] = lambda opener: False
        self._is_guessing = False
        self.regions = Regions(self.graph) if has_regions(self.graph) else None
        if self.regions:
            self.user_to_last_uses = self.regions.last_uses()
        self._in_place = any(map(_writes_in_place, program.graph.nodes))
        if self._in_place:
            self._state = map_nested(private_copy, self._state)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        self.inputs_after = [private_copy(value) for value in inputs]
        given = iter(self.inputs_after)
        for name, data in self.sharing.written().items():
            # Lowering may have given the buffer another type or shape, or dropped it.
            if (own := self._state.get(name)) is not None:
                self._state[name] = data.to(own.dtype, copy=self._in_place).reshape(own.shape)
        flat = [
            next(given) if s.kind == InputKind.USER_INPUT else self._state[s.target]
            for s in self._specs
        ]
        with torch.no_grad():
            values = leaves(self.run(*flat, enable_io_processing=False))
        for value, spec in zip(values, self._program.graph_signature.output_specs, strict=True):
            if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
                self._state[spec.target] = value
            elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                names = [s.arg.name for s in self._specs if s.kind == InputKind.USER_INPUT]
                self.inputs_after[names.index(str(spec.target))] = private_copy(value)
        slots = self.sharing.slots.items()
        self.sharing.values.update(
            {s: self._state[name] for name, s in slots if name in self._state}
        )
        return map_nested(private_copy, user_outputs(self._program, values))

    def run(self, *flat: Any, **options: Any) -> Any:
        if self.regions is None:
            return super().run(*flat, **options)
        self.env, self.args_iter = {}, iter(flat)
        self.run_region(self.regions.top)
        return self.env[self.graph.output_node()]

    def run_region(self, region: Region) -> None:
        for node in region.nodes:
            self.env[node] = self.close(node) if node.target in CLOSERS else self.run_node(node)
            for spent in self.user_to_last_uses.get(node, ()):
                self.env.pop(spent, None)

    def close(self, closer: Node) -> list[Any]:
        """Runs a condition or a loop, and gives its results."""
        assert self.regions is not None
        inner = self.regions.closed_by(closer)
        if closer.target is end_loop:
            return self._loop(*inner)
        for region in inner:
            test, taken_if, operands, _ = self._read(region.opener.args)  # type: ignore[union-attr]
            if bool(test) == taken_if:
                found = self._enter(region, operands)
            else:
                self._guess(region, operands)
        return found

    def _loop(self, region: Region) -> list[Any]:
        test, carried, rows, fixed = self._read(region.opener.args)  # type: ignore[union-attr]
        kept: list[list[Any]] = []
        if not (rows or test):
            self._guess(region, [*carried, *fixed])
        while len(kept) < len(rows[0]) if rows else test and not (self._is_guessing and kept):
            found = self._enter(region, [*carried, *(x[len(kept)] for x in rows), *fixed])
            test = rows or found.pop(0)
            carried = found[: len(carried)]
            kept.append(found[len(carried) :])
        return [*carried, *map(torch.stack, zip(*kept, strict=True))]

    def _enter(self, region: Region, operands: list[Any]) -> list[Any]:
        self.env[region.opener] = [True, *operands]  # type: ignore[index]
        self.run_region(region)
        return self._read(region.results)

    def _guess(self, region: Region, operands: list[Any]) -> None:
        """The test may be there to keep these operands out, so nothing here has to end or work."""
        if region.opener and self.runs_skipped(region.opener):
            was_guessing, self._is_guessing = self._is_guessing, True
            with contextlib.suppress(IndexError, RuntimeError):
                self._enter(region, operands)
            self._is_guessing = was_guessing

    def _read(self, arguments: Any) -> Any:
        return map_nested(lambda x: self.env[x] if isinstance(x, Node) else x, arguments)

    def run_node(self, node: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        with self.around_model(), self.around_draws():
            value = getattr(self, node.op)(self.overrides.get(node, node.target), args, kwargs)
        if self._visit:
            self._visit(node, value)
        return value


def private_copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _writes_in_place(node: Node) -> bool:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return True
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
