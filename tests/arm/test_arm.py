"""The TOSA and Ethos-U targets, on Vela, the simulator and the TOSA reference model."""

import itertools
import json
from importlib import resources

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import lowerdeck
from benchmarks.models import MODELS, workload
from lowerdeck import InputError, LoweringError
from lowerdeck.errors import Refusal
from lowerdeck.pte import Pte
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db
from lowerdeck_arm import BACKEND, ArmTarget, vela, vgf
from lowerdeck_arm.blob import Blob
from toolkit import (
    CONV3D,
    REPORTED,
    ROOT,
    assert_passes,
    assert_support_table_is_current,
    host_ops,
    lowered_and_verified,
    lowered_case,
    mlp,
)

MIXED = ["model/encoder", "model/mutable_buffer", "model/host_op_between", "layer/gru"]


@pytest.mark.parametrize("case", [*CONV3D, *REPORTED, *MIXED])
@pytest.mark.parametrize("flow", [name for name in BACKEND.targets if name not in vgf.TARGETS])
def test_case(flow, case):
    assert_passes(flow, case, wholly=case in CONV3D)


@pytest.mark.parametrize("seed", range(15))
def test_random_program(seed):
    assert_passes("ethos-u55", f"fuzz/{seed}")


@pytest.mark.parametrize(
    "name", [n if n == "ds_cnn" else pytest.param(n, marks=pytest.mark.slow) for n in MODELS]
)
@pytest.mark.parametrize("target", ["ethos-u55", "ethos-u85"])
def test_benchmark_model_is_one_partition(target, name):
    work = workload(name)
    report = lowered_and_verified(work.model, *work.example, target=target).report
    assert (len(report.partitions), report.fallbacks) == (1, [])
    assert report.cost["cycles"] > 0 and report.cost["sram_bytes"] > 0
    assert report.executor == "ethos-u-simulator"


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "padding"),
    [
        *itertools.product([(13, 10), (16, 9)], [(7, 7), (10, 4)], [2], [(3, 1)]),
        ((14, 15), 5, 4, 2),
    ],
)
def test_stride_folded_into_few_channels(size, kernel, stride, padding):
    conv = nn.Conv2d(1, 4, kernel, stride, padding)
    assert not host_ops(lowered_and_verified(conv, torch.randn(2, 1, *size), target="ethos-u55"))


@pytest.mark.parametrize("target", ["ethos-u55", "ethos-u85"])
def test_positions_are_int64_and_ties_go_to_the_first(target):
    def positions(x):
        return x.argmax(1), x.argmin(2, keepdim=True)

    x = torch.randint(-2, 3, (3, 7, 9)).float()
    lowered = lowered_and_verified(positions, x, target=target)
    assert not host_ops(lowered) and all(map(torch.equal, lowered.run(x), positions(x)))


@pytest.mark.parametrize("target", ["ethos-u55", "ethos-u85"])
def test_transposing_an_image_takes_a_few_cycles_for_each_value(target):
    x = torch.randn(1, 3, 96, 80)
    lowered = lowered_and_verified(lambda x: x.permute(0, 2, 3, 1), x, target=target)
    assert 0 < lowered.report.cost["cycles"] < 4 * x.numel()


def test_blob_is_what_the_stock_packer_makes_of_the_saved_graph(tmp_path):
    from executorch.backends.arm.arm_vela import vela_compile

    lowered, _, _ = lowered_case("model/classifier", "ethos-u55")
    lowered.save(tmp_path / "m.pte")
    (graph,) = (tmp_path / "m.artifacts").glob("*.tosa")
    flags = "--accelerator-config=ethos-u55-128 --config=Arm/vela.ini --output-format=raw"
    flags += " --system-config=Ethos_U55_High_End_Embedded --memory-mode=Shared_Sram"
    stock = vela_compile(graph.read_bytes(), flags.split())
    (ours,) = Pte(lowered.buffer).file.program.backend_delegate_data
    assert bytes(ours.data) == getattr(stock, "processed_bytes", stock)
    assert Blob.unpack(bytes(ours.data)).pack() == bytes(ours.data)


def test_saved_program_runs_without_its_tosa_files(cli, tmp_path):
    lowered, _, inputs = lowered_case("model/host_op_between", "ethos-u55")
    lowered.save(tmp_path / "m.pte")
    torch.save(inputs, tmp_path / "x.pt")
    command = ("run", tmp_path / "m.pte", tmp_path / "x.pt", "-o", tmp_path / "y.pt")
    (tmp_path / "m.artifacts").rename(tmp_path / "moved")
    assert cli(*command)[0] == 0
    assert all(map(torch.equal, torch.load(tmp_path / "y.pt"), lowered.run(*inputs)))


def test_unused_input_does_not_shift_the_others():
    lowered_and_verified(lambda a, b, c: c - 2 * a, *torch.randn(3, 4, 5), target="ethos-u55")


def test_op_that_vela_rejects_goes_to_the_host_with_its_reason(monkeypatch):
    real = ArmTarget._compile

    def picky(self, graph, partition):
        if any(op.target is torch.ops.aten.sigmoid.default for op in partition.ops):
            graph = graph[: len(graph) // 2]
        return real(self, graph, partition)

    monkeypatch.setattr(ArmTarget, "_compile", picky)
    lowered = lowered_and_verified(mlp(), torch.randn(9, 8), target="ethos-u55")
    assert host_ops(lowered) == ["sigmoid"] and "Vela" in lowered.report.fallbacks[0].reason


def test_killed_vela_is_started_again():
    lowered, _, _ = lowered_case("layer/linear", "ethos-u55")
    vela._worker._process.kill()
    assert lowered_case("layer/linear", "ethos-u55")[0].buffer == lowered.buffer
    with pytest.raises(Refusal, match="Vela"):
        vela.compile_graph(b"not a graph", [])


def test_sixteen_bits_are_more_accurate():
    model, x = mlp(), torch.randn(64, 8)
    for layer in model[::2]:
        layer.weight.data = layer.weight.sign() / 4

    def accuracy(bits):
        lowered = lowered_and_verified(model, x, target=ArmTarget(activation_bits=bits))
        assert not host_ops(lowered)
        return snr_db(lowered.run(x)[0], model(x))

    assert accuracy(16) > accuracy(8) + 15


def test_integer_io_needs_no_kernel():
    lowered = lowered_and_verified(mlp(), torch.randn(9, 8), target=ArmTarget(integer_io=True))
    assert (
        lowered.report.kernels == []
        and Pte(lowered.buffer).inputs("forward")[0].dtype == torch.int8
    )
    assert [each.side for each in lowered.report.integer_io] == ["input", "output"]
    with pytest.raises(LoweringError, match=r"cumsum.* needs it in float"):
        lowered_and_verified(
            lambda x: x.cumsum(0), torch.randn(300), target=ArmTarget(integer_io=True)
        )


BOARD = """[System_Config.Board]
core_clock=500e6
axi0_port=Sram
axi1_port=OffChipFlash
Sram_clock_scale=1.0
OffChipFlash_clock_scale=0.01
OffChipFlash_burst_length=128
[Memory_Mode.Shared]
const_mem_area=Axi1
arena_mem_area=Axi0
cache_mem_area=Axi0
"""


def test_ini_is_read_as_configparser_reads_it(tmp_path):
    model, inputs = torch.nn.Linear(256, 256), (torch.randn(1, 256),)

    def cycles(text):
        (path := tmp_path / "board.ini").write_text(text)
        target = ArmTarget(vela_config=path, system_config="Board", memory_mode="Shared")
        return lowerdeck.lower(model, inputs, target, calibration=[inputs]).report.cost["cycles"]

    expected, scale = cycles(BOARD), "OffChipFlash_clock_scale=0.01\n"
    assert cycles(BOARD.replace("0.01", "0.1")) < expected / 2
    for text in (
        f"# My board\n{BOARD}",
        BOARD.replace(scale, f"# slow\n{scale}"),
        BOARD.replace("=", " : "),
        BOARD.replace(scale, scale.lower()),
        BOARD.replace("0.01", "0.01  # measured"),
        BOARD.replace(scale, "inherit=Part.Later\n") + f"[Part.Later]\n{scale}",
        f"[DEFAULT]\n{scale}" + BOARD.replace(scale, ""),
    ):
        assert cycles(text) == expected, text
    with pytest.raises(lowerdeck.InputError, match=r"board\.ini .* \[line 12\].*already exists"):
        cycles(f"{BOARD}cache_mem_area=Axi1")
    with pytest.raises(lowerdeck.InputError, match=r"axi0_port .* 'SRAM', and not one of Sram"):
        cycles(BOARD.replace("=Sram", "=SRAM"))


def test_options_reach_vela(cli, tmp_path):
    ini = (resources.files("ethosu") / "config_files/Arm/vela.ini").read_text()
    own, broken = tmp_path / "my board é.ini", tmp_path / "broken.ini"
    slower = ini.replace("OffChipFlash_clock_scale=0.125", "OffChipFlash_clock_scale=0.01")
    own.write_text(slower, "utf-8-sig", newline="\r\n")
    broken.write_text(f"no section\n{ini}")

    def lower(*flags):
        options = ("-t", "ethos-u55", "--no-verify", "--calibration=example", *flags)
        return cli("lower", "examples/demo.py:classifier", *options)

    def cost(*flags):
        return json.loads(lower("--json", *flags)[1])["cost"]

    usual = cost()
    assert cost("--vela-config", own)["cycles"] > 2 * usual["cycles"]
    status, _, err = lower("--vela-config", broken)
    assert status == 2 and "broken.ini" in err
    assert cost("--macs=32")["cycles"] > usual["cycles"]
    assert cost("--vela-flag=--optimise=Size")["sram_bytes"] <= usual["sram_bytes"]
    status, _, err = lower("--max-sram", "1K")
    assert status == 1 and "more than max_sram (1,024)" in err
    for flag in ("--system-config=Absent", "--vela-flag=--no-such-flag", "--macs=100"):
        assert lower(flag)[0] == 2


def test_dynamic_shapes_are_refused():
    shapes = ({0: Dim("batch", max=8)},)
    with pytest.raises(InputError, match="ethos-u55 takes no dynamic shapes"):
        lowerdeck.lower(mlp(), (torch.randn(3, 8),), "ethos-u55", dynamic_shapes=shapes)


def test_long_softmax_and_layer_norm():
    model = Lambda(lambda x, norm: F.softmax(norm(x) * 3, -1), norm=nn.LayerNorm(384))
    assert not host_ops(lowered_and_verified(model, torch.randn(1, 20, 384), target="ethos-u55"))


def test_manual(run_page):
    run_page(ROOT / "docs/backends/arm.md")
    assert_support_table_is_current("arm")


@pytest.mark.parametrize("join", [torch.maximum, lambda a, b: torch.cat([a, b])])
def test_a_wide_neighbour_does_not_coarsen_an_operand_for_its_other_readers(join):
    model = Lambda(lambda x, y, head: (x.tanh(), head(join(x, y))), head=torch.nn.Linear(16, 4))
    inputs = torch.randn(8, 16), 100 * torch.randn(8, 16)
    lowered = lowerdeck.lower(model, inputs, "tosa-int8", calibration=[inputs])
    assert lowered.verify()[0].outputs[0].snr_db > 35
