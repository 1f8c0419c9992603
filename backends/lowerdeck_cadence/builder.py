"""Records `cadence::` kernel calls, and keeps each within HiFi's limits."""

from collections.abc import Collection, Sequence
from typing import Any

import executorch.backends.cadence.aot.ops_registrations  # noqa: F401  (the op schemas)
import torch
from torch import Tensor

from lowerdeck import kernel_calls
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import TensorType
from lowerdeck.ir.tracer import emit
from lowerdeck.kernel_calls import HIGHEST, LOWEST, KernelCalls
from lowerdeck.pte import kernel_of
from lowerdeck.rules import Op
from lowerdeck_cadence import NAMESPACE
from lowerdeck_cadence.limits import broken_limit, require_within_limits

cadence = torch.ops.cadence


class Builder(KernelCalls):
    def __init__(self, kernels: Collection[str]) -> None:
        super().__init__(NAMESPACE)
        self._kernels = kernels

    def has(self, kernel: Any) -> bool:
        return kernel_of(kernel) in self._kernels

    def finished(self, op: Op, result: Tensor) -> Tensor:
        """A range is calibrated after its clamp, so saturating has nearly always done that."""
        grid, whole = op.output.encoding, [LOWEST, HIGHEST]
        bounds = kernel_calls.bounds_of(op) if grid else whole
        return result if bounds == whole else emit(aten.hardtanh.default, result, *bounds)


def call(kernel: Any, shape: Sequence[int], *arguments: Any) -> Tensor:
    """Record a call that gives int8, or refuse the op if HiFi would get the call wrong."""
    result = TensorType(tuple(shape), torch.int8)
    require_within_limits(kernel_of(kernel), result, *arguments)
    return kernel_calls.call(kernel, shape, *arguments)


def is_within_limits(kernel: Any, shape: Sequence[int], *arguments: Any) -> bool:
    result = TensorType(tuple(shape), torch.int8)
    return broken_limit(kernel_of(kernel), result, *arguments) is None
