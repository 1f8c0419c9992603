"""The structural and numeric checks that the pass manager can run after each pass."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from lowerdeck.errors import InputError, PassError, first_line
from lowerdeck.ir import signature
from lowerdeck.ir.evaluate import Evaluator, Visitor, private_copy
from lowerdeck.ir.nodes import dtype_of, is_float
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.ir.origin import Origin, describe, key_of
from lowerdeck.passes.managing.adapter import Program, module_of
from lowerdeck.passes.managing.dialects import graph_modules
from lowerdeck.util import compare


def check_structure(program: Program) -> None:
    program.graph.lint()
    for module in graph_modules(module_of(program)):
        for node in module.graph.find_nodes(op="call_method"):
            raise PassError(f"{node.name} calls the method {node.target}, where an op is needed")
    if isinstance(program, ExportedProgram):
        program.validate()


def float_bar(program: Program) -> float:
    """How closely the program's own float types let it match PyTorch, in decibels."""
    half = any(is_float(node) and dtype_of(node).itemsize < 4 for node in program.graph.nodes)
    return compare.FP16_DB if half else compare.FP32_DB


@dataclass(frozen=True)
class Difference:
    detail: str
    first_at: Origin | None = None  # the first op whose value changed

    def __str__(self) -> str:
        return self.detail + (f", first at {self.first_at}" if self.first_at else "")


class Numerics:
    """Remembers what a program computes, to compare later versions of it with."""

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Any] | None,
        evaluator: Callable[[ExportedProgram, Visitor], Evaluator] = Evaluator,
    ) -> None:
        if inputs is None and isinstance(program, ExportedProgram):
            inputs = signature.example_inputs(program)
        if inputs is None:
            raise InputError("check_numerics needs example_inputs, and the program holds none")
        self._inputs, self._evaluator, self._needed_db = inputs, evaluator, float_bar(program)
        # A second call shows a wrong write to a buffer.
        has_buffers = isinstance(program, ExportedProgram) and program.graph_signature.buffers
        self._calls = 2 if has_buffers else 1
        self.remember(program)

    def remember(self, program: Program) -> None:
        self._expected, self._moments = self._run(program)

    def difference(self, program: Program) -> Difference | None:
        try:
            actual, moments = self._run(program)
        except Exception as error:  # Whatever the graph raises, the pass that made it is at fault.
            return Difference(f"its graph does not run: {first_line(error)}")
        if len(actual) != len(self._expected):
            return Difference(f"there are {len(actual)} outputs, and were {len(self._expected)}")
        for index, (new, old) in enumerate(zip(actual, self._expected, strict=True)):
            half = isinstance(old, Tensor) and old.dtype.itemsize < 4
            needed_db = compare.FP16_DB if half else self._needed_db
            if problem := compare.judge_float(new, old, needed_db).problem:
                return Difference(f"output {index} {problem}", self._first_change(program, moments))
        self._moments = moments
        return None

    def _first_change(self, program: Program, moments: dict[str, list[float]]) -> Origin | None:
        for node in program.graph.nodes:
            now, before = moments.get(key_of(node)), self._moments.get(key_of(node))
            if now and before and not np.allclose(now, before, 1e-3, 0, True):
                return node.meta.get("origin") or describe(node)
        return None

    def _run(self, program: Program) -> tuple[list[Any], dict[str, list[float]]]:
        """The outputs, and for each value two sums that no change of layout alters."""
        moments = {}

        def visit(node: Node, value: Any) -> None:
            if node.op == "call_function" and is_float(node) and node.target not in MOVEMENT:
                # As plain numbers: tiny tensors between large ones keep their memory from reuse.
                sums = (torch.linalg.vector_norm(value, n, dtype=torch.double) ** n for n in (1, 2))
                moments[key_of(node)] = list(map(float, sums))

        # State and random numbers start alike each time.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            if isinstance(program, ExportedProgram):
                run, flat = self._evaluator(program, visit), pytree.tree_leaves(self._inputs)
                return [output for _ in range(self._calls) for output in run(flat)], moments
            inputs = pytree.tree_map(private_copy, self._inputs)
            return pytree.tree_leaves(copy.deepcopy(program)(*inputs)), moments
