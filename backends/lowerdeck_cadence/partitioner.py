"""Cadence in ExecuTorch's own flow. It has no delegate, so it is a pass and not a partitioner."""

from lowerdeck.partitioner import KernelCallPass
from lowerdeck.target import Target


class TransformPass(KernelCallPass):
    def __init__(self, target: str | Target = "cadence-int8", *, verify: bool = True) -> None:
        super().__init__(target, verify=verify)
