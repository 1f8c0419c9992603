"""Attention to a cache: on the `llm` runner's kernels, and without them."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import lowerdeck
from lowerdeck.pte import Pte, schema
from lowerdeck.pte.registered import CACHE_KERNELS, load_llm_kernels
from lowerdeck_runners.llm.runner import LlmRunner
from toolkit import assert_matches

ROOM, WIDTH, HEADS, GROUPS = 24, 8, 4, 2
SLOTS = torch.arange(ROOM)
MASKS = {
    "causal": lambda at: at[:, None] >= SLOTS,
    "from a table": lambda at: torch.ones(ROOM, ROOM).tril().bool()[at],
    "additive": lambda at: torch.where(at[:, None] >= SLOTS, 0.0, -math.inf)[None, None],
    "window": lambda at: (at[:, None] >= SLOTS) & (at[:, None] - 14 < SLOTS),
    "narrow": lambda at: (at[:, None] >= SLOTS) & (at[:, None] - 3 < SLOTS),
    "narrow with a sink": lambda at: MASKS["narrow"](at) | (SLOTS == 0),
    "prefix": lambda at: (at[:, None] >= SLOTS) | (SLOTS < 3),
    "empty first row": lambda at: at[:, None] > SLOTS,
    "by head": lambda at: (at[:, None] >= SLOTS) * torch.arange(1.0, 5.0)[:, None, None],
}


class Layer(nn.Module):
    """`time_first` is the layout of ExecuTorch's own models, and the other is Hugging Face's."""

    def __init__(self, mask="causal", time_first=False, takes_all_positions=False):
        super().__init__()
        self.mask, self.axis, self.all = MASKS[mask], 2 - time_first, takes_all_positions
        self.qkv, self.out = nn.Linear(16, (HEADS + 2 * GROUPS) * WIDTH), nn.Linear(32, 16)
        shape = (1, ROOM, GROUPS, WIDTH) if time_first else (1, GROUPS, ROOM, WIDTH)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(shape))

    def heads(self, x):
        return self.qkv(x).unflatten(2, (-1, WIDTH)).split([HEADS, GROUPS, GROUPS], 2)

    def forward(self, x, start):
        at, (q, k, v) = start if self.all else start + torch.arange(x.shape[1]), self.heads(x)
        if self.axis == 1:
            self.keys[:, at], self.values[:, at] = k, v
            k, v = self.keys.transpose(1, 2), self.values.transpose(1, 2)
        else:
            k = self.keys.index_copy_(2, at, k.transpose(1, 2))
            v = self.values.index_copy_(2, at, v.transpose(1, 2))
        k, v = (each.repeat_interleave(HEADS // GROUPS, 1) for each in (k, v))
        y = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, self.mask(at), scale=0.3)
        return self.out(y.transpose(1, 2).flatten(2))


def steps(takes_all_positions=False):
    start = 0
    for length in (6, 1, 8, 5, 1, 1):
        at = torch.arange(start, start + length)
        yield torch.randn(1, length, 16), at.flip(0) if takes_all_positions else at[:1]
        start += length


def lowered_and_run(model, runner=LlmRunner(), takes_all_positions=False):  # noqa: B008
    calls, length = list(steps(takes_all_positions)), Dim("length", min=1, max=8)
    shapes = ({1: length}, {0: length} if takes_all_positions else None)
    lowered = lowerdeck.lower(model, calls[0], dynamic_shapes=shapes, runner=runner)
    lowered.verify(calls=calls)
    for call in calls:
        assert_matches(lowered.run(*call), model(*call), 90)
    return lowered


def attention_calls(lowered):
    """For each call of the kernel, "causal" if it reads what is filled, or else how many rows."""
    plan = Pte(lowered.buffer).plans["forward"]
    calls = [each.instr_args for each in plan.chains[0].instructions]
    calls = [each for each in calls if isinstance(each, schema.KernelCall)]
    own = [each for each in calls if plan.operators[each.op_index].name == "llama::custom_sdpa"]
    given = [[plan.values[at].val for at in each.args] for each in own]
    if any(args[6].bool_val for args in given):  # The other branch is for one token.
        given = [args for args in given if args[6].bool_val]
    return ["causal" if args[6].bool_val else args[1].sizes[1] for args in given]


@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_a_cache_is_written_and_read_in_place(mask, time_first):
    lowered = lowered_and_run(Layer(mask, time_first))
    assert "llama::update_cache.out" in lowered.report.kernels
    assert not {"aten::copy_", "aten::index_put.out"} & set(lowered.report.kernels)
    read = dict.fromkeys(("causal", "from a table", "additive"), "causal") | {"narrow": 3 + 8 - 1}
    assert attention_calls(lowered) == ([] if mask == "by head" else [read.get(mask, ROOM)])


@pytest.mark.parametrize("time_first", [False, True])
def test_positions_that_may_come_in_any_order(time_first):
    lowered = lowered_and_run(Layer("causal", time_first, True), takes_all_positions=True)
    assert "llama::update_cache_with_indices.out" in lowered.report.kernels
    assert attention_calls(lowered) == [ROOM]


def test_a_plain_runtime_needs_no_cache_kernel():
    load_llm_kernels()
    kernels = lowered_and_run(Layer(), runner=None).report.kernels
    assert not CACHE_KERNELS & set(kernels) and "aten::expand_copy.out" not in kernels


class CallsTheKernels(Layer):
    def __init__(self, in_one):
        super().__init__(time_first=True)
        self.in_one = in_one

    def forward(self, x, start):
        (q, k, v), first = (each.contiguous() for each in self.heads(x)), start[0].item()
        llama, caches = torch.ops.llama, (self.keys, self.values)
        if self.in_one:
            y = llama.sdpa_with_kv_cache(q, k, v, *caches, first, x.shape[1], None, 0.0, True)
        else:
            llama.update_cache(k, self.keys, first)
            llama.update_cache(v, self.values, first)
            y = llama.custom_sdpa(q, *caches, first, None, 0.0, True)
        return self.out(y.flatten(2))


@pytest.mark.parametrize("in_one", [False, True])
@pytest.mark.parametrize("runner", [None, LlmRunner()], ids=["plain", "llm"])
def test_a_model_that_calls_the_kernels_itself(runner, in_one):
    load_llm_kernels()
    lowered = lowered_and_run(CallsTheKernels(in_one), runner)
    assert attention_calls(lowered) == (["causal"] if runner else [])


def test_one_method_attends_to_all_that_another_has_cached():
    class Cross(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("memory", torch.zeros(1, 2, ROOM, WIDTH))

    class Fill(nn.Module):
        def forward(self, x):
            return self.cross.memory.copy_(x.tanh()).mean()

    class Read(nn.Module):
        def forward(self, q):
            return F.scaled_dot_product_attention(q.relu(), self.cross.memory, self.cross.memory)

    models = {"fill": Fill(), "forward": Read()}
    models["fill"].cross = models["forward"].cross = Cross()
    inputs = {"fill": (torch.randn(1, 2, ROOM, WIDTH),), "forward": (torch.randn(1, 2, 3, WIDTH),)}
    lowered = lowerdeck.lower(models, inputs, runner=LlmRunner())
    lowered.verify()
    assert attention_calls(lowered) == [ROOM]
