"""Both ends of an Ethos-U delegate call: the firmware's C, and what stands in for the NPU."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from lowerdeck.errors import require
from lowerdeck.execute.hybrid import DelegateSite
from lowerdeck.pte import Pte
from lowerdeck_arm import simulator
from lowerdeck_arm.blob import BACKEND_ID, Blob
from lowerdeck_runners.baremetal.code import Code, KernelSet, Ports
from lowerdeck_runners.baremetal.kernels import cortex_m
from lowerdeck_runners.baremetal.native import NativeExecutor
from lowerdeck_runners.baremetal.session import Session
from lowerdeck_runners.baremetal.tensors import Tensor

JOB_TAG = 1


def _call(code: Code, site: DelegateSite, tensors: Sequence[Tensor]) -> None:
    blob = Blob.unpack(site.blob)
    ports, count = (*blob.inputs, *blob.outputs), len(blob.inputs)
    sizes = [tensor.nbytes for tensor in tensors]
    require([port.nbytes for port in ports] == sizes, "its tensors are not those of its blob")
    require(all(p.offset + p.nbytes <= blob.scratch_size for p in ports), "its blob is corrupt")
    scratch = code.scratch([blob.scratch_size], torch.uint8)
    slots = [
        dataclasses.replace(tensor, memory=scratch.memory, offset=scratch.offset + port.offset)
        for tensor, port in zip(tensors, ports, strict=True)
    ]
    for slot, tensor in zip(slots[:count], tensors[:count], strict=True):
        code.copy(slot, tensor)
    parts = (blob.commands, blob.weights)
    data = [Tensor(part, 0, torch.uint8, (len(part),), (1,)) for part in parts]
    job = code.declare("ld_ethosu_job", [(*data, *map(len, parts), blob.scratch_size)])
    code.call("ld_ethosu_run", job, scratch)
    for slot, tensor in zip(slots[count:], tensors[count:], strict=True):
        code.copy(tensor, slot)


def _ports(site: DelegateSite) -> Ports:
    blob = Blob.unpack(site.blob)
    return Ports(len(blob.inputs), [port.offset for port in (*blob.inputs, *blob.outputs)])


KERNELS = KernelSet.from_folder(Path(__file__).with_name("kernels"))
KERNELS.delegates[BACKEND_ID] = _call
KERNELS.ports[BACKEND_ID] = _ports
KERNELS.drivers[BACKEND_ID] = "ethosu_core_driver"


def on_this_machine(pte: Pte) -> NativeExecutor:
    """For a program with `cortex_m::` calls beside its delegates, which the stock runtime lacks."""
    driver = {"stand_in.c": (Path(__file__).with_name("board") / "stand_in.c").read_bytes()}
    services = {JOB_TAG: StandIn(pte, {})}
    return NativeExecutor(pte, cortex_m.KERNELS | KERNELS, driver=driver, services=services)


class StandIn:
    """Runs the command stream and the weights that the firmware really passed, on the simulator."""

    def __init__(self, pte: Pte, artifacts: Mapping[str, bytes]) -> None:
        """The job is all that it needs."""

    def __call__(self, session: Session) -> None:
        commands, weights, scratch = map(session.read, session.read_numbers("III"))
        # The board's driver is given no fast scratch buffer.
        session.write(simulator.run_job(commands, weights, scratch, fast_scratch=False))
