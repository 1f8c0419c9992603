"""Builds and compiles an OpenVINO model in a worker process. Nothing here imports torch."""

import functools
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lowerdeck.errors import Refusal
from lowerdeck.worker import Worker, WorkerDied

_TIME_LIMIT = 1800.0
_worker = Worker()


@dataclass(frozen=True)
class Tensor:
    """One result of one of a graph's calls."""

    call: int
    port: int = 0


@dataclass(frozen=True)
class Call:
    """A function of OpenVINO's opset. Its arguments may hold `Tensor`s and NumPy's arrays."""

    function: str
    args: Sequence[Any]
    options: Mapping[str, Any] = field(default_factory=dict)


def compile_graph(calls: Sequence[Call], inputs: list[Tensor], outputs: list[Tensor]) -> bytes:
    try:
        return _worker.call(_compiled, calls, inputs, outputs, timeout=_TIME_LIMIT)
    except WorkerDied as death:
        raise Refusal(f"OpenVINO failed: {' '.join(str(death).split())}") from None


def without_telemetry() -> None:
    """Call this before `openvino` is imported, which then uses its own stub and sends nothing."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


@functools.cache
def _core() -> Any:
    without_telemetry()
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # It is slow to import.
    import openvino

    return openvino.Core()


def _compiled(calls: Sequence[Call], inputs: list[Tensor], outputs: list[Tensor]) -> bytes:
    core, nodes = _core(), list[Any]()
    from openvino import Model, opset13

    def value(given: Any) -> Any:
        if isinstance(given, list):
            return list(map(value, given))
        return nodes[given.call].output(given.port) if isinstance(given, Tensor) else given

    try:
        for call in calls:
            options = {name: value(each) for name, each in call.options.items()}
            nodes.append(getattr(opset13, call.function)(*map(value, call.args), **options))
        model = Model([opset13.result(x) for x in value(outputs)], [nodes[x.call] for x in inputs])
        compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    except RuntimeError as error:
        raise Refusal(f"OpenVINO rejects it: {' '.join(str(error).split())[-300:]}") from None
    return compiled.export_model().getvalue()


def ops_in(site: Any) -> Counter[str]:
    """The layers of the compiled model, after OpenVINO's fusions."""
    try:
        return _worker.call(_layers, bytes(site.blob), timeout=_TIME_LIMIT)
    except WorkerDied as death:
        raise ValueError(death) from None


def _layers(blob: bytes) -> Counter[str]:
    try:
        model = _core().import_model(blob, "CPU").get_runtime_model()
    except RuntimeError as error:  # Another version or processor made it.
        raise ValueError(error) from None
    kinds = (op.get_rt_info()["layerType"].astype(str) for op in model.get_ordered_ops())
    return Counter(kind for kind in kinds if kind not in ("Const", "Input", "Output"))
