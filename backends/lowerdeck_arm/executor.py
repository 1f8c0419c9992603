"""Runs a .pte here: host ops on the stock runtime, and Arm delegates on the reference model."""

import functools
from collections.abc import Mapping

import torch

from lowerdeck.execute.hybrid import DelegateSite, HybridExecutor, Server
from lowerdeck.pte import Pte
from lowerdeck_arm.blob import BACKEND_ID
from lowerdeck_arm.reference import TOSA_BACKEND_ID, ReferenceGraph


def load(pte: Pte, artifacts: Mapping[str, bytes]) -> HybridExecutor:
    serve = functools.partial(_server, artifacts)
    return HybridExecutor(pte, {BACKEND_ID: serve, TOSA_BACKEND_ID: serve})


def _server(artifacts: Mapping[str, bytes], site: DelegateSite) -> Server:
    if site.backend_id == TOSA_BACKEND_ID:
        graph = ReferenceGraph(site.blob)
    else:
        graph = ReferenceGraph.of_delegate(site.blob, site.compile_specs, artifacts)
    count = len(graph.inputs)

    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        outputs = graph.run([x.contiguous().numpy().tobytes() for x in inputs])
        return [
            torch.frombuffer(bytearray(data), dtype=info.dtype).reshape(info.shape)
            for data, info in zip(outputs, site.tensors[count:], strict=True)
        ]

    return Server(count, run)
