"""Turns a symbolic size back into nodes that compute it at run time."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy import functions as fn
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from lowerdeck.errors import Refusal, require
from lowerdeck.ir.nodes import aten, is_tensor, shape_of

# What the runtime's arithmetic on sizes can express, apart from whole powers.
_COMPUTABLE = (
    *(sympy.Atom, sympy.Add, sympy.Mul, sympy.Rel, sympy.Piecewise, sympy.Tuple),
    *(sympy.Not, fn.FloorDiv, fn.ToFloat, fn.FloatTrueDiv, fn.IntTrueDiv),
    *(fn.CeilToInt, fn.FloorToInt, fn.RoundToInt, fn.TruncToInt, sympy.logic.boolalg.BooleanAtom),
)
# What it can express of integers only.
_INTEGRAL = (fn.Mod, fn.PythonMod, sympy.Mod, fn.Min, fn.Max, sympy.Min, sympy.Max, sympy.Abs)


def needs_tensors(size: Any) -> bool:
    """Whether a number takes more than the runtime's arithmetic on sizes, as a square root does."""
    return not all(map(_is_computable, sympy.preorder_traversal(size.node.expr)))


class _TensorArithmetic(PythonReferenceAnalysis):
    to_dtype = staticmethod(lambda x, dtype: x)
    int_truediv = staticmethod(operator.truediv)
    trunc = staticmethod(torch.trunc)
    round_to_int = staticmethod(lambda x, dtype: x.round())
    round_decimal = staticmethod(lambda x, digits: (x * 10**digits).round() / 10**digits)
    floor_to_int = staticmethod(lambda x, dtype: x.floor())
    ceil_to_int = staticmethod(lambda x, dtype: x.ceil())
    trunc_to_int = staticmethod(lambda x, dtype: x.trunc())
    minimum = staticmethod(lambda a, b: torch.minimum(*map(torch.as_tensor, (a, b))))
    maximum = staticmethod(lambda a, b: torch.maximum(*map(torch.as_tensor, (a, b))))


for _name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "tanh", "asin", "acos", "atan"):
    setattr(_TensorArithmetic, _name, staticmethod(getattr(torch, _name)))


def computed_on_tensors(size: Any, as_tensor: Callable[[Any], torch.Tensor]) -> torch.Tensor:
    """The number as a tensor, worked out from one tensor for each size that it is made of."""
    environment, expr = size.node.shape_env, size.node.expr
    tensors = {
        symbol: as_tensor(environment.create_symintnode(symbol, hint=None))
        for symbol in expr.free_symbols
    }
    return sympy_interp(_TensorArithmetic, tensors, expr)


def _call(function: Any, operand: Proxy) -> Any:
    """A proxy has no methods for rounding."""
    return operand.tracer.create_proxy("call_function", function, (operand,), {})


class _RuntimeArithmetic(PythonReferenceAnalysis):
    """Python's arithmetic, written in the few operators on numbers that the runtime has."""

    int_truediv = staticmethod(operator.truediv)
    ceil_to_int = staticmethod(lambda x, dtype: _call(math.ceil, x))
    floor_to_int = staticmethod(lambda x, dtype: -_call(math.ceil, -x))
    round_to_int = staticmethod(lambda x, dtype: _call(round, x))
    trunc_to_int = staticmethod(lambda x, dtype: _call(math.trunc, x))
    abs = staticmethod(lambda x: torch.sym_max(x, -x))

    @staticmethod
    def mod(a: Any, b: Any) -> Any:
        """The runtime's `%` follows C, where a remainder has the sign of the dividend."""
        exprs = (x.node.meta["val"].node.expr if isinstance(x, Proxy) else x for x in (a, b))
        return a % b if all(sympy.sympify(x).is_nonnegative for x in exprs) else (a % b + b) % b

    python_mod = mod

    @staticmethod
    def pow_by_natural(base: Any, exponent: int) -> Any:
        return functools.reduce(operator.mul, [base] * exponent)

    pow = pow_by_natural


class _SizeTracer(GraphAppendingTracer):
    def create_node(self, kind: str, target: Any, args: Any, *rest: Any, **options: Any) -> Node:
        node = self.graph.call_function(target, tuple(args))
        values = [a.meta["val"] if isinstance(a, Node) else a for a in args]
        node.meta["val"] = target(*values)
        return node


def size_node(graph: Graph, size: Any) -> Any:
    """Nodes for a SymInt, SymFloat or SymBool, added at the graph's insertion point."""
    expr, tracer = size.node.expr, _SizeTracer(graph)
    require(not needs_tensors(size), "it needs arithmetic on a dynamic size that the runtime lacks")
    symbols = {symbol: _find(graph, symbol, tracer) for symbol in expr.free_symbols}
    result = sympy_interp(_RuntimeArithmetic, symbols, expr)
    if not isinstance(result, Proxy):
        return result
    result.node.meta["val"] = size
    return result.node


def _is_computable(term: sympy.Basic) -> bool:
    if isinstance(term, sympy.Pow | fn.PowByNatural):
        return term.args[1].is_Integer and term.args[1] > 0
    if isinstance(term, _INTEGRAL):
        return all(operand.is_integer for operand in term.args)
    return isinstance(term, _COMPUTABLE)


def _find(graph: Graph, symbol: sympy.Symbol, tracer: _SizeTracer) -> Proxy:
    """Read a symbol from the first value that shows it, which is an input wherever one does."""
    for node in graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.types.py_sym_types) and value.node.expr == symbol:
            return Proxy(node, tracer)
        for dim, size in enumerate(shape_of(node) if is_tensor(node) else ()):
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols == {symbol}:
                # A derived dimension is `step * symbol + offset`.
                offset, term = size.node.expr.as_coeff_Add()
                step, rest = term.as_coeff_Mul()
                if rest == symbol:
                    read = graph.call_function(aten.sym_size.int, (node, dim))
                    read.meta["val"] = size
                    found: Any = Proxy(read, tracer)
                    found = found - int(offset) if offset else found
                    return found // int(step) if step != 1 else found
    raise Refusal(f"no value in the graph gives the size {symbol}")
