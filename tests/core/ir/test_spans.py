"""The proof of integer ranges."""

import pytest
import torch

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.program import results, user_inputs
from lowerdeck.ir.spans import Span, integer_spans
from lowerdeck.passes import canonicalize
from toolkit import export

TABLE = torch.linspace(-1, 1, 40).reshape(20, 2)


@pytest.mark.parametrize(
    ("index", "span"),
    [
        (lambda n: TABLE.index_select(0, n), Span(0, 19)),
        (lambda n: TABLE[n], Span(-20, 19)),
        (lambda n: torch.embedding(TABLE, n[:, None] + 3), Span(-3, 16)),
        (lambda n: torch.embedding(TABLE, torch.tensor(30) - n), Span(11, 30)),
        (lambda n: torch.embedding(TABLE, n // 2), Span.of_type(torch.int64)),
    ],
)
def test_span_of_an_input_follows_from_its_use(index, span):
    program = canonicalize(export(index, torch.tensor([11, 12])))
    assert integer_spans(Editor(program))[user_inputs(program)[0]] == span


@pytest.mark.parametrize(
    ("forward", "span"),
    [
        (lambda n: n.clamp(-3, 5) * n.clamp(2, 7) - 1, Span(-22, 34)),
        (lambda n: n.to(torch.int8).int() + (n > 0).int(), Span(-128, 128)),
        (lambda n: torch.where(n > 0, n % 10, -4), Span(-4, 9)),
        (lambda n: n.float().argmax().int() * 3, Span(0, 3)),
        (lambda n: n.clamp(min=0) - 1, Span(-1, 2**31 - 2)),
        (lambda n: n.clamp(min=0) + 1, Span.of_type(torch.int32)),
        (lambda n: (n.clamp(0, 4).long() * 2**30).int(), Span.of_type(torch.int32)),
    ],
)
def test_span_of_a_result_follows_from_its_operands(forward, span):
    program = canonicalize(export(forward, torch.tensor([11, 12], dtype=torch.int32)))
    assert integer_spans(Editor(program))[results(program.graph)[0]] == span
