"""The calls that the rules emit, run on the wheel's `ref_implementations` in place of our C."""

import executorch.backends.cadence.aot.ref_implementations  # noqa: F401
import pytest
import torch
from torch import nn

import lowerdeck
from lowerdeck.pte import kernel_of
from lowerdeck.suite.cases.tools import Lambda, trained
from lowerdeck_cadence import CadenceTarget
from toolkit import assert_matches


class OnReference(torch.fx.Interpreter):
    """Keeps each `cadence::` call's name and arguments."""

    def __init__(self, program):
        super().__init__(program.graph_module)
        self.calls = []

    def call_function(self, target, args, kwargs):
        op = getattr(target, "_op", target)
        if getattr(op, "namespace", None) != "cadence":
            return op(*args, **kwargs)
        names = [formal.name for formal in op._schema.arguments]
        named = {formal.name: formal.default_value for formal in op._schema.arguments}
        named |= dict(zip(names, args, strict=False)) | kwargs
        self.calls.append((kernel_of(op).partition("::")[2].partition(".")[0], dict(named)))
        if "out_multiplier" in named:
            # The reference negates it. So does the C++, but there 1 << 31 is negative too.
            named["out_multiplier"] *= -1
        return op(*named.values())


def lines(x, strided, depthwise, norm, excite):
    y = depthwise(strided(x).relu())
    return norm(x), y * excite(y.mean(2)).sigmoid()[..., None]


def images(x, dense, dilated, grouped):
    y = grouped(dilated(dense(x).clamp(0, 1)))
    pooled = nn.functional.max_pool2d(y, 3, 2, 1) - nn.functional.avg_pool2d(y, 2)
    return pooled, nn.functional.max_pool2d(pooled, 5, 1, 2), y.amax((2, 3))


def tokens(x, y, norm, project, gain):
    z = project(norm(x * gain))
    return z @ y.transpose(1, 2), z[:, :1, :2] @ y[:, :2], x.relu(), x.sum(1), -x, x * y


MODELS = {
    "lines": lambda: (
        Lambda(
            lines,
            strided=nn.Conv1d(4, 8, 3, 2, 1),
            depthwise=nn.Conv1d(8, 8, 3, 2, groups=8),
            norm=nn.BatchNorm1d(4),
            excite=nn.Linear(8, 8),
        ),
        (torch.randn(2, 4, 40),),
    ),
    "images": lambda: (
        Lambda(
            images,
            dense=nn.Conv2d(3, 8, (3, 2), (2, 1), (1, 0)),
            dilated=nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8),
            grouped=nn.Conv2d(8, 6, 1, groups=2),
        ),
        (torch.randn(2, 3, 16, 9),),
    ),
    "tokens": lambda: (
        Lambda(tokens, norm=nn.LayerNorm(16), project=nn.Linear(16, 16), gain=torch.rand(16) + 1),
        (torch.randn(2, 6, 16), torch.randn(2, 6, 16)),
    ),
}
# What each model is there for: a kernel, and whether its weights have a zero point.
EXPECTED = {
    ("lines", "hifi"): {("quantized_conv2d_nhwc", True), ("quantized_conv2d_nchw", True)},
    ("images", "hifi"): {("quantized_conv2d_nhwc", False), ("quantized_max_pool2d_nhwc", False)},
    ("tokens", "hifi"): {
        ("quantized_conv2d_nhwc", True),
        ("quantized_layer_norm", False),
        ("quantized_relu_asym8s_asym8s", False),
        *((f"quantized_{op}_asym8sxasym8s_asym8s", False) for op in ("add", "linear", "matmul")),
    },
    ("tokens", "generic"): {("quantized_mul", False)},
}


@pytest.mark.parametrize(("name", "core"), EXPECTED)
def test_emitted_calls_mean_the_same_to_the_reference(name, core):
    model, inputs = MODELS[name]()
    model = trained(model)
    lowered = lowerdeck.lower(model, inputs, CadenceTarget(core=core), calibration=[inputs])
    program = lowered.edge.exported_program()
    reference = OnReference(program)
    outputs = list(reference.run(*program._graph_module_flat_inputs(inputs, {})))
    seen = {(kernel, bool(given.get("weight_zero_point"))) for kernel, given in reference.calls}
    assert seen >= EXPECTED[name, core]
    assert_matches(outputs, model(*inputs), db=25)
    assert_matches(outputs, lowered.run(*inputs), db=45)
