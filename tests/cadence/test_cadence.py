"""The Cadence target, on our C kernels here and in Xtensa QEMU."""

from collections import Counter

import pytest
import torch
from torch import nn

import lowerdeck
from benchmarks.models import workload
from examples import digits
from lowerdeck import InputError, LoweringError, UnsupportedError
from lowerdeck.pte import Pte, is_built_in, kernel_name, schema
from lowerdeck.suite.cases.tools import Lambda, trained
from lowerdeck_cadence import CadenceTarget
from lowerdeck_cadence.cores import kernels_of
from lowerdeck_cadence.runner.xtensa import XtensaRunner
from toolkit import (
    CONV3D,
    REPORTED,
    ROOT,
    assert_passes,
    assert_support_table_is_current,
    lowered_and_verified,
    lowered_case,
    needs_runner,
)

CADENCE = "cadence-int8"
MODELS = [f"model/{n}" for n in ("classifier_channels_last", "inverted_residual", "u_net", "text")]


def calls(lowered):
    plan = Pte(lowered.buffer).plans["forward"]
    found = [each.instr_args for each in plan.chains[0].instructions]
    kernels = [plan.operators[c.op_index] for c in found if isinstance(c, schema.KernelCall)]
    return Counter(kernel_name(op).partition("::")[2].partition(".")[0] for op in kernels)


@pytest.mark.parametrize("case", [*CONV3D, *REPORTED, *MODELS])
def test_case(case):
    assert_passes(CADENCE, case)


@pytest.mark.parametrize("case", MODELS[1:])
@pytest.mark.parametrize("core", ["hifi", "generic"])
def test_program_keeps_to_its_cores_kernels(core, case):
    lowered, _, _ = lowered_case(case, CadenceTarget(core=core))
    lowered.verify()
    assert {k for k in lowered.report.kernels if not is_built_in(k)} <= kernels_of(core)


def test_op_without_a_kernel_on_the_dsp_is_refused_with_its_line():
    with pytest.raises(UnsupportedError, match=r"aten.sin.*\.py:\d+"):
        lowered_case("op/sin", CADENCE)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: -x.sigmoid(), torch.tensor(0.3)),
        (lambda x: x.tanh().expand(3, 4).sigmoid(), torch.linspace(-1, 1, 4)),
    ],
)
def test_reduced_random_programs(function, x):
    lowered_and_verified(function, x, target=CADENCE)


def test_mobilenet_stays_in_int8_and_channels_last():
    work = workload("mobilenet_v2")
    lowered = lowerdeck.lower(work.model, work.example, CADENCE, calibration=[work.example])
    assert calls(lowered) == {
        **dict.fromkeys(["quantize_per_tensor", "permute_copy", "dequantize_per_tensor"], 1),
        "quantized_conv2d_nhwc": 53,
        "quantized_add_asym8sxasym8s_asym8s": 10,
        "quantized_linear_asym8sxasym8s_asym8s": 1,
    }
    assert sum(lowered.report.arena_bytes) < 2 * 2**20


def test_memory_banks():
    (whole,) = lowered_case("model/classifier", CADENCE)[0].report.arena_bytes
    lowered, _, _ = lowered_case("model/classifier", CadenceTarget(memory_bank=(whole // 2, whole)))
    lowered.verify()
    fast, slow = lowered.report.arena_bytes
    assert 0 < fast <= whole // 2 and slow > 0
    with pytest.raises(LoweringError, match="no room in the memory banks, which hold 100 bytes"):
        lowered_case("model/classifier", CadenceTarget(memory_bank=(100,)))


def ds_cnn():
    work = workload("ds_cnn")
    return work.model, work.example


def sensor():
    def forward(x, front, norm, gain, head):
        features = norm(front(x).mean(2)).reshape(1, 256, 1, 1)
        return head((features.permute(0, 2, 3, 1) * gain).permute(0, 3, 1, 2).flatten(1))

    front = nn.Sequential(nn.Conv1d(6, 16, 5, 2), nn.ReLU(), nn.Conv1d(16, 256, 3), nn.ReLU())
    parts = {"norm": nn.LayerNorm(256), "gain": torch.rand(256) + 0.5, "head": nn.Linear(256, 4)}
    return trained(Lambda(forward, front=front, **parts)), (torch.randn(1, 6, 32),)


@needs_runner("xtensa")
@pytest.mark.parametrize("make", [ds_cnn, digits.trained, sensor])
def test_qemu_agrees_with_the_host(make):
    model, inputs = make()
    lowered = lowered_and_verified(model, *inputs, target=CADENCE, runner="xtensa")
    done = XtensaRunner().run(Pte(lowered.buffer), {}, "forward", inputs)
    assert not lowered.report.fallbacks and done.figures["instructions"] > 10_000
    assert torch.equal(done.outputs[0], lowered.run(*inputs)[0])


@needs_runner("xtensa")
def test_software_arithmetic_is_exact():
    def function(a, b, i, j):
        return a + b, a - b, a * b, a / b, i * j, i.div(j, rounding_mode="trunc"), i.float()

    floats = torch.randint(-(2**31), 2**31, (2, 4000), dtype=torch.int32).view(torch.float32)
    floats[1, :2000] = floats[0, :2000] * torch.randn(2000)
    special = torch.tensor([0.0, -0.0, 1e-45, 1.0, 3e38, torch.inf, -torch.inf, torch.nan])
    floats[:, -64:] = torch.cartesian_prod(special, special).T
    integers = torch.randint(-(2**62), 2**62, (2, 500)) >> torch.randint(0, 60, (2, 500)) | 1
    inputs = (*floats.clone(), *integers.clone())
    lowered = lowerdeck.lower(Lambda(function), inputs, CADENCE, keep_on_host=Lambda)
    outputs = XtensaRunner().run(Pte(lowered.buffer), {}, "forward", inputs).outputs
    torch.testing.assert_close(outputs, function(*inputs), rtol=0, atol=0, equal_nan=True)


@needs_runner("xtensa")
def test_own_toolchain_file(tmp_path):
    (own := tmp_path / "my core.cmake").write_text("set(CMAKE_C_COMPILER cc)\n")
    pte, runner = (
        Pte(lowered_case("layer/linear", CADENCE)[0].buffer),
        XtensaRunner(toolchain_file=own),
    )
    runner.build(pte, {}, tmp_path / "out")
    assert b"xtensa" not in (tmp_path / "out/firmware.elf").read_bytes().lower()
    with pytest.raises(InputError, match="default toolchain"):
        runner.run(pte, {}, "forward", [])


def test_digits_lose_at_most_a_point():
    in_float, as_lowered = digits.accuracies(CADENCE)
    assert in_float > 97 and as_lowered >= in_float - 1


def test_manual(run_page):
    run_page(ROOT / "docs/backends/cadence.md")
    assert_support_table_is_current("cadence")
