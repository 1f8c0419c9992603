"""Inverses, solves, determinants and factors of small matrices of fixed size."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import is_static, same_shape
from lowerdeck.rewrites.table import REWRITES

# Elimination is unrolled, with a few ops for each row.
_MOST_ROWS = 64
_MOST_SQUARINGS, _TAYLOR_TERMS = 12, 10


def _rewrite(*ops: Any) -> Any:
    return REWRITES.add(*ops, for_host=True, exact=True)


def _size(a: Tensor, most: float = _MOST_ROWS) -> int:
    require(a.is_floating_point(), "it is not of real numbers")
    require(is_static(a.shape[-2:]) and all(a.shape[-2:]), "its matrices have no fixed size")
    require(min(a.shape[-2:]) <= most, f"its matrices have more than {most} rows")
    return min(a.shape[-2:])


def _succeeded(a: Tensor) -> Tensor:
    return torch.zeros(a.shape[:-2], dtype=torch.int32)


def _triangular_inverse(a: Tensor, upper: bool, unit: bool) -> Tensor:
    """From the inverses of blocks on the diagonal come those of blocks twice as large."""
    if upper:
        return _triangular_inverse(a.mT, False, unit).mT
    size = _size(a, math.inf)
    row, column = torch.arange(size)[:, None], torch.arange(size)
    inverse = torch.eye(size, dtype=a.dtype)
    inverse = inverse if unit else torch.where(row == column, a.reciprocal(), 0)
    for step in range((size - 1).bit_length()):
        is_corner = (row >> step == (column >> step) + 1) & ((column >> step) % 2 == 0)
        inverse = inverse - inverse @ torch.where(is_corner, a, 0) @ inverse
    return inverse.expand(a.shape)


@_rewrite(aten.linalg_solve_triangular.default)
def triangular_solve_by_blocks(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    inverse = _triangular_inverse(a, upper, unitriangular)
    return inverse @ b if left else b @ inverse


@_rewrite(aten.triangular_solve.default)
def old_triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> Any:
    inverse = _triangular_inverse(a, upper, unit)
    x = (inverse.mT if transpose else inverse) @ b
    return [x, a.expand(*x.shape[:-2], *a.shape[-2:])]


class _Factors(NamedTuple):
    packed: Tensor  # L below the diagonal, and U from it on
    pivots: Tensor  # as LAPACK counts them

    @property
    def order(self) -> Tensor:
        """The permutation matrix P, with which the matrix is P @ L @ U."""
        rows = torch.arange(self.packed.shape[-2])
        order = rows.expand(*self.packed.shape[:-2], -1)
        for at, pivot in enumerate((self.pivots.long() - 1).split(1, -1)):
            order = order.gather(-1, _swapped(rows, at, pivot))
        return (order.unsqueeze(-2) == rows[:, None]).to(self.packed.dtype)

    @property
    def inverse(self) -> Tensor:
        lower, upper = (_triangular_inverse(self.packed, x, not x) for x in (False, True))
        return upper @ lower @ self.order.mT

    @property
    def signed_diagonal(self) -> Tensor:
        """Its product is the determinant."""
        diagonal = self.packed.diagonal(0, -2, -1)
        stayed = self.pivots == torch.arange(1, diagonal.shape[-1] + 1, dtype=torch.int32)
        return torch.where(stayed, diagonal, -diagonal)


def _swapped(rows: Tensor, at: int, pivot: Tensor) -> Tensor:
    return torch.where(rows == at, pivot, torch.where(pivot == rows, at, rows))


def _factored(a: Tensor) -> _Factors:
    """Gaussian elimination with partial pivoting."""
    count, pivots = _size(a), []
    rows, columns = map(torch.arange, a.shape[-2:])
    for at in range(count):
        pivots.append(a[..., at:, at].abs().argmax(-1, keepdim=True) + at)
        a = a.gather(-2, _swapped(rows, at, pivots[-1]).unsqueeze(-1).expand(a.shape))
        top = a[..., at : at + 1, :]
        corner = top[..., at : at + 1]
        shares = a[..., at : at + 1] / torch.where(corner == 0, 1, corner)
        reduced = torch.where(columns == at, shares, a - shares * top)
        a = torch.where((rows[:, None] > at) & (columns >= at), reduced, a)
    return _Factors(a, (torch.cat(pivots, -1) + 1).int())


@_rewrite(aten.linalg_lu_factor_ex.default)
def lu_by_elimination(a: Tensor, pivot: bool = True, check_errors: bool = False) -> list[Tensor]:
    require(pivot, "it does not pivot")
    return [*_factored(a), _succeeded(a)]


@_rewrite(aten.lu_unpack.default)
def lu_unpacked(packed: Tensor, pivots: Tensor, *wanted: bool) -> list[Tensor]:
    count, (has_data, has_order) = _size(packed), wanted
    lower = packed[..., :count].tril(-1) + torch.eye(packed.shape[-2], count, dtype=packed.dtype)
    nothing = torch.empty(0, dtype=packed.dtype)
    data = [lower, packed[..., :count, :].triu()] if has_data else [nothing] * 2
    return [_Factors(packed, pivots).order if has_order else nothing, *data]


@_rewrite(aten.linalg_lu.default)
def lu_in_three(a: Tensor, pivot: bool = True) -> list[Tensor]:
    return lu_unpacked(*lu_by_elimination(a, pivot)[:2], True, True)


@_rewrite(aten.linalg_lu_solve.default)
def solve_from_lu(
    packed: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False
) -> Tensor:
    inverse = _Factors(packed, pivots).inverse
    inverse = inverse.mT if adjoint else inverse
    return inverse @ b if left else b @ inverse


@_rewrite(aten.linalg_inv_ex.default)
def inverse_by_elimination(a: Tensor, check_errors: bool = False) -> list[Tensor]:
    return [_factored(a).inverse, _succeeded(a)]


@_rewrite(aten._linalg_solve_ex.default)
def solve_by_elimination(a: Tensor, b: Tensor, left: bool = True, **_: Any) -> list[Tensor]:
    factors, is_vector = _factored(a), b.ndim == 1 or same_shape(b.shape, a.shape[:-1])
    x = solve_from_lu(*factors, b.unsqueeze(-1) if is_vector else b, left)
    return [x.squeeze(-1) if is_vector else x, *factors, _succeeded(a)]


@_rewrite(aten._linalg_det.default)
def determinant_by_elimination(a: Tensor) -> list[Tensor]:
    factors = _factored(a)
    return [math.prod(factors.signed_diagonal.unbind(-1)), *factors]  # type: ignore[list-item]


@_rewrite(aten._linalg_slogdet.default)
def log_determinant_by_elimination(a: Tensor) -> list[Tensor]:
    factors = _factored(a)
    diagonal = factors.signed_diagonal
    return [math.prod(diagonal.sign().unbind(-1)), diagonal.abs().log().sum(-1), *factors]  # type: ignore[list-item]


def _cholesky_by_columns(a: Tensor, upper: bool) -> Tensor:
    rows, columns, a = torch.arange(_size(a))[:, None], [], a.mT if upper else a
    for at in range(len(rows)):
        column = a[..., at : at + 1]
        columns.append(torch.where(rows >= at, column / column[..., at : at + 1, :].sqrt(), 0))
        a = a - columns[-1] * columns[-1].mT
    return torch.cat(columns, -1).mT if upper else torch.cat(columns, -1)


@_rewrite(aten.linalg_cholesky_ex.default)
def cholesky_with_status(a: Tensor, upper: bool = False, **_: Any) -> list[Tensor]:
    """The status is the size of the first minor that is not positive, or 0."""
    factor = _cholesky_by_columns(a, upper)
    is_right = (factor.diagonal(0, -2, -1) > 0).int()
    count = is_right.cumprod(-1).sum(-1)
    return [factor, torch.where(count == a.shape[-1], 0, count + 1).int()]


@_rewrite(aten.cholesky_inverse.default)
def inverse_from_cholesky(factor: Tensor, upper: bool) -> Tensor:
    inverse = _triangular_inverse(factor.mT if upper else factor, False, False)
    return inverse.mT @ inverse


@_rewrite(aten.cholesky_solve.default)
def solve_from_cholesky(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    return inverse_from_cholesky(factor, upper) @ b


@_rewrite(aten.linalg_matrix_exp.default)
def matrix_exponential_by_squaring(a: Tensor) -> Tensor:
    """Taylor's series for the matrix, halved until its norm is under 1."""
    identity = torch.eye(_size(a, math.inf), dtype=a.dtype)
    halvings = a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True).log2().ceil().clamp(min=0)
    small, result = a / halvings.exp2(), identity
    for term in range(_TAYLOR_TERMS, 0, -1):
        result = identity + small @ result / term
    for done in range(_MOST_SQUARINGS):
        result = torch.where(halvings > done, result @ result, result)
    return torch.where(halvings > _MOST_SQUARINGS, torch.nan, result)


@REWRITES.add(aten.addbmm.default)
def addbmm_as_one_product(x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = (a.transpose(0, 1).flatten(1) @ b.flatten(0, 1)) * alpha
    return product + x * beta if beta else product


@REWRITES.add(aten._trilinear.default)
def bilinear_as_products(a: Tensor, weight: Tensor, b: Tensor, *axes: Any) -> Tensor:
    require(list(map(list, axes[:4])) == [[1, 3], [0], [1, 2], [2, 3]], "it is no bilinear layer")
    mixed = torch.nn.functional.linear(b, weight.flatten(0, 1)).unflatten(1, weight.shape[:2])
    return (mixed * a[:, None]).sum(2)
