"""What runs a Core ML delegate: the real runtime on macOS, and the MIL evaluator elsewhere."""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lowerdeck.errors import ExecutionError
from lowerdeck.execute import stock
from lowerdeck.execute.hybrid import DelegateSite, HybridExecutor, Server
from lowerdeck.pte import Pte
from lowerdeck_coreml import DELEGATE_ID, serialize
from lowerdeck_coreml.evaluator import evaluate, new_state


def executor_name() -> str:
    return "coreml-runtime" if _has_core_ml() else "mil-evaluator"


def load(pte: Pte, artifacts: Mapping[str, bytes]) -> stock.Executor:
    if _has_core_ml():
        return stock.StockExecutor(pte.data)
    return HybridExecutor(pte, {DELEGATE_ID: _serve})


def ops_in(site: DelegateSite) -> Counter[str]:
    operations = serialize.load_model(site.blob, site.named_data).function.operations
    return Counter(each.op_type for each in operations if each.op_type != "const")


def _has_core_ml() -> bool:
    return sys.platform == "darwin" and DELEGATE_ID in stock.stock_delegates()


def _serve(site: DelegateSite) -> Server:
    """Like the runtime, it converts types at the edges and passes a scalar as a vector of one."""
    model = serialize.load_model(site.blob, site.named_data)
    # Each delegate call has its own, even where methods share a model.
    state = new_state(model.function)

    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        arrays = {f.name: _admitted(f, x) for f, x in zip(model.inputs, inputs, strict=True)}
        results = evaluate(model.function, arrays, state)
        outputs = []
        for name, info in zip(model.outputs, site.tensors[len(inputs) :], strict=True):
            output = torch.from_numpy(results[name].copy()).to(info.dtype)
            outputs.append(output if info.shape else output.reshape([]))
        return outputs

    return Server(len(model.inputs), run)


def _admitted(feature: Any, tensor: torch.Tensor) -> np.ndarray:
    array, declared = np.atleast_1d(tensor.detach().numpy()), feature.type.multiArrayType
    ranges = [(r.lowerBound, r.upperBound) for r in declared.shapeRange.sizeRanges]
    ranges = ranges or [(size, size) for size in declared.shape]
    shapes = [tuple(each.shape) for each in declared.enumeratedShapes.shapes]
    if array.shape not in shapes and (
        len(ranges) != array.ndim
        or not all(low <= n <= high for n, (low, high) in zip(array.shape, ranges, strict=True))
    ):
        allowed = ", ".join(str(low) if low == high else f"{low}..{high}" for low, high in ranges)
        raise ExecutionError(f"the Core ML model takes [{allowed}], not {list(array.shape)}")
    if shapes and array.shape not in shapes:
        raise ExecutionError(f"the Core ML model takes {shapes}, not {array.shape}")
    if array.dtype == np.int64 and not np.array_equal(array, array.astype(np.int32)):
        raise ExecutionError(
            "an int64 value does not fit the int32 that Core ML computes in; "
            "lower with example inputs as large, or keep the ops that read it on the host"
        )
    return array
