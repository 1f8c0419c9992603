"""A language model in 8da4w, beside the stock flow's `export_llama` at the same dimensions."""

import functools
import json
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from executorch.examples.models.llama.export_llama_lib import export_llama
from executorch.extension.llm.export.config.llm_config import LlmConfig
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import llama_cpp
from benchmarks.forking import in_fork
from benchmarks.measure import timed
from benchmarks.stock_xnnpack import medians
from lowerdeck import registry
from lowerdeck.cli.session import Output
from lowerdeck.llm.lowering import LanguageModel
from lowerdeck.pte.registered import load_llm_kernels

# Four layers of SmolLM2-135M's size, and a tiny model with which both flows do their late imports.
SIZES = {"dim": 576, "hidden_dim": 1536, "n_layers": 4, "n_heads": 9, "n_kv_heads": 3}
SIZES |= {"vocab_size": 49152}
_TINY = dict(SIZES, dim=64, hidden_dim=64, n_layers=1, n_heads=2, n_kv_heads=1, vocab_size=64)
CONTEXT, CHUNK = 2048, 128
_POSITIONS = (10, 1000, 2000)


def stock(sizes: dict[str, int]) -> bytes:
    config = LlmConfig()
    config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = True
    config.quantization.qmode, config.quantization.group_size = "8da4w", 32
    config.quantization.embedding_quantize = "4,32"
    config.backend.xnnpack.enabled = config.backend.xnnpack.extended_ops = True
    config.export.max_context_length, config.export.max_seq_length = CONTEXT, CHUNK + 1
    with tempfile.TemporaryDirectory() as folder:
        config.base.params = str(Path(folder, "params.json"))
        Path(config.base.params).write_text(json.dumps(sizes))
        config.export.output_name = str(Path(folder, "model.pte"))
        return Path(export_llama(config)).read_bytes()


def ours(sizes: dict[str, int]) -> bytes:
    """Stock's time includes making its random weights, so this does too. Neither ties them."""
    config = LlamaConfig(
        vocab_size=sizes["vocab_size"],
        hidden_size=sizes["dim"],
        intermediate_size=sizes["hidden_dim"],
        num_hidden_layers=sizes["n_layers"],
        num_attention_heads=sizes["n_heads"],
        num_key_value_heads=sizes["n_kv_heads"],
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=False,
    )
    target = registry.make_target("xnnpack-8da4w")
    job = LanguageModel(LlamaForCausalLM(config), target, CONTEXT, CHUNK)
    return job.lower([1, 2, 3], verify=False).buffer


def _lowered(flow: Any) -> tuple[bytes, float, int]:
    flow(_TINY)
    return timed(lambda: flow(SIZES))


def _race(*programs: bytes) -> dict[str, list[float]]:
    """Milliseconds of CPU on one thread, with the whole cache filled first."""
    load_llm_kernels()
    portable_lib._unsafe_reset_threadpool(1)
    loaded = [Runtime.get().load_program(pte) for pte in programs]
    methods = [program.load_method("forward") for program in loaded]

    def calls(count: int, start: int) -> list[Any]:
        inputs = (torch.randint(SIZES["vocab_size"], (1, count)), torch.tensor([start]))
        return [functools.partial(method.execute, inputs) for method in methods]

    for call in (each for start in range(0, CONTEXT, CHUNK) for each in calls(CHUNK, start)):
        call()
    timing = functools.partial(medians, clock=time.process_time)
    figures = {f"token at {start:,}, ms": timing(calls(1, start)) for start in _POSITIONS}
    return figures | {f"prefill of {CHUNK}, ms": timing(calls(CHUNK, 0))}


def compare(out: Output) -> None:
    (theirs, *their_costs), (mine, *my_costs) = (in_fork(_lowered, flow) for flow in (stock, ours))
    row = {
        "export and lowering, s": f"{their_costs[0]:.2f} / {my_costs[0]:.2f}",
        "speed-up": f"{their_costs[0] / my_costs[0]:.1f}",
        "peak MiB": f"{their_costs[1] >> 20} / {my_costs[1] >> 20}",
        "file, KiB": f"{len(theirs) >> 10} / {len(mine) >> 10}",
    }
    for name, (a, b) in in_fork(_race, theirs, mine).items():
        row[name] = f"{a:.2f} / {b:.2f} ({b / a:.2f})"
    out.text("\nllm, on xnnpack-8da4w (stock / Lowerdeck)\n")
    out.text(f"| {' | '.join(row)} |\n|{'---|' * len(row)}\n| {' | '.join(row.values())} |")
    if not shutil.which(llama_cpp.PROGRAM):
        out.text(f"\nllama.cpp is left out, since {llama_cpp.PROGRAM} is not on the PATH")
        return
    size, times = llama_cpp.figures(SIZES, CONTEXT, CHUNK, _POSITIONS)
    cells = ["llama.cpp, Q4_0", "", "", f"{size >> 10}", *(f"{each:.2f}" for each in times)]
    out.text(f"| {' | '.join(cells)} |")
