"""The stock Cortex-M flow, and its programs on CMSIS-NN in QEMU.

No registry has CMSIS-NN's sources. Arm's `mlia-ethos-u` wheel has it compiled, inside a firmware
image, so our image is linked against that one's symbols and both are loaded.
"""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.exir import to_edge
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from lowerdeck.ir.ops import TO_CHANNELS_LAST
from lowerdeck.pte import Pte
from lowerdeck_arm.runner.corstone import CorstoneRunner
from lowerdeck_runners.baremetal.code import Code, KernelSet
from lowerdeck_runners.baremetal.generate import Program
from lowerdeck_runners.baremetal.tensors import Tensor


def channels_last(inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """The only layout that the stock flow takes images in."""
    return tuple(x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs)


def lower(program: ExportedProgram, calibration: Sequence[Any]) -> bytes:
    """For the Cortex-M55. The program was exported with `channels_last` inputs."""
    observed = prepare_pt2e(program.module(check_guards=False), CortexMQuantizer())
    for inputs in calibration:
        observed(*channels_last(inputs))
    quantized = torch.export.export(convert_pt2e(observed), program.example_inputs[0])
    edge = to_edge(quantized, compile_config=cortex_m_edge_compile_config())
    return edge.transform(CortexMPassManager()).to_executorch().buffer


@functools.cache
def _arms_image() -> tuple[Path, Any]:
    """The image for the U55 was built without optimization, so this is the U65's."""
    folder = tempfile.TemporaryDirectory(prefix="lowerdeck-")
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps"]
    install += ["--python", sys.executable, "--target", folder.name, "mlia-ethos-u==0.1.0"]
    subprocess.run(install, check=True)
    (image,) = Path(folder.name).glob("**/*sse-300*tflm*U65*/mlek_inference_runner.axf")
    return image, folder


# Every argument of these functions, and every field of their structures, is one 32-bit word.
_NAMES = (
    *("convolve_wrapper_s8", "depthwise_conv_wrapper_s8", "fully_connected_s8", "avgpool_s8"),
    *("elementwise_add_s8", "softmax_s8", "pad_s8", "transpose_s8", "batch_matmul_s8"),
)
_HEADER = "\n".join(
    [
        '#include "tensor.h"',
        *(f"ld_status arm_{name}();" for name in _NAMES),
        "#define WORDS(...) ((const intptr_t[]){__VA_ARGS__})\n",
    ]
)
_CMSIS = KernelSet({"cmsis.h": _HEADER.encode()})


def _words(code: Code, *fields: Any) -> str:
    return f"WORDS({', '.join(f'(intptr_t){code.expression(each)}' for each in fields)})"


def _call(code: Code, name: str, *arguments: Any) -> None:
    """A tuple is a structure."""
    code.call(f"arm_{name}", *(_words(code, *a) if isinstance(a, tuple) else a for a in arguments))


def _image_layer(name: str) -> Any:
    def register(emit: Any) -> None:
        def turned(code: Code, x: Tensor, *rest: Any) -> None:
            emit(code, x.permute(TO_CHANNELS_LAST), *rest[:-1], rest[-1].permute(TO_CHANNELS_LAST))

        _CMSIS.add(f"cortex_m::{name}_nhwc.out")(emit)
        _CMSIS.add(f"cortex_m::{name}.out")(turned)

    return register


def _window(code: Code, name: str, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> None:
    stride, pad, gap, *multiple, before, after, factors, shifts, low, high, spare, out = rest
    options = (before, after, *multiple, *stride[::-1], *pad[1::-1], *gap[::-1], low, high)
    operands = (x.shape, x, weight.shape, weight, (1, 1, 1, out.shape[3]), bias, out.shape, out)
    _call(code, name, (spare, spare.nbytes), options, (factors, shifts), *operands)


for _op, _function in (("conv2d", "convolve"), ("depthwise_conv2d", "depthwise_conv")):
    _image_layer(f"quantized_{_op}")(
        lambda code, *rest, name=f"{_function}_wrapper_s8": _window(code, name, *rest)
    )


@_image_layer("quantized_avg_pool2d")
def _average(code: Code, x: Tensor, taps: Any, stride: Any, pad: Any, *rest: Any) -> None:
    spare, out = rest[-2:]
    options = (*stride[::-1], *pad[::-1], -128, 127)
    sizes = (x.shape, x, (1, *taps, 1), out.shape, out)
    _call(code, "avgpool_s8", (spare, spare.nbytes), options, *sizes)


@_CMSIS.add("cortex_m::quantized_linear.out")
def _linear(code: Code, x: Tensor, weight: Tensor, bias: Any, sums: Any, *rest: Any) -> None:
    *offsets, (multiplier,), (shift,), high, low, out = rest
    (outputs, inputs), rows = weight.shape, x.numel // weight.shape[1]
    operands = ((rows, 1, 1, inputs), x, (inputs, 1, 1, outputs), weight, (1, 1, 1, outputs), bias)
    options = ((sums, 0), (*offsets, low, high), (multiplier, shift))
    _call(code, "fully_connected_s8", *options, *operands, (rows, 1, 1, outputs), out)


@_CMSIS.add("cortex_m::quantized_add.out")
def _add(code: Code, a: Tensor, a_zero: int, *rest: Any) -> None:
    *a_factor, b, b_zero = rest[:4]
    assert a.shape == b.shape
    operands = (a, b, -a_zero, *a_factor, -b_zero, *rest[4:6], 20)
    _call(code, "elementwise_add_s8", *operands, rest[-1], *rest[6:-1], a.numel)


@_CMSIS.add("cortex_m::quantized_batch_matmul.out")
def _products(code: Code, a: Tensor, a_offset: int, b: Tensor, b_offset: int, *rest: Any) -> None:
    zero, *factor, spare, out = rest
    options = ((spare, spare.nbytes), (0, a_offset, b_offset, zero, -128, 127), tuple(factor))
    operands = (part for x in (a, b, out) for part in ((1, *x.shape), x))
    _call(code, "batch_matmul_s8", *options, *operands)


@_CMSIS.add("cortex_m::softmax.out")
def _softmax(code: Code, x: Tensor, *rest: Any) -> None:
    _call(code, "softmax_s8", x, x.numel // x.shape[-1], x.shape[-1], *rest[3:])
    code.lines[-1] = code.lines[-1].removeprefix("LD_TRY")  # It returns nothing.


@_CMSIS.add("cortex_m::pad.out")
def _pad(code: Code, x: Tensor, before: Any, after: Any, value: int, out: Tensor) -> None:
    is_turned = x.ndim == 4 and (x.shape[1] == 1 or not x.is_dense)
    sizes = x.permute(TO_CHANNELS_LAST).shape if is_turned else (1, 1, 1, *x.shape)[-4:]
    _call(code, "pad_s8", x, out, value, sizes, tuple(before), tuple(after))


@_CMSIS.add("cortex_m::transpose.out")
def _transpose(code: Code, x: Tensor, order: Any, out: Tensor) -> None:
    sizes = ((*each.shape, 1, 1, 1)[:4] for each in (x, out))
    _call(code, "transpose_s8", x, out, *sizes, (x.ndim, _words(code, *order)))


@dataclass(frozen=True)
class CmsisRunner(CorstoneRunner):
    """Corstone-300 firmware that calls CMSIS-NN as ExecuTorch's own kernels do."""

    library = CorstoneRunner.library | _CMSIS

    def board_files(self, pte: Pte, program: Program) -> Mapping[str, bytes]:
        files = dict(super().board_files(pte, program))
        listing = ["arm-none-eabi-nm", "--defined-only", _arms_image()[0]]
        rows = map(str.split, subprocess.check_output(listing, text=True).splitlines())
        ours = {f"arm_{name}" for name in _NAMES}
        symbols = "".join(f"{row[2]} = 0x{row[0]} + 1;\n" for row in rows if row[-1] in ours)
        # Arm's image has the memories for code and the SRAM, so ours moves out of them.
        script = files["link.ld"].replace(b"0x10000000", b"0x78000000")
        files["link.ld"] = script.replace(b"0x31000000", b"0x79000000") + symbols.encode()
        files["toolchain.cmake"] += b'string(APPEND CMAKE_C_FLAGS_INIT " -mlong-calls")\n'
        # The processor starts in `reset` with no stack.
        files["startup.c"] += b"__attribute__((naked, used)) void begin(void) {"
        files["startup.c"] += b'__asm__("ldr sp, =__stack_top; b reset");}\n'
        files["link.ld"] = files["link.ld"].replace(b"ENTRY(reset)", b"ENTRY(begin)")
        return files

    def emulator(self) -> Sequence[str]:
        command = list(super().emulator())
        ours = command[at := command.index("-kernel") + 1]
        command[at] = str(_arms_image()[0])
        return [*command, "-device", f"loader,file={ours},cpu-num=0"]
