"""Keeps ExecuTorch's emission linear in a graph's inputs and in a delegate's outputs."""

import functools
import operator
from typing import Any

from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportGraphSignature
from torch.fx import Node


class SettledSignature(ExportGraphSignature):
    """For a graph whose inputs no longer change.

    ExecuTorch consults these tables for each input, and torch builds them again each time.
    """

    @classmethod
    def of(cls, signature: ExportGraphSignature) -> "SettledSignature":
        return cls(signature.input_specs, signature.output_specs)

    @functools.cached_property
    def inputs_to_parameters(self) -> Any:
        return super().inputs_to_parameters

    @functools.cached_property
    def inputs_to_buffers(self) -> Any:
        return super().inputs_to_buffers

    @functools.cached_property
    def inputs_to_lifted_tensor_constants(self) -> Any:
        return super().inputs_to_lifted_tensor_constants


class LinearMemoryPlanning(MemoryPlanningPass):
    """ExecuTorch extends the lifetimes of all of a call's results at each `getitem` of one.

    The last `getitem` alone gives the same lifetimes, so the others are detached meanwhile.
    """

    def run(self, module: Any, signature: Any = None) -> Any:
        last, detached = dict[Node, Node](), dict[Node, Node]()
        for node in module.graph.nodes:
            if node.target is operator.getitem and node.args[0].target is executorch_call_delegate:
                if earlier := last.get(node.args[0]):
                    detached[earlier] = node.args[0]
                last[node.args[0]] = node
        for node in detached:
            node.update_arg(0, ())
        result = super().run(module, signature and SettledSignature.of(signature))
        for node, call in detached.items():
            node.update_arg(0, call)
        return result
