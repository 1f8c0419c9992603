"""Arithmetic on dynamic sizes follows Python, whatever the runtime's own operators do."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import lowerdeck
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util import compare
from toolkit import assert_matches, target_or_skip


def numbers(n):
    low = n - 9
    return [
        *(-n % 4, low % 4, n % -4, low % -n, 7 % n, low // 4, n // -4, abs(low), n**2),
        *(rounded(low / 4) for rounded in (math.floor, math.ceil, math.trunc, round)),
        *(n / 3, torch.sym_max(n / 2, 3.2), low / 2 % 2, torch.sym_max(low, -2)),
        torch.sym_ite(n != 7, n, 2 * n),
    ]


def test_sizes_are_computed_as_in_python():
    model = Lambda(lambda x: [x[:1] * number for number in numbers(x.shape[0])])
    shapes = (({0: Dim("n", min=2, max=14)},),)
    lowered = lowerdeck.lower(model, (torch.ones(6),), dynamic_shapes=shapes)
    for n in range(2, 15):
        assert [y.item() for y in lowered.run(torch.ones(n))] == pytest.approx(numbers(n))


@pytest.mark.parametrize("target", ["xnnpack-fp32", "coreml-fp16"])
@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_a_dynamic_width_is_padded_to_a_multiple(target, mode):
    model = Lambda(
        lambda x, conv: conv(F.pad(x, (0, -x.shape[3] % 4, 0, 0), mode)), conv=nn.Conv2d(3, 4, 1)
    )
    shapes = (({3: Dim.DYNAMIC(min=8, max=20)},),)
    lowered = lowerdeck.lower(
        model.eval(), (torch.randn(1, 3, 5, 10),), target_or_skip(target), dynamic_shapes=shapes
    )
    for width in (9, 10, 11, 19):
        x = torch.randn(1, 3, 5, width)
        assert_matches(lowered.run(x), model(x), compare.FP16_DB)
