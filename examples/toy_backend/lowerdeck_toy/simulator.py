"""Runs a saved program: host ops on the stock runtime, and the accelerator's calls in NumPy."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lowerdeck.execute.hybrid import DelegateSite, HybridExecutor, Server
from lowerdeck.pte import Pte
from lowerdeck_toy import DELEGATE_ID

_FUNCTIONS: dict[str, Any] = {
    "linear": lambda x, weight, bias=0: x @ weight.T + bias,
    "add": np.add,
    "multiply": np.multiply,
    "clip": np.clip,
}


def load(pte: Pte, artifacts: Mapping[str, bytes]) -> HybridExecutor:
    return HybridExecutor(pte, {DELEGATE_ID: _server})


def _server(site: DelegateSite) -> Server:
    program = json.loads(site.blob)
    constants = {number: np.array(data, np.float32) for number, data in program["constants"]}

    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        known = constants | {n: x.numpy() for n, x in zip(program["inputs"], inputs, strict=True)}
        for name, operands, options, result in program["calls"]:
            known[result] = _FUNCTIONS[name](*(known[number] for number in operands), **options)
        return [torch.tensor(known[number]) for number in program["outputs"]]

    return Server(len(program["inputs"]), run)
