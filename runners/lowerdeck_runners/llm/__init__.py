"""The `llm` runner: ExecuTorch's runtime with its kernels for language models."""

from lowerdeck.registry import RunnerEntry

RUNNER = RunnerEntry("llm", "lowerdeck_runners.llm.runner:LlmRunner")
