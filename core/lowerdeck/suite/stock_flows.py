"""ExecuTorch's own flows, for comparison. Each imports its backend only when it is chosen."""

import pkgutil
from collections.abc import Callable
from typing import Any

from lowerdeck.suite.flows import QUANTIZED_DB, PartitionerFlow


def _stock(path: str) -> Any:
    return pkgutil.resolve_name(f"executorch.backends.{path}")


def _plain(path: str) -> Callable[[], Any]:
    return lambda: _stock(path)()


def _xnnpack_quantizer() -> Any:
    module = _stock("xnnpack.quantizer.xnnpack_quantizer")
    return module.XNNPACKQuantizer().set_global(
        module.get_symmetric_quantization_config(is_per_channel=True)
    )


_XNNPACK = _plain("xnnpack.partition.xnnpack_partitioner:XnnpackPartitioner")
_VULKAN = _plain("vulkan.partitioner.vulkan_partitioner:VulkanPartitioner")

FLOWS = [
    PartitionerFlow(name="portable"),
    PartitionerFlow(name="stock-xnnpack", partitioner=_XNNPACK),
    PartitionerFlow(
        name="stock-xnnpack-int8",
        partitioner=_XNNPACK,
        quantizer=_xnnpack_quantizer,
        quantized=True,
        tolerance_db=QUANTIZED_DB,
    ),
    PartitionerFlow(name="stock-vulkan", partitioner=_VULKAN, runs=False),
    PartitionerFlow(
        name="stock-webgpu", partitioner=_plain("webgpu.partitioner:WebGPUPartitioner"), runs=False
    ),
]
