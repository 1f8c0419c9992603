"""Replaces one node with whatever a plain PyTorch function does.

The function gets constants as real tensors, so arithmetic on weights simply happens. Every other
tensor is a `Traced` stand-in, and each op that touches one is put in canonical form and recorded.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch._ops import OpOverload
from torch._prims_common import make_contiguous_strides_for
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, _ShapeEnvGuardError
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lowerdeck.errors import LowerdeckError, LoweringError, Refusal, first_line
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.lengths import name_as_before, new_symbols
from lowerdeck.ir.nodes import (
    functional_variant,
    is_composite,
    is_random,
    is_tensor,
    leaves,
    map_nested,
    op_name,
    spell_out,
)
from lowerdeck.ir.origin import key_of
from lowerdeck.ir.questions import SizeQuestions
from lowerdeck.ir.shapes import TensorType, is_static, settled

Function = Callable[..., Any]
_current: ContextVar["Tracer"] = ContextVar("tracer")


class Traced(torch.Tensor):
    """Stands for the value of a node. It is always contiguous: the graph has no strides."""

    node: Node
    is_private = False  # no view and no caller shares it, so it may be written to
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, node: Node, editor: Editor | None = None) -> "Traced":
        value = node.meta["val"]
        shape = [settled(size) for size in value.shape]
        strides = None if is_static(shape) else _row_major_strides(shape, value.dtype, editor)
        self = torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=value.dtype, storage_size=0
        )
        self.node = node
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _current.get().dispatch(op, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({self.node.name})"


def _row_major_strides(shape: list[Any], dtype: torch.dtype, editor: Editor | None) -> Any:
    if editor is None:
        return make_contiguous_strides_for(shape)
    return editor.types.val_for(TensorType(tuple(shape), dtype)).stride()


class _VaryingFactories(TorchDispatchMode):
    """Catches ops that vary without a traced operand, such as `zeros(n)` and `rand(3)`."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_known((args, kwargs)) and not is_random(op):
            return op(*args, **(kwargs or {}))
        return _current.get().dispatch(op, args, kwargs or {})


class _Mutation(Exception):
    pass


# What is raised on asking a dynamic size a question whose answer varies.
_GUARDS = (GuardOnDataDependentSymNode, _ShapeEnvGuardError)
_EXPECTED = (Refusal, LowerdeckError, _Mutation, *_GUARDS)


def _call_ours(function: Function, op: Any, args: Any, kwargs: Any) -> Any:
    """A form or a rewrite may refuse. Anything else that it raises is a bug, and stops lowering."""
    try:
        return function(*args, **kwargs)
    except _EXPECTED:
        raise
    except Exception as error:
        culprit = f"{op_name(function)}, which rewrites {op_name(op)},"
        raise LoweringError(f"{culprit} has a bug: {first_line(error)}") from error


def from_pytorch(decomposition: Function) -> Function:
    """PyTorch's decompositions raise all sorts of things on operands that they do not cover."""

    @functools.wraps(decomposition)
    def refusing(*args: Any, **kwargs: Any) -> Any:
        try:
            result = decomposition(*args, **kwargs)
        except _EXPECTED:
            raise
        except Exception as error:
            raise Refusal(first_line(error)) from error
        if result is NotImplemented:
            raise Refusal("PyTorch does not take it apart for these operands")
        return result

    return refusing


class Tracer:
    """Records ops into an editor's graph. `forms` says how each op is to be written."""

    def __init__(self, editor: Editor, forms: Mapping[Any, Function]) -> None:
        self.editor, self.forms = editor, forms
        self.like: Node

    def expand(self, node: Node, function: Function, fold: bool = True) -> tuple[Any, list[Node]]:
        """Trace `function` on the node's arguments, just before the node.

        Returns what is to replace the node, and the new nodes. Nothing is left if it refuses.
        """
        mark = node.prev
        args, kwargs = map_nested(lambda value: self.wrap(value, fold), (node.args, node.kwargs))
        try:
            with self.editor.graph.inserting_before(node):
                with new_symbols(self.editor.fake_mode.shape_env) as fresh:
                    result = self._trace(node, function, args, kwargs)
                if fresh:
                    name_as_before(fresh, result, node.meta.get("val"))
                result = map_nested(self.unwrap, result)
        except Refusal:
            self.undo(mark, node)
            raise
        pieces = between(mark, node)
        stem = f"{key_of(node)}/{op_name(node.target)}/{op_name(function)}"
        for index, piece in enumerate(pieces):
            if piece is not result:
                piece.meta["key"] = f"{stem}{index}"
        return result, pieces

    def _trace(self, node: Node, function: Function, args: Any, kwargs: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return _call_ours(function, node.target, args, kwargs)

        try:
            with contextlib.suppress(_Mutation), self.recording(node):
                return call(*args, **kwargs)
            with self.recording(node):
                return from_pytorch(torch.func.functionalize(call))(*args, **kwargs)
        except _Mutation as error:
            raise Refusal(str(error)) from None
        except _GUARDS:
            raise Refusal("what it does depends on a dynamic size") from None

    def undo(self, mark: Node, node: Node) -> None:
        for piece in reversed(between(mark, node)):
            self.editor.graph.erase_node(piece)

    @contextlib.contextmanager
    def recording(self, like: Node) -> Iterator[None]:
        self.like = like
        token = _current.set(self)
        try:
            # Below autograd, composite ops such as `linear` arrive whole.
            with torch._C._AutoDispatchBelowADInplaceOrView(), self._symbolic():
                yield
        finally:
            _current.reset(token)

    @functools.cached_property
    def _questions(self) -> SizeQuestions:
        assert self.editor.fake_mode.shape_env is not None
        return SizeQuestions(self.editor.program, self.editor.fake_mode.shape_env)

    def _symbolic(self) -> Any:
        if not self.editor.dynamic:
            return _VaryingFactories() if is_random(self.like.target) else contextlib.nullcontext()
        stack = contextlib.ExitStack()
        stack.enter_context(self._questions.answered())
        stack.enter_context(_VaryingFactories())
        return stack

    def dispatch(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if op._schema.is_mutable:
            return self._write(op, args, kwargs)
        result = self._apply(op, *spell_out(op, args, kwargs))
        if op.is_view:
            for value in leaves((args[0], result)):
                if isinstance(value, Traced):
                    value.is_private = False
        elif isinstance(result, Traced):
            result = Traced(result.node, self.editor)
            result.is_private = True
        return result

    def _write(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """A tensor that nothing else can see just stands for another node from now on."""
        variant, written = functional_variant(op), args[0]
        if variant is None or not getattr(written, "is_private", False):
            raise _Mutation(f"{op} writes in place")
        written.node = self.unwrap(self.dispatch(variant, args, kwargs).to(written.dtype))
        return written

    def _apply(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        form = self.forms.get(op) or (from_pytorch(op.decompose) if is_composite(op) else None)
        if form is None:
            return self.record(op, args, kwargs)
        with (
            _VaryingFactories()
            if self.editor.dynamic or is_random(op)
            else contextlib.nullcontext()
        ):
            return _call_ours(form, op, args, kwargs)

    def record(self, op: Any, args: Any, kwargs: Any, result: Any = None) -> Any:
        with _outside_modes():
            if result is None:
                result = self.editor.types.infer(op, args, kwargs)
            args, kwargs = map_nested(
                lambda v: v.node if isinstance(v, Traced) else v, (args, kwargs)
            )
            node = self.editor.call(op, args, kwargs, self.like, [] if result is None else result)
            if result is None:
                return None
            if isinstance(result, TensorType) or not isinstance(result, list | tuple):
                return self.wrap(node)
            return [
                self.wrap(self.editor.call(operator.getitem, (node, index), {}, self.like, item))
                for index, item in enumerate(result)
            ]

    def wrap(self, value: Any, fold: bool = True) -> Any:
        if not isinstance(value, Node):
            return value
        if fold and value in self.editor.constants:
            return self.editor.constants[value]
        if value.op == "get_attr":
            return operator.attrgetter(str(value.target))(self.editor.program.graph_module)
        return Traced(value, self.editor) if is_tensor(value) else settled(value.meta.get("val"))

    def unwrap(self, value: Any) -> Any:
        return value.node if isinstance(value, Traced) else self.editor.operand(value)


def current_tracer() -> Tracer:
    """The one that runs this form or rewrite. Its `like` is the node that is being replaced."""
    return _current.get()


def emit(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Record `op` exactly as given, with no form applied. On constants it is just run."""
    if _is_known((args, kwargs)) and not is_random(op):
        return op(*args, **kwargs)
    return _current.get().record(op, *spell_out(op, args, kwargs))


def emit_typed(result: TensorType, op: OpOverload, *args: Any) -> Any:
    """`emit` for a caller that knows the result's type and spells out every argument."""
    if _is_known(args):
        return op(*args)
    return _current.get().record(op, args, {}, result)


def result_of(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """The `TensorType` that `op` would return."""
    with _outside_modes():
        return _current.get().editor.types.infer(op, args, kwargs)


def _outside_modes() -> contextlib.AbstractContextManager[Any]:
    is_in_mode = torch._C._len_torch_dispatch_stack()
    return _disable_current_modes() if is_in_mode else contextlib.nullcontext()


def unfolded(data: torch.Tensor) -> torch.Tensor:
    """A constant as a traced value, so that ops on it stay in the graph."""
    return data if isinstance(data, Traced) else Traced(_current.get().editor.constant(data))


def is_constant(value: Any) -> bool:
    return not isinstance(value, Traced)


def static_shape(tensor: torch.Tensor) -> list[int]:
    if not is_static(tensor.shape):
        raise Refusal("its sizes are dynamic")
    return list(tensor.shape)


def _is_known(values: Any) -> bool:
    return not any(isinstance(v, (Traced, *torch.types.py_sym_types)) for v in leaves(values))


def between(mark: Node, node: Node) -> list[Node]:
    """The ops after `mark` and before `node`."""
    found, cursor = [], node.prev
    while cursor is not mark and cursor.op == "call_function":
        found.append(cursor)
        cursor = cursor.prev
    return found[::-1]
