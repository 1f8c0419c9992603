"""Replays the calls that rules made into coremltools' builder, which checks each of them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch.utils._sympy import functions as size_functions

from lowerdeck.errors import Refusal, first_line, require
from lowerdeck.ir.shapes import Shape, Size, example_size, is_static
from lowerdeck.rules import Op
from lowerdeck.target import Rejected
from lowerdeck_coreml.limits import INT32_MAX, Settings
from lowerdeck_coreml.vendor import ct, mb, mil, quiet, types

_STATE_ROW = 32
_TORCH_TYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "int32": torch.int32,
    "int8": torch.int8,
    "uint8": torch.uint8,
    "bool": torch.bool,
}
_SIZE_OPS = {
    sympy.Add: "add",
    sympy.Mul: "mul",
    size_functions.FloorDiv: "floor_div",
    size_functions.CleanDiv: "floor_div",
    size_functions.Mod: "mod",
    size_functions.Max: "maximum",
    size_functions.Min: "minimum",
}


@dataclass(eq=False)
class Tensor:
    """The result of one MIL op. A list among its fields may hold dynamic sizes."""

    kind: str
    dtype: str
    fields: dict[str, Any]
    shape: Shape | None = None  # known for the values of the PyTorch graph
    op: Op | None = None  # whose rule made it

    def operands(self) -> list["Tensor"]:
        flat = (x for v in self.fields.values() for x in (v if isinstance(v, list) else [v]))
        return [x for x in flat if isinstance(x, Tensor)]


def build_function(
    tensors: Sequence[Tensor],
    inputs: Sequence[Tensor],
    outputs: Sequence[tuple[Tensor, str]],
    states: Mapping[Tensor, Tensor],
    settings: Settings,
    buckets: Sequence[Mapping[Any, int]] = (),
) -> Any:
    """Each output comes with the type of ExecuTorch's tensor for it.

    `states` maps the inputs that Core ML is to hold between calls to their next values.
    """
    with quiet():
        mb.name_count.clear()
        return _Replay(settings, _enumerated(inputs, buckets, settings.ios)).function(
            tensors, inputs, outputs, states
        )


class _Replay:
    def __init__(self, settings: Settings, enumerated: Mapping[Tensor, Any]) -> None:
        self._ios, self._enumerated = settings.ios, enumerated
        self._may_use_neural_engine = settings.compute_units in ("all", "cpu_and_ne")
        self._vars: dict[Tensor, Any] = {}
        self._symbols: dict[sympy.Expr, Any] = {}
        # Each dynamic size as a vector of one, and the tensor and axis that show it.
        self._sizes: dict[sympy.Expr, Any] = {}
        self._shown: dict[sympy.Expr, tuple[Any, int]] = {}

    def function(
        self,
        tensors: Sequence[Tensor],
        inputs: Sequence[Tensor],
        outputs: Sequence[tuple[Tensor, str]],
        states: Mapping[Tensor, Tensor],
    ) -> Any:
        placeholders, declared = {}, []
        for index, tensor in enumerate(inputs):
            dtype = self._blaming(tensor, self._edge_type, tensor.dtype)
            name, shape = f"input_{index}", tensor.shape or ()
            sizes = self._blaming(tensor, lambda shape: list(map(_declared_size, shape)), shape)
            builtin = types.string_to_builtin(dtype)
            placeholders[name] = mb.placeholder(tuple(map(self._dimension, shape)), builtin)
            declared.append(ct.TensorType(name, self._enumerated.get(tensor, sizes), builtin))
        for index, tensor in enumerate(states):
            shape = self._state_shape(tensor)
            placeholders[f"state_{index}"] = mb.state_tensor_placeholder(shape, types.fp16)
        with mil.Function(placeholders, ct.target[f"iOS{self._ios}"]) as function:
            given = dict(zip((*inputs, *states), function.inputs.values(), strict=True))
            for tensor in states:
                var = mb.read_state(input=given[tensor])
                if var.shape != tensor.shape:
                    var = mb.slice_by_size(
                        x=var, begin=[0] * var.rank, size=list(tensor.shape or ())
                    )
                self._bind(tensor, var)
            for tensor in inputs:
                var = given[tensor]
                is_float = tensor.dtype in ("fp32", "fp16")
                self._bind(tensor, var if is_float else _cast(var, tensor.dtype))
            for tensor in tensors:
                if tensor.kind != "input":
                    self._blaming(tensor, self._replay, tensor)
            for tensor, value in states.items():
                var = self._vars[value]
                if spare := given[tensor].shape[-1] - var.shape[-1]:
                    var = mb.pad(x=var, pad=[0, spare], constant_val=np.float16(0))
                mb.coreml_update_state(state=given[tensor], value=var)
            results: list[Any] = []
            for index, (tensor, dtype) in enumerate(outputs):
                var = _cast(self._vars[tensor], self._blaming(tensor, self._edge_type, dtype))
                if var.op is None or var.op.op_type == "const" or var in results:
                    var = mb.identity(x=var)
                var.set_name(f"output_{index}")
                results.append(var)
            function.set_outputs(results)
        function.set_input_types(tuple(declared))
        return function

    def _blaming(self, tensor: Tensor, function: Any, argument: Any) -> Any:
        assert tensor.op is not None
        try:
            return function(argument)
        except Refusal as refusal:
            raise Rejected([(tensor.op, str(refusal))]) from None
        except Exception as error:
            # coremltools' checks raise all sorts of things.
            raise Rejected([(tensor.op, f"coremltools rejects it: {first_line(error)}")]) from error

    def _state_shape(self, tensor: Tensor) -> Shape:
        """A model fails on the Neural Engine unless its state's rows are a multiple of 32 long."""
        *outer, length = tensor.shape or ()
        multiple = _STATE_ROW if self._may_use_neural_engine else 1
        return (*outer, length + -length % multiple)

    def _edge_type(self, dtype: str) -> str:
        """The tensor's own type where Core ML has it: the runtime converts one value at a time."""
        require(dtype != "int8", "the Core ML runtime passes no int8 tensor in or out")
        if dtype == "fp16" and self._ios >= 16:
            return dtype
        return "int32" if dtype in ("int32", "uint8") else "fp32"

    def _dimension(self, size: Size) -> Any:
        if isinstance(size, int):
            return size
        return self._symbols.setdefault(size.node.expr, mil.get_new_symbol())

    def _replay(self, tensor: Tensor) -> None:
        if tensor.kind == "const":
            data = tensor.fields["val"].to(_TORCH_TYPES[tensor.dtype]).contiguous().numpy()
            var = mb.const(val=data if data.ndim else data[()])
        elif tensor.kind == "cast":
            var = _cast(self._vars[tensor.fields["x"]], tensor.dtype)
        else:
            fields = {name: self._field(value) for name, value in tensor.fields.items()}
            var = getattr(mb, tensor.kind)(**fields)
        self._bind(tensor, var)

    def _bind(self, tensor: Tensor, var: Any) -> None:
        self._vars[tensor] = var
        if tensor.shape is None:
            return
        require(var.rank == len(tensor.shape), f"Core ML would give it the shape {var.shape}")
        for axis, (size, given) in enumerate(zip(tensor.shape, var.shape, strict=True)):
            if not isinstance(size, int):
                self._shown.setdefault(size.node.expr, (var, axis))
            elif not types.symbolic.is_symbolic(given):
                require(size == given, f"Core ML would give it the shape {var.shape}")

    def _field(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._vars[value]
        if not isinstance(value, list):
            return value
        if isinstance(value[0], Tensor):
            return [self._vars[item] for item in value]
        if is_static(value):
            return value
        parts = [self._size(sympy.Integer(n) if isinstance(n, int) else n.node.expr) for n in value]
        return mb.concat(values=parts, axis=0) if len(parts) > 1 else parts[0]

    def _size(self, expr: sympy.Expr) -> Any:
        if expr.is_Integer:
            return np.array([int(expr)], np.int32)
        if expr not in self._sizes:
            self._sizes[expr] = self._computed_size(expr)
        return self._sizes[expr]

    def _computed_size(self, expr: sympy.Expr) -> Any:
        if expr in self._shown:
            var, axis = self._shown[expr]
            if var.dtype in (types.int8, types.uint8):
                var = _cast(var, "int32")
            return mb.slice_by_size(x=mb.shape(x=var), begin=[axis], size=[1])
        kind, parts = _SIZE_OPS.get(type(expr)), expr.args
        if isinstance(expr, size_functions.PythonMod):
            # MIL does not say which sign its `mod` gives, and its `floor_div` rounds down.
            x, y = map(self._size, parts)
            return mb.sub(x=x, y=mb.mul(x=mb.floor_div(x=x, y=y), y=y))
        if expr.is_Pow and parts[1].is_Integer and parts[1] > 0:
            kind, parts = "mul", [parts[0]] * int(parts[1])
        require(kind, "no tensor in its partition shows one of its dynamic sizes")
        return functools.reduce(
            lambda x, y: getattr(mb, str(kind))(x=x, y=y), map(self._size, parts)
        )


def _cast(var: Any, dtype: str) -> Any:
    return var if types.builtin_to_string(var.dtype) == dtype else mb.cast(x=var, dtype=dtype)


def _declared_size(size: Size) -> Any:
    if isinstance(size, int):
        return size
    environment, expr = size.node.shape_env, size.node.expr
    bounds = environment.bound_sympy(expr)
    require(bounds.upper <= INT32_MAX, "Core ML needs an upper bound on each dynamic size")
    # Export reasons as if every size were 2 or more, but its programs also take 1.
    ranges = {symbol: environment.var_to_range[symbol] for symbol in expr.free_symbols}
    least = expr.subs({s: 1 if span.lower <= 2 else span.lower for s, span in ranges.items()})
    lower = max(int(min(bounds.lower, least)), 1)
    return ct.RangeDim(lower, int(bounds.upper), example_size(size))


def _enumerated(
    inputs: Sequence[Tensor], buckets: Sequence[Mapping[Any, int]], ios: int
) -> dict[Tensor, Any]:
    """The listed shapes of each dynamic input, if all can have those. Else all have ranges.

    Before iOS18 only one input may list shapes. From then on, all must list as many.
    """
    found: dict[Tensor, Any] = {}
    for tensor in (each for each in inputs if not is_static(each.shape or ())):
        sizes = [
            sympy.sympify(n if isinstance(n, int) else n.node.expr) for n in tensor.shape or ()
        ]
        shapes = [tuple(size.subs(bucket) for size in sizes) for bucket in buckets]
        is_known = all(size.is_Integer for shape in shapes for size in shape)
        if not (is_known and 1 < len(set(shapes)) == len(shapes)) or (found and ios < 18):
            return {}
        found[tensor] = ct.EnumeratedShapes([tuple(map(int, shape)) for shape in shapes])
    return found
