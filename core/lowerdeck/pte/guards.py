"""Makes a method fail on the runtime when its inputs' sizes break a guard."""

import ast
import functools
from collections.abc import Mapping
from typing import Any

from lowerdeck.errors import UnsupportedError
from lowerdeck.pte.assembler import Assembler, Ref
from lowerdeck.pte.container import schema
from lowerdeck.pte.reading import kernel_name

# The runtime has no assertion, but this kernel fails if it picks an operand that is no number.
_CHECK = "executorch_prim::sym_ite.Scalar"
_OPERATORS: dict[Any, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv"},
    **{ast.FloorDiv: "floordiv", ast.USub: "neg", ast.Not: "sym_not"},
    **{ast.Eq: "eq", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}


class GuardWriter:
    """Compiles one guard, which is a Python expression over the inputs' names."""

    def __init__(
        self, code: Assembler, inputs: Mapping[str, Any], numbers: Mapping[str, Ref] | None = None
    ) -> None:
        self._code, self._inputs, self._numbers, self._guard = code, inputs, numbers or {}, ""
        self._size = functools.cache(code.size)

    def write(self, guard: str) -> None:
        self._require(self.holds(guard))

    def holds(self, guard: str) -> Any:
        self._guard = guard
        return self._value(ast.parse(guard, mode="eval").body)

    def _require(self, holds: Any) -> None:
        self._code.compute(_CHECK, holds, True, self._guard)

    def _value(self, term: ast.expr) -> Any:
        match term:
            case ast.Constant(number):
                return number
            case ast.Subscript(ast.Attribute(ast.Name(name), "shape"), ast.Constant(dim)):
                return self._size(self._inputs[name], dim)
            case ast.Name(name) if name in self._numbers:
                return self._numbers[name]
            case ast.UnaryOp(operator, operand):
                return self._apply(operator, self._value(operand))
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))) if power > 0:
                return self._fold(ast.Mult(), [self._value(base)] * power)
            case ast.BinOp(left, operator, right):
                return self._apply(operator, self._value(left), self._value(right))
            case ast.BoolOp(operator, operands):
                return self._fold(operator, list(map(self._value, operands)))
            case ast.Compare(first, operators, rest):
                values = list(map(self._value, [first, *rest]))
                return self._fold(ast.And(), list(map(self._apply, operators, values, values[1:])))
            case ast.IfExp(test, then, otherwise):
                return self._code.compute("sym_ite", *map(self._value, (test, then, otherwise)))
            case ast.Call(ast.Attribute(_, name) | ast.Name(name), operands):
                return self._function(name.removeprefix("sym_"), *map(self._value, operands))
        raise self._beyond_the_runtime()

    def _fold(self, operator: ast.AST, values: list[Any]) -> Any:
        return functools.reduce(functools.partial(self._apply, operator), values)

    def _apply(self, operator: ast.AST, a: Any, *others: Any) -> Any:
        compute, b = self._code.compute, next(iter(others), None)
        if isinstance(operator, ast.FloorDiv | ast.Mod) and isinstance(b, Ref):
            self._require(self._apply(ast.NotEq(), b, 0))  # It would stop the whole process.
        match operator:
            case ast.Mod():  # The runtime's own follows C, and its floor division Python.
                return compute("sub", a, compute("mul", compute("floordiv", a, b), b))
            case ast.NotEq():
                return compute("sym_not", compute("eq", a, b))
            case ast.And():
                return compute("sym_ite", a, b, False)
            case ast.Or():
                return compute("sym_ite", a, True, b)
        if type(operator) not in _OPERATORS:
            raise self._beyond_the_runtime()
        return compute(_OPERATORS[type(operator)], a, *others)

    def _function(self, name: str, *operands: Any) -> Any:
        compute = self._code.compute
        match name, operands:
            case "max" | "min", _:
                order = "gt" if name == "max" else "lt"
                return functools.reduce(
                    lambda a, b: compute("sym_ite", compute(order, a, b), a, b), operands
                )
            case "abs", [x]:
                return self._function("max", x, compute("neg", x))
            case "ceil" | "round" | "trunc", [x]:
                return compute(name, compute("sym_float", x))
            case "floor", [x]:
                return compute("neg", self._function("ceil", compute("neg", x)))
            case "float" | "int" | "not" | "ite", _:
                return compute(f"sym_{name}", *operands)
        raise self._beyond_the_runtime()

    def _beyond_the_runtime(self) -> UnsupportedError:
        return UnsupportedError(
            f"the model was exported only for inputs where {self._guard}, which the runtime "
            "cannot check: narrow the dynamic sizes until that always holds"
        )


def guard_at(plan: Any, position: int) -> str | None:
    """The guard that an instruction checks, if it checks one."""
    call = plan.chains[0].instructions[position].instr_args
    if isinstance(call, schema.KernelCall) and kernel_name(plan.operators[call.op_index]) == _CHECK:
        return getattr(plan.values[call.args[2]].val, "string_val", None)
    return None
