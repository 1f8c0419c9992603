"""Remembers the types of a graph's values. With dynamic sizes, each takes a millisecond to find."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from lowerdeck.ir.nodes import frozen, leaves, map_nested
from lowerdeck.ir.shapes import TensorType, infer, make_val, type_of


class TypeMemo:
    """A model repeats its layers, so most questions have been answered before."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._results: dict[Any, Any] = {}
        self._vals: dict[Any, torch.Tensor] = {}

    def infer(self, op: Any, args: Any, kwargs: Any) -> Any:
        operands = _formulas(map_nested(type_of, (args, kwargs)))
        symbols = _symbols(operands)
        if not symbols:
            return infer(self._mode, op, args, kwargs)  # It remembers those for all graphs.
        key = (op, frozen(operands))
        if key not in self._results:
            result = infer(self._mode, op, args, kwargs)
            if not _symbols(_formulas(result)) <= symbols:
                return result  # A size from the data is another one in each call.
            self._results[key] = result
        return self._results[key]

    def val_for(self, result: Any) -> Any:
        """An op's `meta["val"]`, which it may share with other ops. An input needs its own."""
        if not isinstance(result, TensorType):
            return make_val(self._mode, result)
        key = _formulas(result)
        if key not in self._vals:
            self._vals[key] = make_val(self._mode, result)
        return self._vals[key]


def _formulas(value: Any) -> Any:
    """Each dynamic size as its formula, which can be compared without asking about the size."""
    return map_nested(
        lambda x: x.node.expr if isinstance(x, torch.types.py_sym_types) else x, value
    )


def _symbols(formulas: Any) -> set[Any]:
    return {symbol for each in leaves(formulas) for symbol in getattr(each, "free_symbols", ())}
