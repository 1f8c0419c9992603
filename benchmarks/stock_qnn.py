"""The stock QNN flow, as ExecuTorch's examples give it, and the compiler's DDR traffic."""

import functools
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from lowerdeck.execute import loading
from lowerdeck.pte import Pte
from lowerdeck_qnn import sdk
from lowerdeck_qnn.compiler import traffic

# Without this variable the stock flow downloads an SDK, so it is set before the imports.
if sdk.sdk_root() is None:
    _root = tempfile.TemporaryDirectory()
    Path(_root.name, "lib").mkdir()
    Path(_root.name, "lib", "x86_64-linux-clang").symlink_to(sdk.library_folder())
    os.environ["QNN_SDK_ROOT"] = _root.name

from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils as stock

TARGETS = ("qnn-fp16", "qnn-8a8w", "qnn-16a8w")
_SOC = QcomChipset.SM8650


@dataclass
class StockProgram:
    module: torch.nn.Module
    example: Any
    half: bool

    def compile(self, debug: bool) -> bytes:
        htp = stock.generate_htp_compiler_spec(use_fp16=self.half)
        specs = stock.generate_qnn_executorch_compiler_spec(_SOC, htp, debug=debug)
        edge = stock.to_edge_transform_and_lower_to_qnn(self.module, self.example, specs)
        return edge.to_executorch().buffer

    @functools.cached_property
    def buffer(self) -> bytes:
        return self.compile(debug=False)

    @functools.cached_property
    def _executor(self) -> Any:
        return loading.load(self.buffer, Pte(self.buffer).delegates, {})

    def run(self, *inputs: torch.Tensor) -> list[Any]:
        return self._executor.run("forward", inputs)


def lower(target: str, program: ExportedProgram, calibration: Sequence[Any]) -> StockProgram:
    sdk.load_libraries(sdk.library_folder())
    module, precision = program.module(), target.removeprefix("qnn-")
    if precision != "fp16":
        quantizer = QnnQuantizer(soc_model=_SOC)
        quantizer.set_default_quant_config(
            QuantDtype[f"use_{precision}"], is_conv_per_channel=True, is_linear_per_channel=True
        )
        observed = prepare_pt2e(module, quantizer)
        with torch.no_grad():
            for inputs in calibration:
                observed(*inputs)
        module = convert_pt2e(observed)
    lowered = StockProgram(module, program.example_inputs[0], precision == "fp16")
    assert lowered.buffer
    return lowered


def cost(target: str, lowered: Any) -> dict[str, float]:
    """The stock flow shows its traffic only in a debug log, so it compiles again, untimed."""
    if not isinstance(lowered, StockProgram):
        return lowered.report.cost
    with tempfile.TemporaryFile() as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            lowered.compile(debug=True)
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        log.seek(0)
        return dict(traffic(log.read().decode(errors="replace")))
