"""Models that write to their buffers, on a runtime that has no `copy_`."""

import contextlib

import pytest
import torch

from lowerdeck.execute.stock import StockExecutor
from lowerdeck.pte import Pte, is_built_in
from lowerdeck_cadence import CadenceTarget
from lowerdeck_cadence.cores import kernels_of
from lowerdeck_cadence.runner.xtensa import XtensaRunner
from streaming import (
    Gru,
    RingBuffer,
    StreamingConvolution,
    assert_shares_state,
    assert_tracks,
    lowered_stream,
)
from toolkit import lowered_and_verified, lowered_case, needs_runner


@needs_runner("xtensa")
@pytest.mark.parametrize("kind", [StreamingConvolution, Gru, RingBuffer])
def test_firmware_tracks_pytorch(kind, tmp_path):
    lowered, model = lowered_stream(kind, "cadence-int8")
    lowered.verify()
    assert {k for k in lowered.report.kernels if not is_built_in(k)} <= kernels_of("hifi")
    with XtensaRunner().boot(Pte(lowered.buffer), {}, tmp_path) as board:
        assert_tracks(lowered, model, board)


def test_stock_runtime_takes_a_buffer_as_the_output_of_a_clone():
    lowered, model, inputs = lowered_case("model/mutable_buffer", "cadence-int8", keep_on_host=[""])
    assert "aten::clone.out" in lowered.report.kernels
    stock = StockExecutor(lowered.buffer)
    for _ in range(3):
        torch.testing.assert_close(stock.run("forward", inputs)[0], model(*inputs))


def test_input_is_written_to():
    lowered_and_verified(lambda x: x.mul_(2).tanh(), torch.randn(3, 4), target="cadence-int8")


@needs_runner("xtensa")
def test_methods_share_their_state_beside_memory_banks(tmp_path):
    with contextlib.ExitStack() as stack:

        def load(pte):
            return stack.enter_context(XtensaRunner().boot(pte, {}, tmp_path))

        assert_shares_state(CadenceTarget(memory_bank=(400, 4096)), load, db=15)
