"""Generated models inside someone else's firmware."""

import re
import subprocess

import pytest
import torch
from torch import nn

from lowerdeck import InputError
from lowerdeck.pte import Pte
from lowerdeck_arm import ArmTarget
from lowerdeck_arm.runner import npu
from lowerdeck_arm.runner.corstone import CorstoneRunner
from lowerdeck_cortex_m import CortexMTarget
from lowerdeck_runners import cmake
from lowerdeck_runners.baremetal.generate import generate
from lowerdeck_runners.baremetal.kernels import LIBRARY
from lowerdeck_runners.baremetal.native import CHECKED, NativeExecutor
from lowerdeck_runners.baremetal.session import Session
from streaming import Gru, StreamingConvolution, lowered_stream, signal
from toolkit import lowered_and_verified, needs_runner

pytestmark = needs_runner("corstone-300")

# The board's files come from one of the generated folders, as a vendor's SDK would bring its own.
PROJECT = """
cmake_minimum_required(VERSION 3.21)
project(product C)
add_compile_options(-Os)
add_subdirectory(wake)
add_subdirectory(noise)
target_compile_definitions(wake PRIVATE WAKE_NO_ARENA)
target_compile_definitions(noise PRIVATE NOISE_NO_ARENA)

add_library(ethosu_core_driver STATIC wake/board/stand_in.c)
target_include_directories(ethosu_core_driver PRIVATE wake wake/kernels)

set(board "${CMAKE_SOURCE_DIR}/wake/board")
add_executable(firmware.elf product.c ${board}/startup.c ${board}/stream.c)
target_link_libraries(firmware.elf PRIVATE wake noise)
target_link_options(firmware.elf PRIVATE -nostartfiles -L${board} -T${board}/link.ld)
"""
MAIN = """
#include "board.h"
#include "noise.h"
#include "wake.h"

#define MOST(a, b) ((a) > (b) ? (a) : (b))
static _Alignas(LD_ARENA_ALIGNMENT) uint8_t arena[MOST(WAKE_ARENA_BYTES, NOISE_ARENA_BYTES)];

/* Takes and gives real numbers, by what the header says. */
#define STEP(name, NAME)                                                                       \\
  {                                                                                            \\
    float x[NAME##_FORWARD_INPUT_0_BYTES], y[NAME##_FORWARD_OUTPUT_0_BYTES];                   \\
    int8_t *input = name##_methods[0].inputs[0].data;                                          \\
    const ld_tensor *output = &name##_methods[0].outputs[0];                                   \\
    board_read(x, sizeof x);                                                                   \\
    for (size_t i = 0; i < sizeof x / 4; i++) {                                                \\
      const float steps = __builtin_rintf(x[i] / NAME##_FORWARD_INPUT_0_SCALE);                \\
      input[i] = (int8_t)(steps + NAME##_FORWARD_INPUT_0_ZERO_POINT);                          \\
    }                                                                                          \\
    const uint32_t answer[] = {0, name##_run(NAME##_METHOD_FORWARD), 0, 0};                    \\
    for (size_t i = 0; i < sizeof y / 4; i++) {                                                \\
      y[i] = (float)(((int8_t *)output->data)[i] - output->zero_point) * output->scale;        \\
    }                                                                                          \\
    board_write(answer, sizeof answer);                                                        \\
    board_write(y, sizeof y);                                                                  \\
  }

int main(void) {
  static const int shape[] = WAKE_FORWARD_INPUT_0_SHAPE;
  if (WAKE_FORWARD_INPUT_0_RANK != 3 || shape[2] != 6) return 2;
  if (wake_run(0) != LD_BAD_ARENA || wake_use_arena(arena + 1, 1 << 20) != LD_BAD_ARENA) return 3;
  if (wake_use_arena(arena, WAKE_ARENA_BYTES - 1) != LD_BAD_ARENA) return 4;
  if (wake_use_arena(arena, sizeof arena) || noise_use_arena(arena, sizeof arena)) return 5;
  if (wake_init() || noise_init()) return 6;
  for (uint32_t command; board_read(&command, sizeof command);) {
    if (command == 0) STEP(wake, WAKE)
    if (command == 1) STEP(noise, NOISE)
    if (command > 1) wake_reset();
  }
  return 0;
}
"""


def in_real_numbers(lowered, name):
    """The method as MAIN serves it."""
    (method,) = generate(Pte(lowered.buffer), CorstoneRunner.library).methods
    for tensors in (method.inputs, method.outputs):
        tensors[0] = type(tensors[0]).constant(torch.zeros(tensors[0].shape))
    method.name = name
    return method


def test_two_models_with_state_share_one_arena_and_one_is_on_the_npu(cli, tmp_path):
    models = {
        "wake": lowered_stream(Gru, ArmTarget(integer_io=True))[0],
        "noise": lowered_stream(StreamingConvolution, CortexMTarget(integer_io=True))[0],
    }
    for name, lowered in models.items():
        lowered.save(path := tmp_path / f"{name}.pte")
        flags = ("--runner", "corstone-300", "--model-name", name, "-o", tmp_path / name)
        status, _, err = cli("runner", "build", path, *flags)
        assert status == 0, err
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "product.c").write_text(MAIN)
    cmake.build_project(tmp_path, [f"CMAKE_TOOLCHAIN_FILE={tmp_path}/wake/board/toolchain.cmake"])
    flags = (tmp_path / "build/noise/CMakeFiles/noise.dir/flags.make").read_text()
    assert re.findall(r"-O\w", flags)[-1] == "-Os"
    symbols = subprocess.check_output(["arm-none-eabi-nm", tmp_path / "build/firmware.elf"])
    assert b" model_arena\n" not in symbols

    methods = [in_real_numbers(lowered, name) for name, lowered in models.items()]
    services = {npu.JOB_TAG: npu.StandIn(None, {})}
    with Session(CorstoneRunner().emulator(), tmp_path / "build", methods, 120, services) as board:
        for step in range(6):
            if step == 3:
                board.restarted()
                models["wake"].reset()
            for (name, lowered), kind in zip(
                models.items(), (Gru, StreamingConvolution), strict=True
            ):
                x = signal(kind.shape)[0].abs() * 0.9
                torch.testing.assert_close(board.run(name, [x]), lowered.run(x))


@pytest.mark.parametrize("name", ["", "wake word", "a;b", "9lives", "firmware", "String"])
def test_name_that_would_not_build_is_refused(name):
    with pytest.raises(InputError, match="name"):
        CorstoneRunner(model_name=name)


def test_weights_of_a_host_op_are_prepared_in_flash():
    inputs, layer = (torch.randn(1, 640),), nn.Linear(640, 128)
    lowered = lowered_and_verified(layer, *inputs, target="ethos-u55", keep_on_host="linear")
    pte = Pte(lowered.buffer)
    assert sum(lowered.report.arena_bytes) > 640 * 128 * 4
    assert generate(pte, LIBRARY).arena_bytes <= (640 + 128) * 4
    actual = NativeExecutor(pte, flags=CHECKED).run("forward", inputs)
    torch.testing.assert_close(actual, lowered.run(*inputs))


def test_cortex_m_takes_what_the_npu_does_not():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1))
    inputs, options = (torch.randn(1, 3, 9, 9),), {"fallback": "cortex-m-int8", "keep_on_host": "1"}
    lowered = lowered_and_verified(model, *inputs, target="ethos-u55", **options)
    assert [each.target for each in lowered.report.partitions].count("ethos-u55") == 2
    assert "cortex_m::quantized_conv2d_nhwc.out" in lowered.report.kernels
    assert sum("quantize_per_tensor" in kernel for kernel in lowered.report.kernels) == 2
    on_board = CorstoneRunner().run(Pte(lowered.buffer), {}, "forward", inputs)
    torch.testing.assert_close(on_board.outputs, lowered.run(*inputs))
