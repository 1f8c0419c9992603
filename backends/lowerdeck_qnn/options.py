"""The options that ExecuTorch's QnnBackend reads from a delegate's compile spec."""

import functools
from typing import Literal

from executorch.backends.qualcomm.serialization import qc_schema as schema
from executorch.backends.qualcomm.serialization.qc_schema_serialize import (
    flatbuffer_to_option,
    option_to_flatbuffer,
)

from lowerdeck.errors import InputError
from lowerdeck.pte import Pte
from lowerdeck_qnn.sdk import BACKEND_ID

SPEC_KEY = "qnn_compile_spec"
SOCS = {chip.name: info for chip, info in sorted(schema._soc_info_table.items())}
PerformanceMode = Literal[
    "burst", "sustained_high_performance", "high_performance", "balanced", "low_balanced",
    "high_power_saver", "power_saver", "low_power_saver", "default",
]  # fmt: skip


def architecture(soc: str) -> int:
    """The version of the SoC's Hexagon core, such as 75."""
    return int(SOCS[soc].htp_info.htp_arch)


@functools.cache
def serialized(
    soc: str, mode: PerformanceMode = "burst", chatty: bool = False, shares_weights: bool = False
) -> bytes:
    """The compiler tells of DDR traffic only when `chatty`, which a saved program must not be."""
    levels = schema.QnnExecuTorchLogLevel
    # With this precision, the few fp32 tensors at a graph's edges are legal too.
    htp = schema.QnnExecuTorchHtpBackendOptions(
        performance_mode=schema.QnnExecuTorchHtpPerformanceMode[
            "kHtp" + mode.title().replace("_", "")
        ],
        use_weight_sharing=shares_weights,
        precision=schema.QnnExecuTorchHtpPrecision.kHtpFp16,
    )
    backend = schema.QnnExecuTorchBackendOptions(schema.QnnExecuTorchBackendType.kHtpBackend, htp)
    level = levels.kLogLevelInfo if chatty else levels.kLogLevelError
    return option_to_flatbuffer(schema.QnnExecuTorchOptions(SOCS[soc], backend, log_level=level))


def soc_of(pte: Pte) -> str:
    """The SoC that a program was compiled for, whoever lowered it."""
    specs = [
        bytes(spec.value)
        for plan in pte.plans.values()
        for delegate in plan.delegates
        for spec in delegate.compile_specs
        if delegate.id == BACKEND_ID and spec.key == SPEC_KEY
    ]
    socs = sorted(set(map(_soc_in, specs)))
    if len(socs) != 1:
        found = f"is for {' and '.join(socs)}" if socs else "has no QNN delegate"
        raise InputError(f"the program must be for one Qualcomm SoC, but {found}")
    return socs[0]


@functools.cache
def _soc_in(spec: bytes) -> str:
    try:
        return flatbuffer_to_option(spec).soc_info.soc_model.name
    except Exception as error:
        raise InputError("the program's QNN compile spec is corrupt") from error
