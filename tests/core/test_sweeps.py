"""Every elementwise function over its whole range, and with constants that invite shortcuts."""

import itertools

import pytest
import torch

from lowerdeck.errors import VerificationError
from lowerdeck.rewrites import Rewrite, Rewrites
from lowerdeck_coreml import CoreMLTarget, serialize
from sweeps import FUNCTIONS, Probe, float_faults, quantized_faults, run_together
from toolkit import lowered_and_verified

aten, slow = torch.ops.aten, pytest.mark.slow


def beyond(size):
    return lambda x: x.abs() > size


# The limits of vendors' kernels, which each backend's page states.
XNNPACK = {
    **dict.fromkeys(["sin", "cos", "sinc"], beyond(1e6)),
    "tan": lambda x: (x.abs() > 1e6) | (x.cos().abs() < 1e-7),
    **dict.fromkeys(["sqrt", "rsqrt", "pow_0.5", "pow_-0.5", "pow_1.5", "pow_-1.5"], beyond(4e37)),
}
BY_TANH = ["tanh", "tanhshrink", "expm1", "elu", "elu_wide", "selu", "celu"]
TOSA = {
    **dict.fromkeys(BY_TANH, lambda x: x.abs() < 0.25),
    **dict.fromkeys(["pow_1.5", "pow_0.375"], lambda x: x.isfinite() & (x.log().abs() > 2)),
}


@pytest.mark.parametrize(
    "target, dtype, excused",
    [
        ("xnnpack-fp32", torch.float32, XNNPACK),
        pytest.param("xnnpack-fp16", torch.float16, XNNPACK, marks=slow),
        pytest.param("xnnpack-dynamic-int8", torch.float32, XNNPACK, marks=slow),
        pytest.param("xnnpack-8da4w", torch.float32, XNNPACK, marks=slow),
        pytest.param("coreml-fp32", torch.float32, {}, marks=slow),
        ("coreml-fp16", torch.float16, {}),
        pytest.param("coreml-int8", torch.float16, {}, marks=slow),
        pytest.param("tosa-fp32", torch.float32, TOSA, marks=slow),
    ],
)
def test_float_targets_are_right_over_the_whole_range(target, dtype, excused):
    assert float_faults(target, dtype, excused=excused) == {}


def test_functions_of_tanh_on_tosa_are_near_in_absolute_terms():
    x = torch.linspace(-0.25, 0.25, 101)
    probes = [Probe(name, FUNCTIONS[name], (x,)) for name in BY_TANH]
    for name, (actual,) in run_together(probes, "tosa-fp32").items():
        torch.testing.assert_close(actual, FUNCTIONS[name](x), rtol=0, atol=4e-7)


def test_kernels_that_were_wrong_far_out():
    assert float_faults("xnnpack-fp16", torch.float16, ["gelu_tanh", "rsqrt", "mish"]) == {}
    # TOSA's power is as precise as exp(y * log(x)) is.
    assert float_faults("tosa-fp32", torch.float32, ["pow_1.5", "pow_0.375"], roundings=256) == {}


@slow
@pytest.mark.parametrize(
    "target", ["xnnpack-int8", "tosa-int8", "ethos-u55", "ethos-u85", "cadence-int8"]
)
def test_quantized_targets_are_right_in_every_band(target):
    assert quantized_faults(target, 8) == {}


@slow
def test_core_ml_with_int8_activations_is_right_as_far_as_fp16_reaches():
    target = CoreMLTarget("coreml-int8", int8_activations=True)
    assert quantized_faults(target, 8, largest=3e4) == {}


ARITHMETIC = "add sub mul div floor_divide remainder fmod pow maximum minimum eq lt"
BINARY = {name: getattr(torch, name) for name in ARITHMETIC.split()}
BINARY["trunc_divide"] = lambda a, b: torch.div(a, b, rounding_mode="trunc")
SHAPES = {"number": None, "scalar": (), "same": (8,), "broadcasting": (2, 1)}


def with_constants(dtype, names, shapes):
    """Each op feeds another, since a clean-up pass spares an op that gives an output."""
    x = torch.tensor([-7.5, -3, -1.25, -1, 1, 2, 2.75, 6]).to(dtype)
    for name, value, shape, first in itertools.product(names, (0, 1, -1), shapes, (False, True)):
        if shape == "number" and (first or name in ("maximum", "minimum")):
            continue
        fixed = value if shape == "number" else torch.full(SHAPES[shape], value, dtype=dtype)

        def function(x, op=BINARY[name], fixed=fixed, first=first):
            return (op(fixed, x) if first else op(x, fixed)).flip(-1)

        divides = "div" in name or name in ("remainder", "fmod")
        undefined = (divides and value == 0 and not first) or (name == "pow" and value < 1)
        if dtype.is_floating_point or not undefined:
            yield Probe(f"{name}/{value}/{shape}/{'first' if first else 'second'}", function, (x,))


def assert_constants_are_right(target, dtype, names=BINARY, shapes=SHAPES):
    probes = list(with_constants(dtype, names, shapes))
    results = run_together(probes, target)
    for name, function, inputs in probes:
        assert isinstance(results[name], list), f"{name}: {results[name]}"
        near = {"rtol": 2e-3, "atol": 0} if "fp16" in target and dtype.is_floating_point else {}
        expected = function(*inputs)
        torch.testing.assert_close(results[name][0], expected, equal_nan=True, msg=name, **near)


def test_core_ml_keeps_a_rounded_division_by_one():
    divisions = ["floor_divide", "remainder", "fmod"]
    assert_constants_are_right("coreml-fp32", torch.float32, divisions, ["number"])


def test_an_op_whose_pieces_are_wrong_only_together_is_named(monkeypatch):
    monkeypatch.setattr(serialize, "_PASSES", ("common::noop_elimination", *serialize._PASSES))
    rewrites = Rewrites(Rewrite((aten.remainder.Tensor,), lambda a, b: a - a // b * b))
    monkeypatch.setattr(CoreMLTarget, "rewrites", rewrites)
    with pytest.raises(VerificationError, match=r"aten\.remainder.*all of its 3 pieces"):
        lowered_and_verified(lambda x: x.remainder(1.0), torch.randn(8), target="coreml-fp32")


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("target", ["coreml-fp32", "coreml-fp16", "xnnpack-fp32", "tosa-fp32"])
def test_constants_of_zero_one_and_minus_one(target, dtype):
    assert_constants_are_right(target, dtype)
