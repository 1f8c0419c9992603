"""What a loop over rows is made of: a counter, and reading and writing the row that it names."""

import dataclasses
from typing import Any

from lowerdeck.errors import require
from lowerdeck.pte.lifetimes import WRITE_ROW
from lowerdeck_runners.baremetal.code import Code, Variable
from lowerdeck_runners.baremetal.kernels.table import LIBRARY
from lowerdeck_runners.baremetal.tensors import Tensor


def rows_from(code: Code, x: Tensor, axis: int, start: Variable, count: int) -> Tensor:
    rows = x.narrow(axis, 0, count)
    memory = f"(const uint8_t *){code.expression(rows)} + {start} * {x.steps[axis]}"
    return dataclasses.replace(rows, memory=memory, offset=0)


def row_of(code: Code, x: Tensor, index: Variable) -> Tensor:
    return rows_from(code, x, 0, index, 1).reshape(x.shape[1:])


@LIBRARY.add(WRITE_ROW, functions="ld_copy_*")
def write_row(code: Code, stack: Tensor, row: Tensor, index: Variable) -> None:
    code.copy(row_of(code, stack, index), row)


def _arithmetic(name: str, symbol: str) -> None:
    @LIBRARY.add(f"executorch_prim::{name}.Scalar")
    def compute(code: Code, a: Any, b: Any, result: Variable) -> None:
        require(all(isinstance(x, int | Variable) for x in (a, b)), "it is not of whole numbers")
        code.lines.append(f"{result} = {code.expression(a)} {symbol} {code.expression(b)};")


_arithmetic("add", "+")
_arithmetic("eq", "==")
