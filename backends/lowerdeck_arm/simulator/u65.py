"""The Ethos-U65: the largest U55 with wider addresses, or two that share out the channels."""

from lowerdeck_arm.simulator.registers import U65_INTERFACE, Fault, choice
from lowerdeck_arm.simulator.u55 import U55

_CORE_MACS = 256
_CORES = {256: 1, 512: 2}


class U65(U55):
    interface = U65_INTERFACE

    @staticmethod
    def internal_bytes(macs: int) -> int:
        """A table is written to the RAM of each core alike, so one stands for both."""
        choice(_CORES, macs, "a U65 whose MAC count is")
        return U55.internal_bytes(_CORE_MACS)

    @property
    def cores(self) -> int:
        used = choice({0: 1, 1: 2}, self.registers["PARALLEL_MODE"], "parallel mode")
        if used > _CORES[self.macs]:
            raise Fault("it uses two cores of an NPU that has one")
        return used
