"""Answers the questions that tracing asks about dynamic sizes, and never narrows the sizes."""

import contextlib
import functools
import itertools
import math
import types
from collections.abc import Iterator
from typing import Any

import sympy
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from lowerdeck.ir.guards import Guards, dynamic_sizes
from lowerdeck.ir.nodes import is_tensor, shape_of
from lowerdeck.ir.program import user_inputs
from lowerdeck.ir.shapes import example_size
from lowerdeck.ir.stand_ins import answering

_MOST_SIZES = 100_000
_FUNCTIONS = dict(SYMPY_INTERP)


class SizeQuestions:
    """PyTorch proves little, such as not that 2 * (n // 2) <= n. But every size has bounds, so a
    question is settled by trying each size that the program's guards allow."""

    def __init__(self, program: ExportedProgram, environment: ShapeEnv) -> None:
        self._program, self._environment = program, environment
        self._answer = functools.cache(self._answer_for_all)

    @contextlib.contextmanager
    def answered(self) -> Iterator[None]:
        """Any other question raises: a guard would tie the result to the example's sizes."""
        environment = self._environment
        evaluate = environment.evaluate_expr

        def evaluate_or_try_all(
            expr: sympy.Basic, hint: Any = None, *args: Any, **kwargs: Any
        ) -> Any:
            if expr.free_symbols:
                known = environment._maybe_evaluate_static(expr)
                if (answer := self._answer(expr) if known is None else known) is not None:
                    return answer
                if hint is not None and kwargs.get("fallback_value") is bool(hint):
                    # It only asks for a short cut, and the other way is right at every size.
                    return sympy.sympify(hint)
            return evaluate(expr, hint, *args, **kwargs)

        with environment.error_on_new_guards(), answering(environment, evaluate_or_try_all):
            yield

    def _answer_for_all(self, question: sympy.Basic) -> sympy.Basic | None:
        symbols = {symbol for *_, size in self._sizes for symbol in size.free_symbols}
        if not question.free_symbols <= symbols:
            return None
        symbols = symbols if self._guards.conditions else question.free_symbols
        bounds = [self._environment.var_to_range[symbol] for symbol in symbols]
        if math.prod(each.upper - each.lower + 1 for each in bounds) > _MOST_SIZES:
            return None
        # Python's own integers are a hundred times quicker than sympy's.
        code = compile(PythonPrinter().doprint(question), "<question>", "eval")
        answers, names = set(), list(map(str, symbols))
        for sizes in itertools.product(*(range(each.lower, each.upper + 1) for each in bounds)):
            try:
                answer = eval(code, _FUNCTIONS, dict(zip(names, sizes, strict=True)))
            except ZeroDivisionError:
                # A tensor is empty at this size, where no stride or split matters.
                continue
            if answer not in answers and self._is_allowed(dict(zip(symbols, sizes, strict=True))):
                answers.add(answer)
            if len(answers) > 1:
                return None
        return sympy.sympify(answers.pop()) if answers else None

    @functools.cached_property
    def _sizes(self) -> list[tuple[int, int | None, Any]]:
        return list(dynamic_sizes(self._program))

    @functools.cached_property
    def _guards(self) -> Guards:
        return Guards(self._program)

    def _is_allowed(self, values: dict[Any, Any]) -> bool:
        if not self._guards.conditions:
            return True
        inputs: list[Any] = [
            types.SimpleNamespace(shape=list(map(example_size, shape_of(n))), equal=lambda _: True)
            if is_tensor(n)
            else n.meta.get("val")
            for n in user_inputs(self._program)
        ]
        for position, dim, size in self._sizes:
            if dim is None:
                inputs[position] = int(size.xreplace(values))
            else:
                inputs[position].shape[dim] = int(size.xreplace(values))
        return self._guards.broken_by(inputs) is None
