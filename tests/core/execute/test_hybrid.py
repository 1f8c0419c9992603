"""The executor that cuts a .pte at its delegate calls, checked against the stock runtime."""

import pytest
import torch

from lowerdeck import ExecutionError
from lowerdeck.execute.hybrid import HybridExecutor
from lowerdeck.execute.stock import StockExecutor
from lowerdeck.pte import Pte
from toolkit import lowered_case


@pytest.mark.parametrize(
    "name", ["model/mutable_buffer", "model/cond", "model/encoder", "op/split"]
)
def test_host_instructions_give_what_the_runtime_gives(name):
    lowered, model, inputs = lowered_case(name)
    lowered, _, _ = lowered_case(name, keep_on_host=type(model))
    hybrid, stock = HybridExecutor(Pte(lowered.buffer), {}), StockExecutor(lowered.buffer)
    for _ in range(2):
        torch.testing.assert_close(hybrid.run("forward", inputs), stock.run("forward", inputs))


def test_delegate_that_nothing_serves_is_a_load_error():
    renamed = lowered_case("layer/linear")[0].buffer.replace(b"XnnpackBackend", b"UnknownBackend")
    with pytest.raises(ExecutionError, match="UnknownBackend cannot run beside Other"):
        HybridExecutor(Pte(renamed), {"Other": print})
