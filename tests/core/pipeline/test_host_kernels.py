"""The host's kernels give PyTorch's results, or are worked around."""

import pytest
import torch

import lowerdeck
from host_sweep import DTYPES, NAMES, HostOnly, host_faults
from lowerdeck.pipeline.host import faults as known
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck_cadence import CadenceTarget
from toolkit import lowered_and_verified

# Probes that the kernels themselves get wrong.
FAULTY = {
    torch.bool: "sort",
    torch.uint8: "hardtanh bilinear_by_twos pow bitwise_right_shift",
    torch.int8: "pow power_of_3 remainder bitwise_left_shift",
    torch.int64: "floor pow_3 remainder_by_7 fmod trunc_divide sum right_by_70",
    torch.float16: "logit batch_norm batch_statistics wide_var",
    torch.float32: "sign bucketize group_norm mean_of_a_million sum_of_a_million_in_a_row",
    torch.float64: "remainder sum",
}
REFUSED = {"bilinear_aa/uint8", "bicubic_aa/uint8"}


@pytest.mark.parametrize("dtype", FAULTY, ids=str)
def test_faulty_kernels_are_worked_around(dtype):
    names = FAULTY[dtype].split()
    assert set(names) <= set(NAMES)
    assert host_faults([dtype], names) == ({}, set())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_kernel(dtype):
    faults, refused = host_faults([dtype])
    assert faults == {}
    assert refused <= REFUSED


@pytest.mark.slow
@pytest.mark.parametrize("fault", known.FAULTS, ids=lambda fault: fault.rewrite.name)
def test_each_work_around_is_still_needed(fault, monkeypatch):
    monkeypatch.setattr(known, "FAULTS", [each for each in known.FAULTS if each is not fault])
    assert any(host_faults([dtype], names.split())[0] for dtype, names in FAULTY.items())


def integer_ops(x, large):
    return x % 7, x.fmod(7), x.div(7, rounding_mode="trunc"), large**2 * large**3


INTEGERS = torch.tensor([-1, -8, 6, -(2**62) - 1]), torch.tensor([3001, -3001])


@pytest.mark.parametrize("target", ["xnnpack-fp32", CadenceTarget(), CadenceTarget(core="generic")])
def test_work_arounds_suit_hosts_with_few_kernels(target):
    lowered = lowered_and_verified(integer_ops, *INTEGERS, target=target)
    for actual, expected in zip(lowered.run(*INTEGERS), integer_ops(*INTEGERS), strict=True):
        assert torch.equal(actual, expected)


@pytest.mark.slow
def test_work_arounds_keep_to_the_firmwares_kernels():
    names = {*FAULTY[torch.int64].split(), *FAULTY[torch.int8].split()}
    assert host_faults([torch.int64], names, runner="corstone-300") == ({}, set())
    names = FAULTY[torch.float32].replace("bucketize", "").split()
    assert host_faults([torch.float32], names, runner="corstone-300") == ({}, set())


def test_an_integer_sum_is_exact_at_every_size():
    x, size = torch.tensor([[16777217, 2, 2]]), torch.export.Dim("size", max=9)
    lowered = lowerdeck.lower(Lambda(lambda x: x.sum(1)), (x,), dynamic_shapes=(({1: size},),))
    assert lowered.run(x)[0].tolist() == [16777221]
    assert lowered.run(x.repeat(1, 3))[0].tolist() == [3 * 16777221]


def test_ordinary_float_ops_keep_their_one_kernel():
    def model(x):
        return x % 3, x.sum(1), x.mean(), x**3, x.floor()

    kernels = lowerdeck.lower(Lambda(model), (torch.randn(64, 64),), HostOnly()).report.kernels
    families = {kernel.split("::")[1].split(".")[0] for kernel in kernels}
    assert families - {"view_copy", "et_view"} == {"remainder", "sum", "mean", "pow", "floor"}
