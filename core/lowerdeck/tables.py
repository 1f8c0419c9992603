"""On integers, any function of one tensor is a table. This finds the function that fills it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding
from lowerdeck.ir.nodes import aten, parameters
from lowerdeck.rules import Op, Value

FUNCTIONS = [
    *(
        getattr(aten, name).default
        for name in (
            *("abs", "ceil", "cos", "erf", "exp", "floor", "log"),
            *("reciprocal", "rsqrt", "sigmoid", "sin", "tanh"),
            *("acos", "acosh", "asin", "asinh", "atan", "atanh", "celu", "cosh", "elu", "erfc"),
            *("exp2", "expm1", "frac", "gelu", "hardshrink", "hardsigmoid", "hardswish"),
            *("leaky_relu", "log10", "log1p", "log2", "log_sigmoid", "logit", "mish", "neg"),
            *("round", "sign", "silu", "sinh", "softplus", "softshrink", "sqrt", "tan"),
            *("threshold", "trunc"),
            *("digamma", "erfinv", "i0", "lgamma", "sinc"),
        )
    ),
    *(aten.round.decimals, aten.pow.Tensor_Scalar, aten.pow.Scalar),
    aten.div.Tensor,
]


def is_number(value: Value) -> bool:
    return value.data is not None and value.data.numel() == 1


def _tensors(op: Op) -> list[Value]:
    arguments = (getattr(op, name) for name, _, _ in parameters(op.target))
    return [v for v in arguments if isinstance(v, Value) and not is_number(v)]


def has_one_tensor(op: Op) -> bool:
    return len({value.node for value in _tensors(op)}) == 1


def as_function(op: Op) -> tuple[Value, Callable[[Tensor], Tensor]]:
    """The op's one computed operand, and the op with its fused clamp as a function of that."""
    require(has_one_tensor(op), "it has two tensor operands")
    operand = _tensors(op)[0]
    is_quantized = op.output.encoding and operand.encoding
    require(is_quantized, f"the target does not have it for {operand.dtype}")

    def function(x: Tensor) -> Tensor:
        def given(name: str) -> Any:
            value = getattr(op, name)
            if not isinstance(value, Value):
                return value
            if value.data is None:
                return x
            grid, number = value.encoding, value.data.reshape([])
            return grid.dequantize(number) if isinstance(grid, Encoding) else number

        flags = [(name, keyword) for name, _, keyword in parameters(op.target)]
        positional = [given(name) for name, keyword in flags if not keyword]
        keywords = {name: given(name) for name, keyword in flags if keyword}
        return op.target(*positional, **keywords).clamp(*op.clamp)

    return operand, function
