"""The structural and numeric checks that the pass manager can run after each pass."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck import compare, signature
from lowerdeck.errors import InputError
from lowerdeck.ir.evaluate import Evaluator, private_copy
from lowerdeck.pass_adapter import Program


def check_structure(program: Program) -> None:
    program.graph.lint()
    if isinstance(program, ExportedProgram):
        program.validate()


class Numerics:
    """Remembers what a program computes, to compare later versions of it with."""

    def __init__(self, program: Program, inputs: Sequence[Any] | None) -> None:
        if inputs is None and isinstance(program, ExportedProgram):
            inputs = signature.example_inputs(program)
        if inputs is None:
            raise InputError("check_numerics needs example_inputs, and the program holds none")
        self._inputs = inputs
        # A second call shows a wrong write to a buffer.
        self._calls = (
            2 if isinstance(program, ExportedProgram) and program.graph_signature.buffers else 1
        )
        self._expected = self._run(program)

    def difference(self, program: Program) -> str | None:
        actual = self._run(program)
        if len(actual) != len(self._expected):
            return f"there are {len(actual)} outputs, and were {len(self._expected)}"
        for index, (new, old) in enumerate(zip(actual, self._expected, strict=True)):
            half = isinstance(old, torch.Tensor) and old.dtype.itemsize < 4
            if problem := compare.judge_float(
                new, old, compare.FP16_DB if half else compare.FP32_DB
            ).problem:
                return f"output {index} {problem}"
        return None

    def _run(self, program: Program) -> list[Any]:
        """State and random numbers start alike each time."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            if isinstance(program, ExportedProgram):
                run, flat = Evaluator(program), pytree.tree_leaves(self._inputs)
                return [output for _ in range(self._calls) for output in run(flat)]
            return pytree.tree_leaves(
                copy.deepcopy(program)(*pytree.tree_map(private_copy, self._inputs))
            )
