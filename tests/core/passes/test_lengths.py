"""Lengths that depend on the data, and recurrent layers of a dynamic length."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import lowerdeck
from lowerdeck import ExecutionError, InputError
from lowerdeck.suite.cases.tools import Lambda
from toolkit import assert_matches, host_ops, lowered_and_verified, target_or_skip

ROWS = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
LAYERS = {"linear", "conv1d", "conv_transpose1d", "layer_norm"}


def speech(tokens, durations, mix, smooth, stretch):
    frames = tokens.repeat_interleave(durations, 0)
    torch._check(frames.shape[0] >= 2)
    torch._check(frames.shape[0] <= 20)
    return stretch(smooth(mix(frames).t()[None]).relu())


def synthesizer():
    convs = nn.Conv1d(8, 8, 3, padding=1), nn.ConvTranspose1d(8, 2, 4, 2, 1)
    return Lambda(speech, mix=nn.Linear(8, 8), smooth=convs[0], stretch=convs[1])


@pytest.mark.parametrize("target", ["xnnpack-fp32", "tosa-fp32"])
def test_layers_behind_a_length_are_one_partition_at_every_length(target):
    model = synthesizer()
    lowered = lowered_and_verified(
        model, ROWS, torch.tensor([1, 2, 3, 1, 2, 3]), target=target_or_skip(target)
    )
    assert len(lowered.report.partitions) == 1 and not LAYERS & set(host_ops(lowered))
    for durations in ([0, 2, 0, 0, 0, 0], [5, 5, 5, 5, 0, 0], [1, 0, 1, 4, 0, 1]):
        durations = torch.tensor(durations)
        assert_matches(lowered.run(ROWS, durations), model(ROWS, durations), 100)
    with pytest.raises(ExecutionError):
        lowered.run(ROWS, torch.full([6], 4))


PICKS = {
    "mask": lambda x: x[x[:, 0] > 0],
    "nonzero": lambda x: x[torch.where(x[:, 0] > 0)[0]],
    "masked_select": lambda x: x[:, :2].masked_select(x[:, :2] > 0)[:, None].expand(-1, 8),
}


@pytest.mark.parametrize(
    ("name", "target"), [*((name, "xnnpack-fp32") for name in PICKS), ("mask", "tosa-fp32")]
)
def test_none_or_all_rows_may_be_picked(name, target):
    layers = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3), nn.Softmax(-1))
    model = Lambda(lambda x, layers: layers(PICKS[name](x)), layers=layers)
    lowered = lowered_and_verified(model, ROWS, target=target_or_skip(target))
    assert not LAYERS & set(host_ops(lowered))
    for x in (-ROWS.abs(), ROWS.abs()):
        assert_matches(lowered.run(x), model(x))


@pytest.mark.parametrize(
    "across", [lambda y: y.softmax(0), lambda y: y.mean(0), lambda y: y.t() @ y]
)
def test_padding_never_reaches_an_op_across_the_rows(across):
    model = Lambda(lambda x, layer: across(layer(PICKS["mask"](x))), layer=nn.Linear(8, 4))
    assert_matches(lowerdeck.lower(model, (ROWS,)).run(ROWS), model(ROWS))


def test_length_without_a_bound_says_what_to_write():
    model = Lambda(lambda x, counts: x.repeat_interleave(counts, 0))
    with pytest.raises(InputError, match=r"repeat_interleave.* write torch\._check\(y\.shape"):
        lowerdeck.lower(model, (ROWS, torch.arange(6)))


def written_in_place(x, layer):
    y = layer(x)[0] * 2
    y[:, 0] += 1
    return y


@pytest.mark.parametrize(
    ("make", "call", "target"),
    [
        (lambda **k: nn.LSTM(8, 5, 2, bidirectional=True, proj_size=3, **k), None, "xnnpack-fp32"),
        (lambda **k: nn.GRU(8, 5, bias=False, bidirectional=True, **k), None, "coreml-fp32"),
        (lambda **k: nn.RNN(8, 5, **k), written_in_place, "xnnpack-fp32"),
    ],
)
def test_recurrent_layer_takes_any_batch_and_length(make, call, target):
    model = Lambda(call or (lambda x, layer: layer(x)), layer=make(batch_first=True))
    sizes = {"inputs": ({0: Dim("batch", max=4), 1: Dim("steps", max=5000)},)}
    example = (torch.randn(2, 3, 8),)
    lowered = lowerdeck.lower(model, example, target_or_skip(target), dynamic_shapes=sizes)
    assert lowered.report.partitions
    for x in (torch.randn(4, 40, 8), torch.randn(2, 2, 8), torch.randn(3, 7, 8)):
        assert_matches(lowered.run(x), model(x))


def test_packed_sequence_says_what_to_write():
    def last_state(x, lengths, layer):
        return layer(nn.utils.rnn.pack_padded_sequence(x, lengths))[1]

    model = Lambda(last_state, layer=nn.GRU(8, 4))
    with pytest.raises(InputError, match=r"output\[torch\.arange\(batch\), lengths - 1\]"):
        lowerdeck.lower(model, (torch.randn(5, 2, 8), torch.tensor([5, 3])))


def test_scans_sorts_and_scatters_on_the_runtime():
    """The host's own kernels decide which of equal values comes first, and which write lasts."""

    def every(x, index):
        scattered = [
            x[:, :7].nan_to_num().scatter_reduce(1, index, x, how, include_self=False)
            for how in ("amax", "amin", "prod")
        ]
        return x.cumprod(1), x.cummax(1), x.cummin(1), x.sort(stable=True), scattered

    x = torch.randn(4, 70).round().index_fill(1, torch.tensor([9, 50]), torch.nan)
    model, inputs = Lambda(every), (x, torch.randint(6, (3, 20)))
    expected = torch.utils._pytree.tree_leaves(model(*inputs))
    torch.testing.assert_close(
        lowerdeck.lower(model, inputs).run(*inputs), expected, equal_nan=True
    )
