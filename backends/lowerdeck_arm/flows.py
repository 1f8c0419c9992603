"""The Arm flows in the conformance suite."""

import functools
from dataclasses import dataclass
from typing import Any

from torch.utils import _pytree as pytree

import lowerdeck
from lowerdeck import registry
from lowerdeck.ir.evaluate import private_copy
from lowerdeck.pte import Pte
from lowerdeck.suite.cases import Sample
from lowerdeck.suite.flows import MARGIN_DB, QUANTIZED_DB, Flow, OwnPartitionerFlow, TargetFlow
from lowerdeck_runners.baremetal.flow import FirmwareFlow


@dataclass(frozen=True, kw_only=True)
class NpuFlow(TargetFlow):
    """Also holds each command stream to the TOSA graph that it came from, bit for bit."""

    def execute(self, lowered: "lowerdeck.Lowered", sample: Sample) -> list[Any]:
        # Imported here, so that the flows can be listed without the `arm` extra.
        from lowerdeck_arm.executor import load_checked

        pte, leaves = Pte(lowered.buffer), pytree.tree_leaves(sample.inputs)
        inputs = pte.fitted_inputs("forward", list(map(private_copy, leaves)), "the case")
        load_checked(pte, lowered.artifacts).run("forward", inputs)
        return super().execute(lowered, sample)


FLOWS: list[Flow] = [
    TargetFlow(name="tosa-fp32"),
    TargetFlow(name="tosa-int8", quantized=True, tolerance_db=QUANTIZED_DB, margin_db=MARGIN_DB),
    *(
        NpuFlow(name=name, quantized=True, tolerance_db=QUANTIZED_DB, margin_db=MARGIN_DB)
        for name in ("ethos-u55", "ethos-u65", "ethos-u85")
    ),
    FirmwareFlow(
        name="corstone-300",
        target=functools.partial(registry.make_target, "ethos-u55"),
        quantized=True,
        tolerance_db=QUANTIZED_DB,
        margin_db=MARGIN_DB,
    ),
    OwnPartitionerFlow(name="arm-partitioner", target="tosa-fp32"),
]
