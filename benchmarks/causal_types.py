"""Lowers each of transformers' causal model types, made small, and holds it to PyTorch's scores.

python -m benchmarks.causal_types [TYPE]... [--target NAME] [--table FILE]
"""

import argparse
import collections
import contextlib
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.forking import ForkFailed, in_fork
from lowerdeck import LowerdeckError, registry
from lowerdeck.errors import first_line
from lowerdeck.llm.generation import Generator
from lowerdeck.llm.lowering import LanguageModel
from lowerdeck.pte import Pte
from lowerdeck.util.compare import snr_db

CHUNK, STEPS, CONTEXT, WINDOW = 4, 10, 32, 6
RIGHT, REFUSED, WRONG, FAULT, NOT_RUN = "right", "refused", "wrong", "internal error", "not run"
_MOST_PARAMETERS, _SECONDS = 20_000_000, 240
# Configs call the same size by many names.
_SIZES = {
    128: "vocab_size vocab_size_per_layer_input n_positions max_position_embeddings",
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim lru_width "
    "intermediate_size ffn_dim n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "dense_intermediate_size shared_intermediate_size intermediate_size_mlp attention_hidden_size "
    "input_embedding_size output_embedding_size hidden_dim block_ff_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "expert_ffn_hidden_size kv_lora_rank q_lora_rank o_lora_rank mamba_d_head mamba_head_dim "
    "index_n_heads",
    16: "head_dim global_head_dim swa_head_dim v_head_dim qk_head_dim kv_channels d_kv d_head "
    "linear_key_head_dim linear_value_head_dim index_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state "
    "chunk_size mamba_chunk_size index_topk",
    WINDOW: "sliding_window attention_chunk_size attention_window_size window_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_value_heads mamba_n_heads mamba_num_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    2: "attn_layer_period num_experts_per_token num_experts_per_tok moe_topk moe_k top_k_experts "
    "linear_num_key_heads",
    1: "attn_layer_offset n_shared_experts n_group topk_group n_groups mamba_n_groups "
    "first_k_dense_replace",
    0: "num_kv_shared_layers",
}
# Some configs have no default for these.
_UNSET = (
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
    "head_dim",
    "num_key_value_heads",
)


def small_model(kind: str) -> Any:
    torch.manual_seed(0)
    config = _shrunk(transformers.AutoConfig.for_model(kind))
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    return transformers.AutoModelForCausalLM.from_config(config).float().eval()


def _shrunk(config: Any) -> Any:
    fields, wanted = config.to_dict(), {k: n for n, names in _SIZES.items() for k in names.split()}
    layers = fields.get("num_hidden_layers")
    for name, value in fields.items():
        if isinstance(vars(config).get(name), transformers.PretrainedConfig):
            fields[name] = _shrunk(getattr(config, name)).to_dict()
        elif (name in wanted and type(value) is int) or (name in _UNSET and value is None):
            fields[name] = wanted[name]
        elif name.endswith("_token_id") and isinstance(value, int | list):
            fields[name] = 1
        elif isinstance(value, list) and len(value) == layers:
            kinds = [x for at, x in enumerate(value) if x not in value[:at]]
            is_hybrid = kinds == ["linear_attention"] and "num_key_value_heads" in fields
            fields[name] = ((kinds + ["full_attention"] * is_hybrid) * 4)[-4:]
    fields |= {"is_decoder": True} if "is_decoder" in fields else {}
    fields |= {"mamba_d_ssm": 128} if fields.get("mamba_d_ssm") else {}
    fields |= {"head_dim": 32} if "n_groups" in fields and "num_heads" in fields else {}
    fields |= {"head_dim": 8} if "qk_rope_head_dim" in fields and "head_dim" in fields else {}
    fields |= {"initializer_range": 0.1} if "initializer_range" in fields else {}
    fields |= {"attn_layer_indices": [1, 3]} if "attn_layer_indices" in fields else {}
    fields |= {"layer_types": ["conv", "full_attention"] * 2} if "conv_L_cache" in fields else {}
    fields.pop("per_layer_config", None)
    return type(config).from_dict(fields)


def judged(kind: str, target: str) -> tuple[str, str]:
    tokens = torch.randint(2, 100, (2 * CHUNK + STEPS,), generator=torch.Generator().manual_seed(0))
    try:
        model = small_model(kind)
        with torch.no_grad():
            expected, start = (
                model(input_ids=x[None], use_cache=False).logits[0] for x in (tokens, tokens[:8])
            )
        if not snr_db(start, expected[:8]) > 60:
            return NOT_RUN, "its scores depend on later tokens"
    except Exception as error:  # It is the library's own code, on sizes that we made up.
        return NOT_RUN, first_line(error)
    try:
        job = LanguageModel(model, registry.make_target(target), CONTEXT, CHUNK)
        lowered = job.lower(tokens.tolist(), min_snr_db=-float("inf"))
    except LowerdeckError as error:
        return REFUSED, str(error)
    program = Generator(Pte(lowered.buffer), lowered._load())
    program.feed([5, 6, 7], 0)  # Position 0 has to start afresh.
    found = [program.feed(tokens[: 2 * CHUNK].tolist(), 0)]
    found += [program.feed([int(tokens[at])], at) for at in range(2 * CHUNK, len(tokens))]
    ratio = snr_db(torch.stack(found), expected[2 * CHUNK - 1 :])
    return RIGHT if ratio > (60 if "fp32" in target else 10) else WRONG, f"{ratio:.0f} dB"


def _guarded(kind: str, target: str) -> tuple[str, str]:
    try:
        return judged(kind, target)
    except Exception as error:
        return FAULT, first_line(error)


def _table(results: dict[str, tuple[str, str]]) -> str:
    by_outcome = collections.defaultdict(list)
    for kind, (outcome, _) in results.items():
        by_outcome[outcome].append(f"`{kind}`")
    rows = (f"| {name} | {len(kinds)} | {', '.join(kinds)} |" for name, kinds in by_outcome.items())
    return (
        "# Causal model types\n\n"
        "Generated by `python -m benchmarks.causal_types`, with transformers "
        f"{transformers.__version__}. Each type is made small, with seeded weights, and lowered "
        "for `xnnpack-fp32`. It is right if the stock runtime gives PyTorch's scores to 60 dB, "
        f"over two chunks and {STEPS} steps that pass any sliding window. A type is not run if "
        "PyTorch itself fails at those sizes, or if it is not causal.\n\n"
        "| outcome | count | types |\n|---|---|---|\n" + "\n".join(rows) + "\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--target", default="xnnpack-fp32")
    parser.add_argument("--table", type=Path)
    given, results = parser.parse_args(), {}
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    judged("llama", "xnnpack-fp32")  # The forks then have every import.
    for kind in given.types:
        results[kind] = FAULT, "it crashed, or took too long"
        with contextlib.suppress(ForkFailed):
            results[kind] = in_fork(_guarded, kind, given.target, timeout=_SECONDS)
        print(kind, *results[kind], flush=True)
    if given.table:
        given.table.write_text(_table(results))
    raise SystemExit(any(outcome in (WRONG, FAULT) for outcome, _ in results.values()))


if __name__ == "__main__":
    main()
