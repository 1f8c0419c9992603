"""llama.cpp's figures for a Llama of given sizes, with random weights that are all in Q4_0."""

import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import numpy as np

PROGRAM = "llama-bench"
_ROUNDS = 50


def _shapes(sizes: dict[str, int]) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, hidden = sizes["dim"], sizes["hidden_dim"]
    keys = width // sizes["n_heads"] * sizes["n_kv_heads"]
    yield from ((name, (sizes["vocab_size"], width)) for name in ("token_embd", "output"))
    yield "output_norm", (width,)
    rows = {"attn_q": width, "attn_k": keys, "attn_v": keys, "attn_output": width}
    rows |= {"ffn_gate": hidden, "ffn_up": hidden}
    for layer in range(sizes["n_layers"]):
        yield from ((f"blk.{layer}.{name}", (count, width)) for name, count in rows.items())
        yield from ((f"blk.{layer}.{name}", (width,)) for name in ("attn_norm", "ffn_norm"))
        yield f"blk.{layer}.ffn_down", (width, hidden)


def _write(path: Path, sizes: dict[str, int], context: int) -> None:
    file, dice = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    file.add_context_length(context)
    file.add_embedding_length(sizes["dim"])
    file.add_feed_forward_length(sizes["hidden_dim"])
    file.add_block_count(sizes["n_layers"])
    file.add_head_count(sizes["n_heads"])
    file.add_head_count_kv(sizes["n_kv_heads"])
    file.add_layer_norm_rms_eps(1e-6)
    file.add_vocab_size(sizes["vocab_size"])
    file.add_tokenizer_model("none")
    for name, shape in _shapes(sizes):
        kind = gguf.GGMLQuantizationType["Q4_0" if len(shape) == 2 else "F32"]
        data = gguf.quantize(dice.standard_normal(shape, np.float32) / 50, kind)
        file.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def _medians(path: Path, *flags: str) -> list[float]:
    words = [PROGRAM, "-m", str(path), "-t", "1", "-r", str(_ROUNDS), "-o", "json", *flags]
    tests = json.loads(subprocess.run(words, check=True, capture_output=True).stdout)
    return [statistics.median(test["samples_ns"]) / 1e6 for test in tests]


def figures(
    sizes: dict[str, int], context: int, chunk: int, positions: Sequence[int]
) -> tuple[int, list[float]]:
    """The file's bytes, and milliseconds for a token at each position and then for a chunk."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        _write(path, sizes, context)
        tokens = _medians(path, "-p", "0", "-n", "1", "-d", ",".join(map(str, positions)))
        return path.stat().st_size, tokens + _medians(path, "-p", str(chunk), "-n", "0")
