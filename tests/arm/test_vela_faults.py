"""What Vela miscompiles is not emitted, and `verify` says so when it is."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerdeck.errors import VerificationError
from lowerdeck.pte import Pte
from lowerdeck.suite import judge
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck_arm import ArmTarget, builder, executor
from toolkit import host_ops, lowered_and_verified

WINDOWS = "lowerdeck.suite.cases.windows:cases"
U55, U85 = ArmTarget("ethos-u55"), ArmTarget("ethos-u85")
SMALL_U55 = dataclasses.replace(U55, macs=32)
CROP = Lambda(lambda x: x[..., 1:, 2:])
SLICED = {
    "batch": (lambda: nn.Conv2d(4, 8, 3, stride=2, padding=(0, 1)), (2, 4, 8, 8)),
    "dilation": (lambda: nn.Conv2d(9, 8, 3, 2, 2, dilation=3), (1, 9, 12, 12)),
    "multiplier": (lambda: nn.Conv2d(4, 8, 3, 2, 1, groups=4), (1, 4, 9, 8)),
    "pool": (lambda: nn.MaxPool2d(3, 2, (0, 1)), (2, 4, 8, 8)),
    "groups": (lambda: nn.Conv2d(16, 16, 3, padding=1, groups=2), (2, 16, 5, 5)),
    "crop": (
        lambda: nn.Sequential(nn.Conv2d(4, 4, 1), CROP, nn.Conv2d(4, 4, 3, 1, 1)),
        (2, 4, 8, 8),
    ),
}


def assert_exact(model, shape, target):
    x = torch.randn(shape)
    lowered = lowered_and_verified(model, x, target=target)
    assert not host_ops(lowered)
    executor.load_checked(Pte(lowered.buffer), lowered.artifacts).run("forward", [x])


@pytest.fixture
def no_fences(monkeypatch):
    monkeypatch.setattr(builder, "fenced", lambda calls, *_, **__: calls)


@pytest.mark.parametrize("target", [U55, U85], ids=["u55", "u85"])
@pytest.mark.parametrize("case", SLICED)
def test_slice_before_a_window_that_vela_splits(case, target):
    make, shape = SLICED[case]
    assert_exact(make(), shape, target)


@pytest.mark.parametrize("target", [U55, U85], ids=["u55", "u85"])
def test_slice_before_a_reduction(target):
    def reductions(x):
        return x[..., 2:3].amax(1), x[:, 1:].amin(2), x[:, 3:].argmax(3), (x > 1)[..., 1:].any(1)

    assert_exact(reductions, (2, 12, 5, 4), target)


@pytest.mark.parametrize(
    "sliced, shape",
    [
        (lambda x: x[1], (3, 2, 3, 8, 16)),
        (lambda x: x[2], (3, 2, 1, 2, 8, 4)),
        (lambda x: x[:, 1:].flatten(0, 1), (1, 3, 2, 8, 4)),
        (lambda x: x[:, 1:].unsqueeze(0), (2, 3, 2, 5, 16)),
    ],
)
def test_slice_of_a_high_rank_that_is_read_at_another(sliced, shape):
    assert_exact(lambda x: sliced(x.tanh()).sigmoid(), shape, U85)


WIDE_U85 = dataclasses.replace(U85, activation_bits=16)


def two_tables(x):
    return (x.sigmoid() * x + x.exp() * x.tanh()).tanh()


def test_two_wide_tables_in_one_chain():
    assert_exact(two_tables, (1, 4), WIDE_U85)
    assert_exact(nn.LSTM(7, 4), (2, 1, 7), WIDE_U85)


def test_booleans_as_wide_numbers():
    assert_exact(lambda x: (x > 0.5).float() * x, (6, 8), WIDE_U85)


def test_selection_from_a_tensor_with_two_shapes():
    def larger(x):
        column, row = x.reshape(5, 1), x.reshape(1, 5)
        return torch.where((column < row).any(1, keepdim=True), -1.0, column)

    assert_exact(larger, (5,), U85)


@pytest.mark.parametrize("op", [torch.sub, torch.mul, torch.maximum])
def test_one_tensor_in_two_shapes(op):
    def outer(x):
        row = x.tanh()
        return op(row, row.reshape(7, 1))

    assert_exact(outer, (1, 7), U55)


def test_integers_in_two_shapes():
    x = torch.tensor([[1, 5, 9]], dtype=torch.int32)

    def differences(x):
        x = x.clamp(0, 100)
        return x - x.reshape(3, 1)

    assert not host_ops(lowered_and_verified(differences, x, target=U55))


def test_slice_before_a_batch_of_products():
    assert_exact(lambda x: x[:, 4:] @ x[:, 4:].mT, (8, 8, 6), U55)


@pytest.mark.parametrize("op", [torch.sub, torch.mul])
def test_one_value_before_a_tensor_of_rank_5(op):
    assert_exact(lambda x: op(x.mean() + 1, x), (3, 6, 4, 5, 2), U55)


@pytest.mark.parametrize("bits", [8, 16])
def test_minimum_beside_a_reshape(bits):
    def minima(x):
        return x.amin(-1), x.reshape(2, 10).amin(0), (x > -1).all(1)

    assert_exact(minima, (4, 5), dataclasses.replace(U55, activation_bits=bits))


@pytest.mark.parametrize(
    "model",
    [
        Lambda(lambda x: F.hardswish(x.permute(0, 2, 3, 1).reshape(30, 4))),
        Lambda(lambda x: x.amax(1).sigmoid()),
        nn.Sequential(nn.Conv2d(4, 8, 3, groups=4), nn.Hardswish(), nn.Conv2d(8, 2, 1)),
    ],
)
def test_table_after_a_transpose_on_the_smallest_u55(model):
    assert_exact(model, (1, 4, 6, 5), SMALL_U55)


@pytest.mark.usefixtures("no_fences")
def test_verify_names_vela_and_the_op():
    make, shape = SLICED["batch"]
    model = nn.Sequential(nn.Tanh(), make(), nn.Sigmoid())
    with pytest.raises(VerificationError, match=r"(?s)conv2d.* in 1 .*Vela is at fault"):
        lowered_and_verified(model, torch.randn(shape), target=U55)


@pytest.mark.usefixtures("no_fences")
def test_suite_names_vela():
    result = judge.run_case("ethos-u85", ("lowerdeck.suite.cases:built_in",), "layer/conv_uneven")
    assert not result.outcome.is_pass and "Vela is at fault" in result.description


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("flow", ["ethos-u55", "ethos-u85"])
def test_random_window(flow, seed):
    result = judge.run_case(flow, (f"{WINDOWS}:{seed},1",), f"fuzz/window/{seed}")
    assert result.outcome.is_pass, result.description


@pytest.mark.parametrize("target", [U55, U85], ids=["u55", "u85"])
def test_depth_multiplier_before_padding_or_concatenation(target):
    thinned = nn.Conv2d(4, 8, 5, stride=(1, 4), padding=(0, 1), groups=4)
    assert_exact(thinned, (1, 4, 17, 14), target)
    a, b = nn.Conv2d(4, 8, 3, groups=4), nn.Conv2d(4, 8, 3)
    assert_exact(Lambda(lambda x, a, b: torch.cat([b(x), a(x)], 1), a=a, b=b), (1, 4, 9, 8), target)


@pytest.mark.parametrize("target", [U55, U85], ids=["u55", "u85"])
@pytest.mark.parametrize("axis", range(4))
def test_maximum_before_concatenation(axis, target):
    assert_exact(lambda x: torch.cat([x, x.amax(axis, True)], axis), (1, 5, 6, 4), target)


def test_product_before_concatenation():
    assert_exact(lambda x: torch.cat([x, x @ x], 1), (1, 8, 8), U55)
