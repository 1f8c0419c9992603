"""State in firmware that has no float."""

import contextlib
import subprocess

import pytest
import torch
from torch import nn

import lowerdeck
from lowerdeck.pte import Pte, describe_value
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db
from lowerdeck_arm import ArmTarget
from lowerdeck_arm.runner.corstone import CorstoneRunner
from streaming import (
    STEPS,
    Gru,
    RingBuffer,
    StreamingConvolution,
    assert_shares_state,
    assert_tracks,
    lowered_stream,
)
from toolkit import lowered_and_verified, needs_runner

pytestmark = needs_runner("corstone-300")
INTEGERS = ArmTarget(integer_io=True)


def dtypes(pte):
    values = (describe_value(each.val) for each in pte.plans["forward"].values)
    return {value.dtype for value in values if hasattr(value, "dtype")}


@pytest.mark.parametrize("kind", [StreamingConvolution, Gru, RingBuffer])
def test_buffers_stay_integer_and_track_pytorch(kind, tmp_path):
    lowered, model = lowered_stream(kind, INTEGERS, runner="corstone-300")
    lowered.verify()
    pte = Pte(lowered.buffer)
    assert not any(dtype.is_floating_point for dtype in dtypes(pte))
    with CorstoneRunner().boot(pte, {}, tmp_path) as board:
        assert_tracks(lowered, model, board)
    if kind is not RingBuffer:
        code = subprocess.check_output(["arm-none-eabi-objdump", "-d", tmp_path / "firmware.elf"])
        assert b".f32" not in code


@pytest.mark.parametrize("first", [torch.zeros, torch.randn])
def test_state_that_the_caller_carries_has_one_scale(first):
    gru = Gru().eval().requires_grad_(False)
    model = Lambda(lambda x, hidden, gru: gru.step(x, hidden), gru=gru)
    batches = [(torch.randn(Gru.shape) * 2, first(1, 1, 16) / 3) for _ in range(40)]
    lowered = lowerdeck.lower(model, batches[0], INTEGERS, calibration=batches)
    x, hidden, y, passed_back = ((t.scale, t.zero_point) for t in lowered.report.integer_io)
    assert hidden == passed_back and len({x, hidden, y}) == 3
    ours = theirs = torch.zeros(1, 1, 16)
    for x in torch.randn(STEPS, *Gru.shape):
        ours, theirs = lowered.run(x, ours)[1], model(x, theirs)[1]
    assert snr_db(ours, theirs) > (25 if first is torch.randn else 10)


def test_input_that_only_has_the_shape_of_state_keeps_its_own_scale():
    inputs = torch.randn(64) * 100, torch.randn(64)
    lowered = lowered_and_verified(torch.add, *inputs, target=INTEGERS)
    _, small, result = (each.scale for each in lowered.report.integer_io)
    assert small < result / 50


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls.add_(1)
        return x.tanh()


def test_buffer_that_the_host_computes_on_stays_float():
    lowered = lowered_and_verified(Counting(), torch.randn(9), target=INTEGERS, keep_on_host="add")
    assert dtypes(Pte(lowered.buffer)) == {torch.int8, torch.float32}


@pytest.mark.parametrize(
    ("target", "first"), [(ArmTarget(), 0.0), (INTEGERS, 0.0), (INTEGERS, 0.5)]
)
def test_methods_share_their_state(target, first, tmp_path):
    with contextlib.ExitStack() as stack:

        def load(pte):
            return stack.enter_context(CorstoneRunner().boot(pte, {}, tmp_path))

        lowered = assert_shares_state(target, load, first, db=15)
    assert ("quantized_decomposed" in str(lowered.report.kernels)) != target.integer_io
