"""Runs TOSA graphs on Arm's reference model, in a worker process. Nothing here imports torch."""

import hashlib
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tosa.DType import DType
from tosa.TosaGraph import TosaGraph

from lowerdeck.errors import ExecutionError, InputError, Refusal
from lowerdeck.worker import Worker, WorkerDied
from lowerdeck_arm import vela
from lowerdeck_arm.blob import Blob

TOSA_BACKEND_ID = "TOSABackend"
_TIME_LIMIT = 3600.0
_TYPES = {
    DType.BOOL: np.bool_,
    DType.INT8: np.int8,
    DType.INT16: np.int16,
    DType.INT32: np.int32,
    DType.FP16: np.float16,
    DType.FP32: np.float32,
}
_Signature = list[tuple[tuple[int, ...], np.dtype]]
_worker = Worker()


def artifact_name(blob: bytes) -> str:
    """The file that holds a delegate's TOSA graph. Its name ties it to that very blob."""
    return f"{hashlib.sha256(blob).hexdigest()[:16]}.tosa"


class ReferenceGraph:
    """A TOSA graph, whose inputs and outputs are raw bytes in the delegate call's order."""

    def __init__(self, graph: bytes) -> None:
        self._graph = graph
        try:
            self.inputs, self.outputs = _signatures(graph)
        except (struct.error, KeyError, IndexError, TypeError, AttributeError, ValueError):
            raise ExecutionError("a TOSA graph is truncated or corrupt", "load") from None

    @classmethod
    def of_delegate(
        cls, blob: bytes, compile_specs: Mapping[str, bytes], artifacts: Mapping[str, bytes]
    ) -> "ReferenceGraph":
        """The graph that an Ethos-U blob was compiled from."""
        if artifact_name(blob) in artifacts:
            return cls(artifacts[artifact_name(blob)])
        # The stock flow's file names say nothing, so see which graph compiles to this blob.
        wanted, flags = Blob.unpack(blob), compile_specs.get("compile_flags", b"").decode().split()
        for name, data in artifacts.items():
            if flags and name.endswith(".tosa") and cls(data)._compiles_to(wanted, flags):
                return cls(data)
        raise ExecutionError(
            f"no file among the artifacts is {artifact_name(blob)}, the TOSA graph of an Ethos-U "
            "delegate",
            "load",
        )

    def run(self, inputs: Sequence[bytes]) -> list[bytes]:
        if [len(data) for data in inputs] != _sizes(self.inputs):
            raise ExecutionError(
                f"the TOSA graph takes inputs of {_sizes(self.inputs)} bytes, "
                f"not {[len(data) for data in inputs]}"
            )
        arrays = [
            np.frombuffer(data, dtype).reshape(shape)
            for data, (shape, dtype) in zip(inputs, self.inputs, strict=True)
        ]
        try:
            outputs = _worker.call(_evaluate, self._graph, arrays, timeout=_TIME_LIMIT)
        except (WorkerDied, ValueError, RuntimeError) as error:
            raise ExecutionError(f"the TOSA reference model failed: {error}") from None
        if outputs is None:
            printed = " ".join(_worker.output().split())[:600]
            raise ExecutionError(f"the TOSA reference model rejects the graph: {printed}")
        return outputs

    def _compiles_to(self, blob: Blob, flags: Sequence[str]) -> bool:
        if _sizes(self.inputs) != [port.nbytes for port in blob.inputs]:
            return False
        try:
            return vela.compile_graph(self._graph, flags)[0] == blob
        except Refusal:
            return False
        except InputError as error:
            raise ExecutionError(f"cannot match a TOSA file to its blob: {error}", "load") from None


def _sizes(signature: _Signature) -> list[int]:
    return [math.prod(shape) * dtype.itemsize for shape, dtype in signature]


def _signatures(graph: bytes) -> tuple[_Signature, _Signature]:
    if not TosaGraph.TosaGraphBufferHasIdentifier(graph, 0):
        raise ValueError("not TOSA")
    block = TosaGraph.GetRootAs(graph).Regions(0).Blocks(0)
    tensors = {t.Name(): t for t in map(block.Tensors, range(block.TensorsLength()))}

    def described(name_at: Any, count: int) -> _Signature:
        found = [tensors[name_at(index)] for index in range(count)]
        return [
            (tuple(map(t.Shape, range(t.ShapeLength()))), np.dtype(_TYPES[t.Type()])) for t in found
        ]

    return (
        described(block.Inputs, block.InputsLength()),
        described(block.Outputs, block.OutputsLength()),
    )


def _evaluate(graph: bytes, inputs: list[np.ndarray]) -> list[bytes] | None:
    import tosa_reference_model as model

    outputs, status = model.run(graph, inputs)
    return [x.tobytes() for x in outputs] if status == model.GraphStatus.TOSA_VALID else None
