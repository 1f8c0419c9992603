"""Corstone-300 firmware, in QEMU. The simulator stands in for the NPU."""

import json
import subprocess

import pytest
import torch
from elftools.elf.elffile import ELFFile
from torch import nn

import lowerdeck
from benchmarks.models import workload
from examples import digits
from lowerdeck import ExecutionError, LoweringError, UnsupportedError
from lowerdeck.pte import Pte
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db
from lowerdeck_arm import ArmTarget
from lowerdeck_arm.runner.corstone import CorstoneRunner
from lowerdeck_runners import cmake
from lowerdeck_runners.baremetal.session import Session
from toolkit import CASES, assert_passes, export, lowered_case, needs_runner

pytestmark = needs_runner("corstone-300")
PER_CHANNEL = "quantized_decomposed::dequantize_per_channel.out"


def for_board(model, inputs, target="ethos-u55", **options):
    options = {"calibration": [inputs], "runner": "corstone-300"} | options
    return lowerdeck.lower(model.eval(), inputs, target, **options)


def on_board(lowered, inputs, **options):
    return CorstoneRunner(**options).run(Pte(lowered.buffer), lowered.artifacts, "forward", inputs)


def symbols(folder):
    return subprocess.check_output(["arm-none-eabi-nm", folder / "firmware.elf"], text=True)


def built(cli, lowered, folder, *flags):
    lowered.save(path := folder.with_suffix(".pte"))
    status, _, err = cli("runner", "build", path, "--runner", "corstone-300", "-o", folder, *flags)
    assert status == 0, err
    return json.loads((folder / "manifest.json").read_text())


def test_image_has_the_kernels_that_its_program_needs(cli, tmp_path):
    model, inputs, _ = CASES["conv3d/reflect_padding"].sample()
    needy, folder = for_board(model, inputs, keep_on_host=["conv3d"]), tmp_path / "board é x"
    needy.verify()
    needy.save(tmp_path / "needy.pte")
    torch.testing.assert_close(on_board(needy, inputs).outputs, needy.run(*inputs))
    assert PER_CHANNEL in built(cli, needy, folder)["kernels"]
    # Its weights are made float once, by the build.
    assert "ld_conv" in symbols(folder) and "per_channel" not in symbols(folder)

    plain = for_board(model, inputs)
    assert PER_CHANNEL not in built(cli, plain, folder)["kernels"]
    assert not any(name in symbols(folder) for name in ("ld_conv", "malloc", "_sbrk"))
    status, out, _ = cli("runner", "check", tmp_path / "needy.pte", folder)
    assert status == 1 and f"missing kernel {PER_CHANNEL}" in out
    assert PER_CHANNEL in built(cli, plain, folder, "--kernel", PER_CHANNEL)["kernels"]
    assert "per_channel" in symbols(folder)


def test_stock_program_that_leaves_a_dequantize_on_the_host():
    from benchmarks import stock_arm

    model, inputs, _ = CASES["conv3d/reflect_padding"].sample()
    stock = stock_arm.lower("ethos-u55", export(model, *inputs), [inputs])
    assert PER_CHANNEL in Pte(stock.buffer).kernels
    (actual,) = on_board(stock, inputs).outputs
    assert snr_db(actual, model(*inputs)) > 30
    assert snr_db(actual, stock.run(*inputs)[0]) > 55


def ds_cnn():
    work = workload("ds_cnn")
    return work.model, work.example


def host_op_between():
    model = Lambda(lambda x, y: (x.tanh().topk(300)[0].sigmoid() + y, y.relu()))
    return model, tuple(torch.randn(2, 300))


@pytest.mark.parametrize("make", [ds_cnn, digits.trained, host_op_between])
def test_model_runs_end_to_end(make):
    model, inputs, *_ = make()
    lowered = for_board(model, inputs)
    lowered.verify()
    assert len(lowered.report.partitions) == len(inputs)
    torch.testing.assert_close(on_board(lowered, inputs).outputs, lowered.run(*inputs))


def test_ds_cnn_is_small_and_counts_repeat(cli, tmp_path):
    model, inputs = ds_cnn()
    sizes = built(cli, for_board(model, inputs), tmp_path / "m")["sizes"]
    assert sizes["flash"] - sizes["weights"] <= 32 * 1024
    assert sizes["ram"] - sizes["arena"] <= 8 * 1024
    torch.save(inputs, tmp_path / "x.pt")
    command = ("run", tmp_path / "m.pte", tmp_path / "x.pt", "--runner", "corstone-300", "--json")
    first, second = (json.loads(cli(*command)[1])["instructions"] for _ in range(2))
    assert first == second > 0


@pytest.mark.parametrize("case", ["op/topk", "op/median", "model/text", "model/mutable_buffer"])
def test_suite_flow(case):
    assert_passes("corstone-300", case)


def test_missing_kernel_and_oversized_program_stop_the_build(tmp_path):
    def build(lowered):
        CorstoneRunner().build(Pte(lowered.buffer), lowered.artifacts, tmp_path)

    noise = Lambda(lambda x: x + torch.rand(3)), (torch.ones(3),)
    with pytest.raises(UnsupportedError, match="rand"):
        for_board(*noise)
    with pytest.raises(LoweringError, match=r"aten::rand\.out"):
        build(for_board(*noise, runner=None))
    with pytest.raises(UnsupportedError, match="no float64 arithmetic"):
        build(for_board(Lambda(lambda x: x.mean(dtype=torch.float64)), (torch.ones(3),)))
    with pytest.raises(LoweringError, match=r"arena needs 4,194,3.. bytes.* 2,097,152"):
        build(for_board(Lambda(torch.neg), (torch.ones(2**20),), keep_on_host="neg"))
    with pytest.raises(LoweringError, match="Ethos-U85"):
        build(lowered_case("layer/linear", "ethos-u85")[0])


def test_other_mac_count_is_refused_unless_the_board_has_it(cli, tmp_path):
    model, inputs, _ = CASES["layer/linear"].sample()
    with pytest.raises(LoweringError, match="256 MACs, and this board's has 128"):
        for_board(model, inputs, ArmTarget(macs=256))
    torch.export.save(export(model, *inputs), tmp_path / "m.pt2")
    path, flags = tmp_path / "m.pte", ("--runner", "corstone-300", "--npu-macs", "256")
    status, _, err = cli(
        "lower",
        tmp_path / "m.pt2",
        "-tethos-u55",
        "--macs=256",
        "--calibration=example",
        *flags,
        "-o",
        path,
    )
    assert status == 0, err
    assert "--npu-macs 256" in cli("runner", "build", path, *flags[:2])[2]


# The origins and lengths of Arm's Corstone-300.ld: ITCM, DTCM, SRAM, QSPI and DDR.
SECURE = {
    0x10000000: 2**19,
    0x30000000: 2**19,
    0x31000000: 2**21,
    0x38000000: 2**23,
    0x70000000: 2**30,
}


@pytest.mark.parametrize(("in_ddr", "arena"), [(False, 0x31000000), (True, 0x70000000)])
def test_image_lies_at_secure_addresses(tmp_path, in_ddr, arena):
    lowered, _, inputs = lowered_case("layer/linear", "ethos-u55")
    with CorstoneRunner(arena_in_ddr=in_ddr).boot(Pte(lowered.buffer), {}, tmp_path) as board:
        torch.testing.assert_close(board.run("forward", inputs), lowered.run(*inputs))
    with (tmp_path / "firmware.elf").open("rb") as file:
        sections = {s.name: s for s in ELFFile(file).iter_sections() if s["sh_flags"] & 2}
    assert (sections[".arena"]["sh_addr"], sections[".weights"]["sh_addr"]) == (arena, 0x38000000)
    for each in sections.values():
        assert any(
            0 <= each["sh_addr"] - at <= size - each["sh_size"] for at, size in SECURE.items()
        )


# Like Arm's driver, it needs cmsis_compiler.h, allocates, and logs through both of stdio's streams.
DRIVER = {
    "CMakeLists.txt": """
add_library(ethosu_core_driver STATIC driver.c)
target_include_directories(ethosu_core_driver PUBLIC .)
target_compile_definitions(ethosu_core_driver PRIVATE NPU="${ETHOSU_TARGET_NPU_CONFIG}")
""",
    "ethosu_driver.h": """
#include <stddef.h>
struct ethosu_driver { void *semaphore; };
int ethosu_init(struct ethosu_driver *, void *, const void *, size_t, unsigned, unsigned);
void ethosu_irq_handler(struct ethosu_driver *);
""",
    "driver.c": """
#include <cmsis_compiler.h>
#include <stdio.h>
#include <stdlib.h>
#include "ethosu_driver.h"
int ethosu_init(struct ethosu_driver *d, void *a, const void *m, size_t n, unsigned s, unsigned p) {
  printf("W: starting %s", NPU);
  return !(d->semaphore = malloc(4));
}
void ethosu_irq_handler(struct ethosu_driver *d) { __SEV(); __WFE(); }
void *ethosu_reserve_driver(void) { return NULL; }
void ethosu_release_driver(void *d) {}
int ethosu_invoke_v3(void) { fprintf(stderr, "\\nE: NPU error %d\\n", 7); return -1; }
""",
}


def test_driver_builds_without_cmsis_and_its_messages_arrive(tmp_path):
    (driver := tmp_path / "driver").mkdir()
    for name, text in DRIVER.items():
        (driver / name).write_text(text)
    lowered, _, inputs = lowered_case("layer/linear", ArmTarget(macs=64))
    runner = CorstoneRunner(ethosu_driver=driver, npu_macs=64)
    program = runner._build(Pte(lowered.buffer), lowered.artifacts, tmp_path / "image")
    with (
        Session(CorstoneRunner().emulator(), tmp_path / "image", program.methods, 120) as board,
        pytest.raises(ExecutionError, match="failed: W: starting ethos-u55-64\nE: NPU error 7"),
    ):
        board.run("forward", inputs)


def test_build_keeps_a_kernel_that_lies_in_its_folder(cli, tmp_path):
    for_board(Lambda(torch.neg), (torch.ones(3),), keep_on_host="neg").save(tmp_path / "m.pte")
    (own := tmp_path / "main.c").write_text(OWN_KERNEL)
    flags = ("--runner", "corstone-300", "--custom-kernel", f"aten::neg.out={own}", "-o", tmp_path)
    status, _, err = cli("runner", "build", tmp_path / "m.pte", *flags)
    assert status == 2 and "would overwrite the input" in err and own.read_text() == OWN_KERNEL


OWN_KERNEL = """
#include "tensor.h"
ld_status aten_neg_out(const ld_value *arguments, int count) {
  const ld_tensor *x = &arguments[0].tensor, *y = &arguments[count - 1].tensor;
  for (size_t i = 0; i < x->bytes / sizeof(float); i++) {
    const float value = ((const float *)x->data)[i];
    if (value == 1) __builtin_trap();
    while (value == 2) __asm__ volatile("");
    ((float *)y->data)[i] = value * 10;
  }
  return LD_OK;
}
"""


@pytest.mark.parametrize(("value", "error"), [(3.0, None), (1.0, "fault"), (2.0, "hangs")])
def test_own_kernel_runs_and_its_faults_become_errors(tmp_path, value, error):
    (tmp_path / "own.c").write_text(OWN_KERNEL)
    inputs, options = (
        (torch.full([3], value),),
        {"custom_kernel": (f"aten::neg.out={tmp_path}/own.c",)},
    )
    lowered = for_board(Lambda(torch.neg), inputs, keep_on_host="neg")
    if error:
        with pytest.raises(ExecutionError, match=error):
            on_board(lowered, inputs, timeout=2 if error == "hangs" else 120, **options)
    else:
        assert on_board(lowered, inputs, **options).outputs[0].tolist() == [30] * 3


def test_project_drops_into_other_firmware_and_names_stay_text(cli, tmp_path):
    name = 'a"); */\n#error injected ??/\\'
    model, inputs = nn.Sequential(), (torch.randn(2, 4),)
    model.add_module(name, nn.Linear(4, 4))
    options = {"keep_on_host": "linear", "calibration": {name: [inputs]}}
    lowered = lowerdeck.lower({name: model}, {name: inputs}, ArmTarget(), **options)
    built(cli, lowered, tmp_path / "model")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(mine C)\nadd_subdirectory(model)\n"
        "add_executable(mine mine.c)\ntarget_link_libraries(mine model)\n"
    )
    (tmp_path / "mine.c").write_text(
        '#include <stdio.h>\n#include "model.h"\n'
        "int main(void) { fputs(model_methods[0].name, stdout);\n"
        "return model_init() || model_run(0); }"
    )
    cmake.build_project(tmp_path)
    assert subprocess.check_output([tmp_path / "build/mine"], text=True) == name
