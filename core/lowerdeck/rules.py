"""One rule for each op and backend says whether the op is supported, and emits it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.fx import Node

from lowerdeck.errors import Refusal, require
from lowerdeck.formats.encodings import Encoding, RowEncoding, WeightEncoding, encoding_of
from lowerdeck.formats.half import vanishes_in_half
from lowerdeck.formats.placement import fused_after, has_several_results, last_fused, scheme_of
from lowerdeck.formats.schemes import Activations, Scheme
from lowerdeck.formats.weights import BIAS, WEIGHT, has_weights, scale_shape
from lowerdeck.forms.canonical_ops import require_canonical
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import (
    arg,
    aten,
    clamp_bounds,
    dtype_of,
    is_float,
    is_tensor,
    map_nested,
    op_name,
    parameters,
    shape_of,
)
from lowerdeck.ir.opsets import LAYERS
from lowerdeck.ir.origin import Origin, origin_of
from lowerdeck.ir.shapes import Size, is_static, settled

F = TypeVar("F", bound=Callable[..., None])
# The range that stands in for a value's own until calibration has found it.
_NOMINAL_RANGE = (-8.0, 8.0)
# Until then, ones stand in for a constant of more elements, which would be slow to round.
_LARGE_CONSTANT = 2**20


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor as a rule sees it. `dtype` is the model's; a quantized one also has an encoding."""

    node: Node
    shape: tuple[Size, ...]
    dtype: torch.dtype
    encoding: Encoding | WeightEncoding | RowEncoding | None = None
    data: torch.Tensor | None = None  # of a constant; integers if it has an encoding

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return is_static(self.shape)

    @property
    def stored_dtype(self) -> torch.dtype:
        return (
            self.encoding.dtype
            if isinstance(self.encoding, Encoding | WeightEncoding)
            else self.dtype
        )


def value_of(editor: Editor, node: Node) -> Value:
    shape, dtype = tuple(map(settled, shape_of(node))), dtype_of(node)
    if node.target is ops.FAKE_QUANTIZE_ROWS:
        return Value(arg(node), shape, dtype, RowEncoding())
    if node.target is not ops.DEQUANTIZE_CONSTANT:
        return Value(node, shape, dtype, encoding_of(node), editor.constants.get(node))
    data, scale = editor.constants[arg(node)], editor.constants[arg(node, 1)]
    if node.meta.get("is_operand"):
        return Value(node, shape, dtype, Encoding(data.dtype, scale.item(), arg(node, 2)), data)
    return Value(node, shape, dtype, WeightEncoding(data.dtype, arg(node, 3), scale), data)


@dataclass(frozen=True)
class Rule:
    function: Callable[["Op", Any], None]
    # The first operand and the output are NHWC, in the rule's eyes and in the final graph.
    channels_last: bool = False
    # A clamp that follows becomes `op.clamp`.
    fuses_clamp: bool = False
    # The operands and the output have one encoding. Reshape, permute, slice and expand always do.
    shares_scale: bool = False
    # The encoding that the target demands of the output, if it does.
    output_encoding: Callable[[Activations], Encoding] | None = None
    # The positions of operands that are calibrated with zero in the middle of their range.
    symmetric_operands: tuple[int, ...] = ()


class Rules:
    """A backend's rules, one for each op."""

    def __init__(self, rules: dict[Any, Rule] | None = None) -> None:
        self._rules = dict(rules or {})

    def add(self, *targets: Any, **traits: Any) -> Callable[[F], F]:
        """Register a function of an `Op` and a builder. `traits` are the fields of `Rule`."""
        for op in targets:
            require_canonical(op)

        def register(function: F) -> F:
            self._rules.update(dict.fromkeys(targets, Rule(function, **traits)))
            return function

        return register

    def get(self, op: Any) -> Rule | None:
        return self._rules.get(ops.plain_op(op))

    def __getitem__(self, op: Any) -> Rule:
        rule = self.get(op)
        if rule is None:
            raise Refusal(f"the target has no {op_name(op)}")
        return rule

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rules)

    def extended_with(self, *others: "Rules") -> "Rules":
        """A new set. Where several have a rule for an op, the last one given is used."""
        return Rules({op: rule for each in (self, *others) for op, rule in each._rules.items()})

    def __add__(self, other: "Rules") -> "Rules":
        return self.extended_with(other)


class Op:
    """A node as its rule sees it, with whatever is fused into it.

    Arguments are attributes with their schema's names, and `input` is the first. Tensors are
    `Value`s, and dynamic numbers are SymInts. `outputs` has None for a result that is not used.
    """

    def __init__(
        self, editor: Editor, node: Node, rule: Rule, planned: Scheme | None = None
    ) -> None:
        """With `planned`, the op is shown as it will be once laid out and quantized that way."""
        self.node, self.rule, self.target = node, rule, ops.plain_op(node.target)
        self.origin: Origin = origin_of(node)
        self.scheme: Scheme = planned or scheme_of(node)
        self.clamp = (-math.inf, math.inf)
        results = {arg(x, 1): x for x in node.users} if has_several_results(node) else {0: node}
        require(results and all(map(is_tensor, results.values())), "it does not return tensors")
        require(node in results.values() or self.scheme.is_float, "it has several results to round")
        self._editor, self._planned = editor, planned
        self._turn = rule.channels_last and node.target is self.target
        names = [name for name, _, _ in parameters(self.target)]
        self._arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
        self._first, self._read = names[0], set[str]()
        clamp = fused_after(node)
        if clamp is not None and clamp.target is aten.clamp.default:
            self.clamp = clamp_bounds(arg(clamp, 1), arg(clamp, 2))
        values = {
            at: self._value(each if planned else last_fused(each), self._turn)
            for at, each in sorted(results.items())
        }
        count = len(node.meta["val"]) if has_several_results(node) else 1
        self.outputs: list[Value | None] = [values.get(at) for at in range(count)]
        self.output = next(iter(values.values()))

    def __getattr__(self, name: str) -> Any:
        name = self._first if name == "input" else name
        defaults = {n: default for n, default, _ in parameters(self.target)}
        if name not in defaults:
            raise AttributeError(f"{self.target} has no argument {name!r}")
        self._read.add(name)
        turn = self._turn and name == self._first
        value = map_nested(
            lambda a: self._value(a, turn) if isinstance(a, Node) else a,
            self._arguments.get(name, defaults[name]),
        )
        self.__dict__[name] = value
        return value

    def ignore(self, *names: str) -> None:
        """Say that the output's shape or type already accounts for these arguments."""
        self._read.update(names)

    def emit(self, builder: Any) -> None:
        """Run the rule. One that leaves a non-default argument unread is refused."""
        self.rule.function(self, builder)
        for name, default, _ in parameters(self.target):
            given = self._arguments.get(name, default)
            if name not in self._read and given != default:
                raise Refusal(f"the target does not handle its argument {name}={given}")

    def _value(self, node: Node, turn: bool) -> Any:
        if not is_tensor(node):
            return settled(node.meta["val"])
        value = value_of(self._editor, node)
        shape, encoding, data = value.shape, value.encoding, value.data
        if self._planned and is_float(node):
            encoding, data = self._nominal(node, self._planned, data)
        is_half_bias = self.scheme.half and self.target in LAYERS and node is arg(self.node, BIAS)
        if is_half_bias and data is not None and not encoding and vanishes_in_half(data):
            # Unlike a vanishing factor, this is no reason to refuse the layer.
            data = torch.zeros_like(data)
        if turn:
            require(len(shape) == 4, f"the target takes it at rank 4, not {len(shape)}")
            shape = tuple(shape[axis] for axis in ops.TO_CHANNELS_LAST)
            data = None if data is None else data.permute(ops.TO_CHANNELS_LAST)
        return Value(value.node, shape, value.dtype, encoding, data)

    def _nominal(self, node: Node, scheme: Scheme, data: Any) -> tuple[Any, Any]:
        layer = self.node
        if scheme.weights and has_weights(self._editor, layer):
            counts = scale_shape(layer, scheme.weights)
            if node is arg(layer, WEIGHT):
                scale = torch.full([1], 2.0**-7).expand(counts)
                zeros = torch.zeros([], dtype=torch.int8).expand(data.shape)
                return WeightEncoding(torch.int8, scheme.weights.bits, scale), zeros
            if node is arg(layer, BIAS):
                if not scheme.activations or scheme.weights.granularity == "block":
                    return None, data
                scale = torch.full([math.prod(counts)], 2.0**-11)
                return WeightEncoding(torch.int32, 32, scale), data.to(torch.int32)
            if scheme.dynamic and node is not layer:
                return RowEncoding(), data
        if not scheme.activations:
            return None, data
        require(dtype_of(node) == torch.float32, "only float32 tensors are quantized")
        if node is layer and self.rule.output_encoding:
            return self.rule.output_encoding(scheme.activations), None
        encoding = Encoding.for_range(*_NOMINAL_RANGE, scheme.activations)
        if data is not None and data.numel() > _LARGE_CONSTANT:
            return encoding, encoding.quantize(torch.ones([])).expand(data.shape)
        return encoding, None if data is None else encoding.quantize(data)
