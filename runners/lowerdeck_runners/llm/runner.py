"""Stands for a runtime that has the `llama::` kernels, as ExecuTorch's own LLM runners do."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowerdeck.errors import InputError
from lowerdeck.execute import loading
from lowerdeck.pte import Pte
from lowerdeck.pte.manifest import Manifest
from lowerdeck.pte.registered import CACHE_KERNELS, stock_kernels
from lowerdeck.runners import Execution, Runner


@dataclass(frozen=True)
class LlmRunner(Runner):
    def kernels(self) -> Collection[str]:
        return stock_kernels() | CACHE_KERNELS

    def build(self, pte: Pte, artifacts: Mapping[str, bytes], folder: Path) -> Manifest:
        raise InputError(
            "the llm runner is ExecuTorch's own TextLLMRunner, so there is nothing to build: the "
            "wheel has it for Python, and its C++ libraries lack the kernels"
        )

    def run(
        self, pte: Pte, artifacts: Mapping[str, bytes], method: str, inputs: Sequence[Any]
    ) -> Execution:
        return Execution(loading.load(pte.data, pte.needs, artifacts).run(method, inputs))
