"""Mixtures of experts, in each of the ways that models write them."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import lowerdeck
from lowerdeck.execute.stock import StockExecutor
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db
from toolkit import target_or_skip

EXPERTS, WIDTH = 6, 32


def grouped(x, chosen, stack):
    owner, order = chosen.flatten().sort()
    ends = torch.histc(owner.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0).int()
    rows = F.grouped_mm(x[order // 2], stack.mT, offs=ends)
    return rows[order.argsort()].unflatten(0, (-1, 2)).sum(1)


def batched(x, chosen, stack):
    rows = x.repeat_interleave(2, 0).unsqueeze(-1)
    return torch.bmm(stack[chosen.flatten()], rows).reshape(-1, 2, stack.shape[1]).sum(1)


def by_einsum(x, chosen, stack):
    return torch.einsum("ti,taoi->tao", x, stack[chosen]).sum(1)


def from_the_right(x, chosen, stack):
    return (x[:, None, None] @ stack.mT.contiguous()[chosen]).sum((1, 2))


def dispatched(x, chosen, stack):
    total = x.new_zeros(x.shape[0], stack.shape[1])
    for expert, weight in enumerate(stack):
        rows = torch.where(chosen == expert)[0]
        total.index_add_(0, rows, F.linear(x[rows], weight))
    return total


WAYS = [grouped, batched, by_einsum, from_the_right, dispatched]


def call(tokens):
    return torch.randn(tokens, WIDTH), torch.rand(tokens, EXPERTS).topk(2)[1]


def mixture(way, outputs=48):
    return Lambda(way, stack=torch.randn(EXPERTS, outputs, WIDTH) / 6)


@pytest.mark.parametrize("target", ["xnnpack-fp32", "xnnpack-int8", "ethos-u85", "coreml-fp16"])
@pytest.mark.parametrize("way", WAYS)
def test_each_expert_is_a_layer_on_the_target(way, target):
    model, data = mixture(way), [call(5) for _ in range(16)]
    lowered = lowerdeck.lower(model, data[0], target_or_skip(target), calibration=data)
    layers = sum(n for x in lowered.report.partitions for op, n in x.ops.items() if "linear" in op)
    inputs = call(5)
    assert layers == EXPERTS and snr_db(lowered.run(*inputs)[0], model(*inputs)) > 20


@pytest.mark.parametrize("way", WAYS)
def test_an_expert_with_no_token_is_not_called(way):
    """Its delegate call is made to fail, as a jump whose condition is no boolean."""
    from lowerdeck.pte import schema
    from lowerdeck.pte.container import read_pte, write_pte

    model, x = mixture(way), torch.randn(1, WIDTH)
    file = read_pte(lowerdeck.lower(model, (x, torch.tensor([[0, 1]]))).buffer)
    (plan,) = file.program.execution_plan
    calls = [each.instr_args for each in plan.chains[0].instructions]
    ends = {c.destination_instruction for c in calls if isinstance(c, schema.JumpFalseCall)}
    delegated = [
        at for at, c in enumerate(calls[: max(ends)]) if isinstance(c, schema.DelegateCall)
    ]
    last = max(at for at in delegated if len(calls[at].args) == 2)  # A layer has one input.
    number = next(at for at, x in enumerate(plan.values) if isinstance(x.val, schema.Int))
    plan.chains[0].instructions[last].instr_args = schema.JumpFalseCall(number, 0)
    runtime, others = StockExecutor(write_pte(file)), torch.tensor([[3, 1]])
    torch.testing.assert_close(runtime.run("forward", (x, others))[0], model(x, others))
    with pytest.raises(lowerdeck.errors.ExecutionError):
        runtime.run("forward", (x, torch.tensor([[EXPERTS - 1, 1]])))


@pytest.mark.parametrize("way", WAYS)
def test_any_number_of_tokens_with_4_bit_weights(way):
    model, tokens = mixture(way, 512), {0: Dim("tokens", max=20)}
    options = {"dynamic_shapes": ((tokens, tokens),)}
    lowered = lowerdeck.lower(model, call(5), "xnnpack-8da4w", **options)
    assert len(lowered.buffer) < model.stack.numel() * 1.2
    for inputs in map(call, (2, 20, 7)):
        assert snr_db(lowered.run(*inputs)[0], model(*inputs)) > 18


def test_an_expert_that_calibration_never_picks_has_ranges():
    model = mixture(batched)
    data = [(torch.randn(5, WIDTH), torch.tensor([[0, 1]] * 5)) for _ in range(16)]
    lowered = lowerdeck.lower(model, data[0], "xnnpack-int8", calibration=data)
    inputs = data[0][0], torch.tensor([[4, 5]] * 5)
    assert snr_db(lowered.run(*inputs)[0], model(*inputs)) > 25


@pytest.mark.defaults
@pytest.mark.parametrize("way", [grouped, dispatched])
def test_rounding_that_sends_tokens_to_other_experts_is_no_fault(way):
    def routed(x, before, router, experts):
        return experts(x, router(before(x).tanh()).topk(2)[1])

    parts = {"before": torch.nn.Linear(WIDTH, WIDTH), "router": torch.nn.Linear(WIDTH, EXPERTS)}
    model, x = Lambda(routed, experts=mixture(way), **parts), torch.randn(300, WIDTH)
    lowered = lowerdeck.lower(model, (x,), "xnnpack-8da4w", min_snr_db=-torch.inf)
    errors = (lowered.run(x)[0] - model(x)).flatten(1).norm(dim=1) / model(x).flatten(1).norm(dim=1)
    assert errors.median() < 0.2 and errors.max() > 0.5 and not lowered.report.repairs
