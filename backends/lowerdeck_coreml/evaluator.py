"""Evaluates a MIL function in NumPy, for machines that have no Core ML.

Each op computes in fp32 and is then rounded to the type that the program declares for it, so fp16
loses precision and overflows between ops, but not within one.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lowerdeck.errors import ExecutionError, first_line
from lowerdeck_coreml.kernels import KERNELS
from lowerdeck_coreml.vendor import types


def new_state(function: Any) -> dict[Any, np.ndarray]:
    """What a function holds between calls, as the runtime sets it up: fp16 zeros."""
    state = {}
    for var in function.inputs.values():
        if types.is_state(var.sym_type):
            if var.dtype is not types.fp16 or types.symbolic.any_symbolic(var.shape):
                raise ExecutionError("Core ML's state is fp16, and of a fixed shape", "load")
            state[var] = np.zeros(var.shape, np.float16)
    return state


def evaluate(
    function: Any, inputs: Mapping[str, np.ndarray], state: dict[Any, np.ndarray] | None = None
) -> dict[str, np.ndarray]:
    """The function's outputs by name. `state` comes from `new_state`, and is updated."""
    state = new_state(function) if state is None else state
    last_reader = {var: op for op in function.operations for var in op.get_flattened_inputs()}
    last_reader.update(dict.fromkeys(function.outputs))
    with np.errstate(all="ignore"):
        given = {name: var for name, var in function.inputs.items() if var not in state}
        values = {var: _as_declared(var, inputs[name]) for name, var in given.items()}
        for op in function.operations:
            if op.op_type == "read_state":
                values[op.outputs[0]] = state[op.input]
            elif op.op_type == "coreml_update_state":
                # A copy, since the value may be the caller's own memory.
                written = np.array(values.get(op.value, op.value.val), np.float16)
                values[op.outputs[0]] = state[op.state] = written
            elif op.op_type != "const":
                values.update(zip(op.outputs, _run(op, values), strict=True))
            for var in op.get_flattened_inputs():
                if last_reader[var] is op:
                    values.pop(var, None)
    return {var.name: np.asarray(values.get(var, var.val)) for var in function.outputs}


def _run(op: Any, values: Mapping[Any, np.ndarray]) -> list[np.ndarray]:
    if op.op_type not in KERNELS:
        raise ExecutionError(f"the MIL evaluator has no {op.op_type}; run the program on macOS")

    def operand(var: Any) -> Any:
        if isinstance(var, list | tuple):
            return [operand(item) for item in var]
        value = values.get(var, var.val)
        return value.astype(np.float32) if var.dtype is types.fp16 else value

    try:
        results = KERNELS[op.op_type](**{name: operand(var) for name, var in op.inputs.items()})
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ExecutionError(
            f"MIL's {op.op_type} ({op.name}) fails: {first_line(error)}"
        ) from error
    results = results if isinstance(results, list | tuple) else [results]
    return [_as_declared(var, result) for var, result in zip(op.outputs, results, strict=True)]


def _as_declared(var: Any, value: Any) -> np.ndarray:
    array = np.asarray(value).astype(types.nptype_from_builtin(var.dtype), copy=False)
    if array.ndim != var.rank or any(
        not types.symbolic.is_symbolic(declared) and declared != size
        for declared, size in zip(var.shape, array.shape, strict=True)
    ):
        raise ExecutionError(f"MIL declares {var.name} as {var.shape}, but it is {array.shape}")
    return array
