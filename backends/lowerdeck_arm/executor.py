"""Runs a .pte here: host ops on the stock runtime, command streams on the simulator, TOSA
delegates on the reference model, and VGF ones on the Vulkan emulation layer."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from lowerdeck.errors import ExecutionError, VerificationError
from lowerdeck.execute.hybrid import DelegateSite, HybridExecutor, Server
from lowerdeck.execute.stock import Executor, StockExecutor
from lowerdeck.pte import Pte
from lowerdeck_arm import simulator, vgf
from lowerdeck_arm.blob import BACKEND_ID, Blob
from lowerdeck_arm.reference import TOSA_BACKEND_ID, ReferenceGraph, artifact_name
from lowerdeck_arm.runner import npu
from lowerdeck_arm.vgf import emulation, tools
from lowerdeck_runners.baremetal.kernels import cortex_m


def load(pte: Pte, artifacts: Mapping[str, bytes]) -> Executor:
    if cortex_m.NAMESPACE in pte.needs:
        return npu.on_this_machine(pte)
    if vgf.BACKEND_ID in pte.delegates and emulation.is_available():
        return emulation.Emulator(functools.partial(_with_stock_vgf, pte.data))
    in_place_of_vgf = functools.partial(_vgf_on_reference_model, artifacts)
    return HybridExecutor(pte, _SERVERS | {vgf.BACKEND_ID: in_place_of_vgf})


def _with_stock_vgf(data: bytes) -> Executor:
    pte = Pte(data)
    return HybridExecutor(pte, _SERVERS) if _SERVERS.keys() & pte.delegates else StockExecutor(data)


def load_checked(pte: Pte, artifacts: Mapping[str, bytes]) -> HybridExecutor:
    """Raises `VerificationError` when a command stream differs at all from its TOSA graph."""

    def serve(site: DelegateSite) -> Server:
        blob = Blob.unpack(site.blob)
        graph = ReferenceGraph.of_delegate(site.blob, site.compile_specs, artifacts)

        def run(inputs: Sequence[bytes]) -> list[bytes]:
            if fault := vela_fault(blob, graph, inputs):
                raise VerificationError(fault)
            return graph.run(inputs)

        return _server(site, len(blob.inputs), run)

    return HybridExecutor(pte, {BACKEND_ID: serve})


def vela_fault(blob: Blob, graph: ReferenceGraph, inputs: Sequence[bytes]) -> str | None:
    """How a command stream departs from the graph that it was compiled from, if it does."""
    expected = graph.run(inputs)
    try:
        actual = simulator.run(blob, inputs)
    except ExecutionError as error:
        return f"Vela is at fault: its TOSA graph runs on the reference model, but {error}"
    for index, (*pair, (_, dtype)) in enumerate(zip(actual, expected, graph.outputs, strict=True)):
        got, wanted = (np.frombuffer(data, f"i{dtype.itemsize}") for data in pair)
        if wrong := np.count_nonzero(got != wanted):
            return (
                f"Vela is at fault: its command stream differs from the TOSA graph that it was "
                f"given, in {wrong:,} of the {wanted.size:,} values of output {index}"
            )
    return None


def as_bytes(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    return [x.contiguous().numpy().tobytes() for x in tensors]


def _simulated(site: DelegateSite) -> Server:
    blob = Blob.unpack(site.blob)
    sizes = [torch.Size(info.shape).numel() * info.dtype.itemsize for info in site.tensors]
    if sizes != [port.nbytes for port in (*blob.inputs, *blob.outputs)]:
        raise ExecutionError("an Ethos-U delegate's tensors are not those of its blob", "load")
    return _server(site, len(blob.inputs), functools.partial(simulator.run, blob))


def _on_reference_model(site: DelegateSite) -> Server:
    graph = ReferenceGraph(site.blob)
    return _server(site, len(graph.inputs), graph.run)


def _vgf_on_reference_model(artifacts: Mapping[str, bytes], site: DelegateSite) -> Server:
    name = artifact_name(site.blob)
    if name not in artifacts:
        lacking = [each for each in (*tools.PACKAGES, tools.DRIVER) if not each.is_present()]
        remedy = f"{lacking[0].name}: {lacking[0].install}" if lacking else "a runtime that has it"
        raise ExecutionError(
            f"{vgf.BACKEND_ID} needs its TOSA graph {name} among the artifacts, or {remedy}", "load"
        )
    return _on_reference_model(dataclasses.replace(site, blob=artifacts[name]))


_SERVERS = {BACKEND_ID: _simulated, TOSA_BACKEND_ID: _on_reference_model}


def _server(
    site: DelegateSite, input_count: int, on_bytes: Callable[[Sequence[bytes]], list[bytes]]
) -> Server:
    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        outputs = zip(on_bytes(as_bytes(inputs)), site.tensors[input_count:], strict=True)
        return [
            torch.frombuffer(bytearray(data), dtype=info.dtype).reshape(info.shape)
            for data, info in outputs
        ]

    return Server(input_count, run)
