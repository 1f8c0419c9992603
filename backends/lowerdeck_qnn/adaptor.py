"""Calls Qualcomm's validator and compiler. This runs in a worker, and does without torch."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from executorch.backends.qualcomm.python import PyQnnManagerAdaptor as qnn

from lowerdeck_qnn import sdk
from lowerdeck_qnn.graph import Call, ChannelGrids, Graph, Grid, Tensor

_PLAIN_TYPES = {
    "bool": "BOOL_8",
    "float16": "FLOAT_16",
    "float32": "FLOAT_32",
    "int32": "INT_32",
    "int64": "INT_64",
    "uint32": "UINT_32",
}
_FIXED_POINT_TYPES = {
    "int8": "SFIXED_POINT_8",
    "int16": "SFIXED_POINT_16",
    "int32": "SFIXED_POINT_32",
    "uint8": "UFIXED_POINT_8",
    "uint16": "UFIXED_POINT_16",
}
_SCALAR_TYPES = {bool: "bool", int: "uint32", float: "float32"}
_BLOCK_SCALE_BITS = 4


def start(folder: Path, options: bytes) -> bool:
    return _manager(folder, options) is not None


def validate(folder: Path, options: bytes, call: Call) -> bool:
    wrappers = _Wrappers({})
    return _manager(folder, options).IsNodeSupportedByBackend([wrappers.op(call)])


def compile_graph(folder: Path, options: bytes, *graphs: Graph) -> bytes:
    """One context binary, as ExecuTorch's QnnBackend reads it. Empty if the compiler fails."""
    manager, names = _manager(folder, options), [graph.name for graph in graphs]
    wrappers = [_Wrappers(_edges(graph)) for graph in graphs]
    try:
        if manager.InitContext(names) != qnn.Error.Ok:
            return b""
        calls = [list(map(w.op, graph.calls)) for w, graph in zip(wrappers, graphs, strict=True)]
        return bytes(manager.Compile(names, calls))
    finally:
        manager.DestroyContext()


def _edges(graph: Graph) -> dict[Tensor, tuple[str, str]]:
    """The runtime sorts inputs by the numbers in their names, and finds outputs by their prefix."""
    edges = {t: (f"input_{i}_x", "APP_WRITE") for i, t in enumerate(graph.inputs)}
    return edges | {t: (f"output_{i}", "APP_READ") for i, t in enumerate(graph.outputs)}


@functools.cache
def _manager(folder: Path, options: bytes) -> Any:
    sdk.load_libraries(folder)
    manager = qnn.QnnManager(options)
    return manager if manager.InitBackend() == qnn.Error.Ok else None


class _Wrappers:
    """The adaptor's objects for one graph. They point into the arrays that this keeps alive."""

    def __init__(self, edges: dict[Tensor, tuple[str, str]]) -> None:
        self._edges, self._op_count = edges, 0
        self._tensors: dict[Tensor, Any] = {}
        self._arrays: list[np.ndarray] = []

    def op(self, call: Call) -> Any:
        self._op_count += 1
        op = qnn.PyQnnOpWrapper(f"{call.kind}_{self._op_count}", "qti.aisw", call.kind)
        op.AddInputTensors(list(map(self._tensor, call.inputs)))
        op.AddOutputTensors(list(map(self._tensor, call.outputs)))
        for name, value in call.parameters.items():
            if isinstance(value, np.ndarray):
                kind, data = _type(_PLAIN_TYPES[value.dtype.name]), np.ascontiguousarray(value)
                op.AddTensorParam(name, kind, data.ndim, data.shape, data, True)
            else:
                dtype = _SCALAR_TYPES.get(type(value)) or value.dtype.name
                op.AddScalarParam(name, _type(_PLAIN_TYPES[dtype]), {"data": value})
        return op.GetOpWrapper()

    def _tensor(self, tensor: Tensor) -> Any:
        if tensor not in self._tensors:
            inner = (f"tensor_{len(self._tensors)}", "NATIVE" if tensor.data is None else "STATIC")
            name, role = self._edges.get(tensor, inner)
            encoding, details = _encoding(tensor)
            self._arrays.append(_stored_data(tensor))
            self._tensors[tensor] = qnn.TensorWrapper(
                name,
                getattr(qnn.Qnn_TensorType_t, f"QNN_TENSOR_TYPE_{role}"),
                _type((_FIXED_POINT_TYPES if tensor.grid else _PLAIN_TYPES)[tensor.dtype]),
                getattr(qnn.Qnn_QuantizationEncoding_t, f"QNN_QUANTIZATION_ENCODING_{encoding}"),
                details,
                len(tensor.shape),
                tensor.shape,
                [],
                self._arrays[-1],
                False,
            )
        return self._tensors[tensor]


def _type(name: str) -> Any:
    return getattr(qnn.Qnn_DataType_t, f"QNN_DATATYPE_{name}")


def _stored_data(tensor: Tensor) -> np.ndarray:
    if tensor.data is None:
        return np.empty(0)
    if tensor.data.ndim == 0:
        return np.zeros(tensor.shape, tensor.dtype)
    data, grid = np.ascontiguousarray(tensor.data), tensor.grid
    # A 4-bit value takes a byte, whose high half must be clear.
    is_narrow = isinstance(grid, ChannelGrids) and grid.bits == 4 and grid.blocks is None
    return data & 0x0F if is_narrow else data


def _encoding(tensor: Tensor) -> tuple[str, dict[str, Any]]:
    grid = tensor.grid
    if grid is None:
        return "UNDEFINED", {}
    if isinstance(grid, Grid):
        return "SCALE_OFFSET", {"scale": grid.scale, "offset": -grid.zero_point}
    pairs = np.zeros(len(grid.scales), [("scale", np.float32), ("offset", np.int32)])
    pairs["scale"] = grid.scales
    if grid.blocks is not None:
        storage = qnn.Qnn_BlockwiseExpansionBlockScaleStorageType_t
        return "BLOCKWISE_EXPANSION", {
            "axis": grid.axis,
            "block_scale_offset": pairs,
            "num_blocks_per_axis": grid.blocks.shape[1],
            "block_scales": grid.blocks.ravel(),
            "block_scale_bitwidth": _BLOCK_SCALE_BITS,
            "block_storage_type": storage.QNN_BLOCKWISE_EXPANSION_BITWIDTH_SCALE_STORAGE_8,
        }
    details = {"axis": grid.axis, "scale_offset": pairs, "bitwidth": grid.bits}
    return "BW_AXIS_SCALE_OFFSET" if grid.bits == 4 else "AXIS_SCALE_OFFSET", details
