"""The Cortex-M target: here, on the wheel's oracle, and as firmware."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowerdeck
from benchmarks.tiny_models import TINY_MODELS, tiny_workload
from cortex_m_oracle import on_oracle
from lowerdeck import InputError, UnsupportedError
from lowerdeck.diagnose.layer_costs import layer_costs
from lowerdeck.options import Options
from lowerdeck.pte import Pte, describe_value, kernel_name, schema
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck_arm.runner.corstone import CorstoneRunner
from lowerdeck_cortex_m import CortexMTarget
from lowerdeck_cortex_m.runner.mps2 import Mps2Runner
from streaming import Gru, StreamingConvolution, assert_tracks, lowered_stream
from toolkit import (
    CONV3D,
    ROOT,
    assert_passes,
    assert_support_table_is_current,
    export,
    lowered_and_verified,
    lowered_case,
    needs_runner,
)

TARGET = "cortex-m-int8"
slow = pytest.mark.slow


def calls(lowered):
    """Each call's op, and its tensors."""
    plan = Pte(lowered.buffer).plans["forward"]
    found = [each.instr_args for each in plan.chains[0].instructions]
    return [
        (
            kernel_name(plan.operators[call.op_index]).partition("::")[2].partition(".")[0],
            [describe_value(v) for i in call.args[:-1] if is_tensor(v := plan.values[i].val)],
        )
        for call in found
    ]


def is_tensor(value):
    return isinstance(value, schema.Tensor)


@pytest.mark.parametrize("case", [*CONV3D[::4], "model/inverted_residual", "model/text"])
def test_case(case):
    assert_passes(TARGET, case)


@needs_runner("mps2")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[slow] * (n != "ds_cnn")) for n in TINY_MODELS]
)
def test_tiny_model_is_all_int8_and_equals_the_oracle_as_firmware(name):
    work = tiny_workload(name)
    lowered = lowerdeck.lower(work.model, work.example, TARGET, calibration=work.calibration[:8])
    lowered.verify()
    first, *layers, last = calls(lowered)
    assert (first[0], last[0]) == ("quantize_per_tensor", "dequantize_per_tensor")
    assert all(not each.dtype.is_floating_point for _, tensors in layers for each in tensors)
    assert all(kernel.startswith("cortex_m::") for kernel in lowered.report.kernels)
    (expected,) = on_oracle(lowered, *work.example)
    step = 1 / 256 if name != "deep_autoencoder" else 0  # The oracle's softmax is in float.
    for runner in (CorstoneRunner(), Mps2Runner(profile=True)):
        done = runner.run(Pte(lowered.buffer), {}, "forward", work.example)
        assert (done.outputs[0] - expected).abs().max() <= step
    total, *by_op = done.figures.values()
    assert len(by_op) == len(layers) + 2 and 0.99 * total < sum(by_op) <= total


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (lambda x, y: (x + y, y - x, x * y, torch.maximum(x, y)), [(2, 5, 3), (5, 3)]),
        (lambda x, y: (x + y, x * y), [(2, 1, 3), (5, 1)]),
        (lambda x, y: (x @ y, x.sum((0, 2)), x.amax(1)), [(2, 5, 3), (3, 4)]),
        (
            lambda x: (F.pad(x, (1, 2, 0, 1, 1, 0)).tanh(), F.pad(x.sigmoid(), (2, 0))),
            [(2, 1, 3, 4)],
        ),
        (nn.MaxPool2d(3, 2, ceil_mode=True), [(1, 3, 8, 6)]),
        (nn.Conv2d(6, 6, 3, padding=1, groups=6), [(2, 6, 4, 4)]),
        (nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 4, 3, 2)), [(1, 3, 6, 6)]),
    ],
)
def test_calls_are_ones_that_the_oracle_takes(model, shapes):
    inputs = list(map(torch.randn, shapes))
    lowered = lowered_and_verified(model, *inputs, target=TARGET)
    assert not lowered.report.fallbacks
    torch.testing.assert_close(lowered.run(*inputs), on_oracle(lowered, *inputs), rtol=0, atol=0)


def test_one_row_is_given_to_cmsis_nn_as_a_column():
    """arm_convolve_1_x_n_s8 returns a failure for this padding and stride."""
    layer = nn.Conv1d(4, 4, 3, stride=2, padding=1)
    lowered = lowered_and_verified(layer, torch.randn(1, 4, 10), target=TARGET)
    ((x, *_),) = (tensors for op, tensors in calls(lowered) if "conv2d" in op)
    assert x.shape == (1, 12, 1, 4)


@pytest.mark.parametrize(("kernel", "padding"), [((1, 5), 2), ((2, 2), (5, 3)), ((3, 1), 3)])
def test_depthwise_padding_is_no_taller_than_the_scratch_of_cmsis_nn(kernel, padding):
    """arm_depthwise_conv_s8_opt would write past it on a core with the DSP extension."""
    layer = nn.Conv2d(16, 16, kernel, padding=padding, groups=16)
    target = CortexMTarget(cpu="cortex-m4")
    lowered = lowered_and_verified(layer, torch.randn(1, 16, 6, 7), target=target)
    graph = lowered.edge.exported_program().graph
    (call,) = (node for node in graph.nodes if "depthwise" in str(node.target))
    assert call.args[4][0] == kernel[0] and not lowered.report.fallbacks


@pytest.mark.parametrize(
    ("cpu", "scratch"),
    # From CMSIS-NN's sources, for the convolution and for the depthwise one.
    [("cortex-m55", [128, 7440]), ("cortex-m4", [112, 240]), ("cortex-m0plus", [112, 0])],
)
def test_cpu_decides_the_scratch_memory(cpu, scratch):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, (5, 3), groups=8)).eval()
    inputs = (torch.randn(1, 3, 9, 9),)
    lowered = lowerdeck.lower(model, inputs, CortexMTarget(cpu=cpu), calibration=[inputs])
    assert [each[-2].shape[0] for op, each in calls(lowered) if "conv2d" in op] == scratch


@needs_runner("mps2")
@pytest.mark.parametrize("kind", [pytest.param(StreamingConvolution, marks=slow), Gru])
def test_stream_has_no_float_on_a_core_without_any(kind, tmp_path):
    lowered, model = lowered_stream(kind, CortexMTarget(cpu="cortex-m0plus", integer_io=True))
    assert not any(x.dtype.is_floating_point for _, tensors in calls(lowered) for x in tensors)
    with Mps2Runner(cpu="cortex-m0plus").boot(Pte(lowered.buffer), {}, tmp_path) as board:
        assert_tracks(lowered, model, board)


@slow
@needs_runner("mps2")
@pytest.mark.parametrize("name", ["ds_cnn", "resnet8"])
def test_cmsis_nn_agrees_on_our_programs_and_our_kernels_on_the_stock_flows(name):
    from benchmarks import stock_cortex_m as stock

    work = tiny_workload(name)
    ours = lowerdeck.lower(work.model, work.example, TARGET, calibration=work.calibration[:4])
    program = torch.export.export(work.model, stock.channels_last(work.example))
    for data in (ours.buffer, stock.lower(program, work.calibration[:4])):
        mine, theirs = (
            runner().run(Pte(data), {}, "forward", work.example)
            for runner in (CorstoneRunner, stock.CmsisRunner)
        )
        assert (mine.outputs[0] - theirs.outputs[0]).abs().max() <= 1 / 256
        assert mine.figures["instructions"] < 0.85 * theirs.figures["instructions"]


def test_bad_choices_are_refused():
    with pytest.raises(InputError, match="cpu must be one of cortex-m0plus"):
        CortexMTarget(cpu="m4")
    with pytest.raises(InputError, match="nothing can run xnnpack-int8 and cortex-m-int8"):
        lowered_case("layer/linear", "xnnpack-int8", fallback=TARGET)
    with pytest.raises(UnsupportedError, match=r"aten.linear.* needs cortex_m::"):
        lowered_case("layer/linear", TARGET, runner="host")
    with pytest.raises(UnsupportedError, match="rand"):
        lowered_and_verified(Lambda(lambda x: x + torch.rand(3)), torch.ones(3), target=TARGET)


def test_support_table():
    assert_support_table_is_current("cortex_m")


def test_page(run_page):
    run_page(ROOT / "docs/backends/cortex-m.md")


@needs_runner("mps2")
def test_explain_counts_the_instructions_of_each_layer():
    model = nn.Sequential(nn.Linear(8, 64), nn.Flatten(), nn.Linear(128, 128), nn.Linear(128, 2))
    request = Options(CortexMTarget(), runner=Mps2Runner(), calibration="example")
    lowered = lowerdeck.lower(export(model, torch.randn(1, 2, 8)), **request.as_arguments())
    counts = layer_costs(request, lowered)["costs"]["instructions"]
    assert sorted(counts, key=counts.get)[-2:] == ["linear", "linear_1"] and counts["linear_2"]
