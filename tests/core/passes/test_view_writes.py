"""Writes to a part of a tensor, which must not cost a second trace unless an alias sees them."""

import pytest
import torch
from torch.export import ExportedProgram

import lowerdeck
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.testing import lowered_and_verified


def mask(x):
    made = x.new_zeros(4, 6)
    made[:2, 3:] = 1
    made[1] = 2
    made[1:, ::2].zero_()
    return x + made


def old_value_is_read_first(x):
    y = x * 2
    before = y.t().sum(1)
    y[2, 1:] = x[0, :5]
    y[:, 0].mul_(3)
    return y + before


def view_sees_the_write(x):
    y = x * 2
    view = y.t()
    y[1:3] = 5
    return view + 1


def result_is_read_after_another_write(x):
    y = x * 2
    part = y[:2].add_(1)
    y[0] = 7
    return part + y[2:]


def whole_write_comes_between(x):
    y = x * 2
    part = y[1]
    whole = y.add_(1)
    part.fill_(3)
    return whole


@pytest.mark.parametrize(
    "function, needs_trace",
    [
        (mask, False),
        (old_value_is_read_first, False),
        (view_sees_the_write, True),
        (result_is_read_after_another_write, True),
        (whole_write_comes_between, True),
    ],
)
def test_the_result_is_pytorchs(function, needs_trace, monkeypatch):
    traces, trace, x = [], ExportedProgram.run_decompositions, torch.randn(4, 6)
    monkeypatch.setattr(
        ExportedProgram, "run_decompositions", lambda *given: traces.append(1) or trace(*given)
    )
    lowered = lowerdeck.lower(Lambda(function), (x,))
    torch.testing.assert_close(lowered.run(x)[0], function(x))
    assert bool(traces) == needs_trace


@pytest.mark.parametrize(
    "view",
    [
        lambda y: torch.broadcast_tensors(y, y[0])[0],
        lambda y: torch.meshgrid(y[0], y[1], indexing="ij")[0],
        lambda y: torch.atleast_3d(y, y)[1],
        lambda y: torch.einsum("ij->ji", y),
    ],
)
def test_a_write_shows_through_a_view_that_no_schema_marks(view):
    def forward(x):
        seen = view(y := x * 2)
        y.t().add_(1)
        return seen + 1

    x = torch.randn(3, 4)
    torch.testing.assert_close(lowered_and_verified(forward, x).run(x)[0], forward(x))
