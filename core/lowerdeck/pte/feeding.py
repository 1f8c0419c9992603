"""Lets a language model's method take any number of tokens, by running it on pieces of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowerdeck.ir.shapes import TensorType
from lowerdeck.options import Feeding
from lowerdeck.pte.assembler import Assembler, Ref, upper_bound
from lowerdeck.pte.guards import GuardWriter

_INTS = torch.ListType.ofInts()
_PADDING = -1


@dataclass(frozen=True)
class Piece:
    """One compiled form of the method. `write` takes its inputs, and fills the method's outputs."""

    tokens: Tensor  # the type of its first input
    sizes: Sequence[int]  # the numbers of tokens that it takes, if not all up to its bound
    write: Callable[[list[Any]], None]


def tokens_input(code: Assembler, feeding: Feeding) -> Ref:
    ref = code.tensor(TensorType((1, feeding.longest), torch.int64))
    code.make_resizable(ref)
    return ref


def feed(code: Assembler, feeding: Feeding, inputs: list[Any], pieces: Sequence[Piece]) -> None:
    """The first two inputs are the tokens and the first one's position. Longer pieces go first."""
    tokens, start, *others = inputs
    first = code.compute("aten::_local_scalar_dense", start)
    checks = GuardWriter(code, {"tokens": tokens}, {"start": first})
    checks.write("tokens.shape[0] == 1 and tokens.shape[1] >= 1")
    checks.write(f"0 <= start <= {feeding.longest} - tokens.shape[1]")
    done = code.variable()
    code.copy(0, done)
    if feeding.first_token is not None:
        tokens, first = _with_first_token(code, feeding, tokens, first, done)
    count = code.size(tokens, 1)
    for piece in sorted(pieces, key=lambda each: -upper_bound(each.tokens.shape[1])):
        most = upper_bound(piece.tokens.shape[1])
        with code.loop() as top:
            left = code.compute("sub", count, done)
            least = 1 if feeding.is_padded else min(piece.sizes, default=1)
            leave = code.jump(unless=code.compute("ge", left, least))
            size: Any = least if piece.sizes and not feeding.is_padded else left
            for each in sorted({*piece.sizes, most}):
                size = code.compute("sym_ite", code.compute("ge", left, each), each, size)
            end, position = (
                code.compute("add", done, size),
                code.tensor(TensorType((1,), torch.int64)),
            )
            own = _sliced(code, tokens, done, end, piece.tokens, feeding.is_padded)
            code.call(
                "aten::full.out",
                code.literal([1], _INTS),
                code.compute("add", first, done),
                position,
                position,
            )
            piece.write([own, position, *others])
            code.copy(end, done)
            code.jump(top)
        code.land(leave)


def _sliced(code: Assembler, tokens: Ref, start: Any, end: Any, like: Tensor, pads: bool) -> Ref:
    piece = code.tensor(like)
    code.call("aten::slice_copy.Tensor_out", tokens, 1, start, end, 1, piece, piece)
    if not pads:
        return piece
    code.make_resizable(piece)
    lacking, whole = code.compute("sub", like.shape[1], code.size(piece, 1)), code.tensor(like)
    code.call(
        "aten::constant_pad_nd.out",
        piece,
        code.literal([0, lacking], _INTS),
        _PADDING,
        whole,
        whole,
    )
    return whole


def _with_first_token(
    code: Assembler, feeding: Feeding, tokens: Ref, first: Ref, done: Ref
) -> tuple[Ref, Ref]:
    """The tokens after that one, and its position. It is skipped unless a new text lacks it."""
    longer = code.tensor(TensorType((1, feeding.longest + 1), torch.int64))
    code.make_resizable(longer)
    code.call(
        "aten::constant_pad_nd.out",
        tokens,
        code.literal([1, 0], _INTS),
        feeding.first_token,
        longer,
        longer,
    )
    shift = code.variable()  # It lasts from call to call, and moves all later positions.
    code.copy(1, done)
    goes_on = code.jump(unless=code.compute("eq", first, 0))
    given = _sliced(code, tokens, 0, 1, torch.empty(1, 1, dtype=torch.int64), False)
    has_it = code.compute(
        "eq", code.compute("aten::_local_scalar_dense", given), feeding.first_token
    )
    code.copy(code.compute("sym_ite", has_it, 0, 1), shift)
    code.copy(code.compute("sub", 1, shift), done)
    code.land(goes_on)
    return longer, code.compute("sub", code.compute("add", first, shift), 1)
