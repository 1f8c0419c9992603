"""Verifies and repairs our part of a program that ExecuTorch's own flow will emit."""

import contextlib
import functools
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.driver.repair import Repairer
from lowerdeck.ir.evaluate import Evaluator, ModelRefuses, as_refusal, private_copy
from lowerdeck.ir.program import copy_program
from lowerdeck.ir.signature import example_inputs
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.planning import Pipeline, Plan
from lowerdeck.report import Check
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify.verification import verify


class Checking:
    """`whole` is their program. A fence changes a delegate's tensors, which a claim cannot do."""

    def __init__(self, whole: ExportedProgram, sets_fences: bool = True) -> None:
        self._whole, self._sets_fences = whole, sets_fences

    @functools.cached_property
    def values(self) -> dict[Node, Any]:
        """Each node's value on the program's example. Empty if it has none that PyTorch takes."""
        values, example = dict[Node, Any](), example_inputs(self._whole)
        run = Evaluator(self._whole, lambda node, x: values.update({node: private_copy(x)}))
        run.around_model = as_refusal
        with contextlib.suppress(ModelRefuses):
            if example is not None:
                run(example)
                return values
        return {}

    def settled(
        self, pipeline: Pipeline, source: ExportedProgram, example: list[Any] | None, plan: Plan
    ) -> tuple[Plan, list[Check]]:
        """A plan whose partitions compute what `source` does. Raises if repair finds none."""
        method = LoweredMethod(source, example, pipeline, plan, lambda _: copy_program(source))
        repairer = Repairer(Stopwatch(), self._sets_fences)
        while repairer.revise(found := verify({method.name: method}, load=None)):
            continue
        found.conclude()
        return method.plan, found.checks
