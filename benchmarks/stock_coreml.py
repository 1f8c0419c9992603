"""The stock Core ML flow, as ExecuTorch's documentation gives it, and the count of MIL ops.

Both programs are executed by Lowerdeck's MIL evaluator, unless this is a Mac.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import coremltools as ct
import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch.export import ExportedProgram

from lowerdeck.execute import loading
from lowerdeck.pte import Pte
from lowerdeck_coreml import DELEGATE_ID, serialize

TARGETS = ("coreml-fp32", "coreml-fp16", "coreml-int8")
_INT8_WEIGHTS = {"mode": "linear_symmetric", "dtype": "int8", "granularity": "per_channel"}


@dataclass
class StockProgram:
    buffer: bytes

    def run(self, *inputs: torch.Tensor) -> list[Any]:
        return loading.load(self.buffer, [DELEGATE_ID], {}).run("forward", inputs)


def lower(target: str, program: ExportedProgram, calibration: Sequence[Any]) -> StockProgram:
    specs = CoreMLBackend.generate_compile_specs(
        minimum_deployment_target=ct.target.iOS17,  # our default
        compute_precision=ct.precision.FLOAT32 if target == "coreml-fp32" else ct.precision.FLOAT16,
        op_linear_quantizer_config=_INT8_WEIGHTS if target == "coreml-int8" else None,
    )
    edge = to_edge_transform_and_lower(
        program, partitioner=[CoreMLPartitioner(compile_specs=specs)]
    )
    return StockProgram(edge.to_executorch().buffer)


def cost(target: str, lowered: Any) -> dict[str, float]:
    """Counted in the saved file, the same way for both flows. Constants are left out."""
    pte = Pte(lowered.buffer)
    blobs = [bytes(blob.data) for blob in pte.file.program.backend_delegate_data]
    models = [serialize.load_model(blob, pte.named_data) for blob in blobs]
    return {"mil_ops": sum(serialize.count_ops(model.function) for model in models)}
