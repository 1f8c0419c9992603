"""Finding RMS norms that are spelt out in arithmetic."""

import pytest
import torch

from lowerdeck.ir.editor import Editor
from lowerdeck.passes import canonicalize
from lowerdeck.passes.canonical.rms_norm import fuse_rms_norms
from toolkit import export, ops, run_checked

GAIN = torch.linspace(-1, 2, 6)


def power(x, axis=-1, eps=0.1):
    return x.pow(2).mean(axis, keepdim=True) + eps


def fused(function):
    def fuse(program):
        editor = Editor(program)
        fuse_rms_norms(editor)
        editor.finish()

    return ops(run_checked(fuse, canonicalize(export(function, torch.randn(6, 6)))))


@pytest.mark.parametrize(
    ("function", "after"),
    [
        (lambda x: GAIN * (x * power(x).rsqrt()), []),
        (lambda x: x / power(x).sqrt() * GAIN[None], []),
        (lambda x: power(x) ** -0.5 * x * GAIN[:, None], ["mul"]),
        (lambda x: x * power(x).rsqrt() * GAIN[None, None], ["mul"]),
    ],
)
def test_becomes_one_op(function, after):
    assert fused(function) == ["rms_norm", *after]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * power(x, 0).rsqrt(),
        lambda x: x * power(x, eps=GAIN.abs()).rsqrt(),
        lambda x: x.relu() * power(x).rsqrt(),
        lambda x: power(x).sqrt() / x,
        lambda x: x * (x.pow(2).mean(-1) + 0.1).rsqrt(),
    ],
)
def test_lookalike_is_left(function):
    assert "rms_norm" not in fused(function)
