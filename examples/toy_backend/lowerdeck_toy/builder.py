"""Writes the accelerator's program: JSON that lists calls on numbered tensors."""

import json
from typing import Any

import torch

from lowerdeck.errors import require
from lowerdeck.rules import Op, Value
from lowerdeck.target import Delegate, Partition
from lowerdeck_toy import DELEGATE_ID


class Builder:
    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}
        self._constants: dict[int, Any] = {}
        self._calls: list[Any] = []

    def _number(self, value: Value) -> int:
        require(value.dtype == torch.float32, f"the toy has no {value.dtype}")
        require(value.is_static and all(value.shape), "the toy takes only fixed, non-empty shapes")
        number = self._numbers.setdefault(value.node, len(self._numbers))
        if value.data is not None:
            self._constants[number] = value.data.tolist()
        return number

    def call(self, op: Op, name: str, *operands: Value, **options: Any) -> None:
        numbers = [self._number(value) for value in operands]
        self._calls.append([name, numbers, options, self._number(op.output)])

    def finish(self, partition: Partition) -> Delegate:
        program = {
            "inputs": [self._number(value) for value in partition.inputs],
            "outputs": [self._number(value) for value in partition.outputs],
            "constants": list(self._constants.items()),
            "calls": self._calls,
        }
        return Delegate(DELEGATE_ID, json.dumps(program).encode(), cost={"calls": len(self._calls)})
