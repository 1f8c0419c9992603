"""`lowerdeck llm` and `lowerdeck generate`, on tiny models of the library's own classes."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.export import Dim

import lowerdeck
from lowerdeck import registry
from lowerdeck.errors import InputError
from lowerdeck.pte import Pte
from toolkit import assert_matches, target_or_skip

transformers = pytest.importorskip("transformers")

from benchmarks import causal_types  # noqa: E402
from lowerdeck.hub.checkpoints import load_language_model  # noqa: E402
from lowerdeck.llm import stock_tokenizer, tokenizer_folder  # noqa: E402
from lowerdeck.llm.generation import Generator, Sampling  # noqa: E402
from lowerdeck.llm.lowering import LanguageModel  # noqa: E402

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.3}
FAMILIES = {
    "llama": SIZES | {"tie_word_embeddings": True},
    "mistral": SIZES | {"sliding_window": 6},
    "qwen3": SIZES,
    "gemma3_text": SIZES
    | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"vocab_size": 96, "n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.3},
}
PROMPT = [5, 17, 40, 8, 61, 33, 90, 12, 7, 54, 21]


def tiny(family="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def greedy(model, prompt, count):
    """Without any cache."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def generator(model, target, cache="float", **options):
    job = LanguageModel(model, registry.make_target(target_or_skip(target)), 24, 4, **options)
    lowered = job.lower(PROMPT, cache=cache)
    return lowered, Generator(Pte(lowered.buffer), lowered._load())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_generates_pytorchs_tokens(family):
    model = tiny(family)
    model.generation_config.eos_token_id = None
    lowered, made = generator(model, "xnnpack-fp32")
    assert list(made.after(PROMPT, 99)) == greedy(model, PROMPT, 24 - len(PROMPT))
    assert "llama::custom_sdpa.out" in lowered.report.kernels
    # Only a window needs its mask to be computed.
    assert ("aten::where.self_out" in lowered.report.kernels) == (
        "sliding_window" in FAMILIES[family]
    )
    assert "aten::copy_" not in lowered.report.kernels and not lowered.report.warnings


@pytest.mark.parametrize("kind", ["lfm2", "mixtral", "opt", "falcon_mamba", "inkling2_text"])
def test_any_state_gives_pytorchs_scores(kind):
    """Falcon Mamba takes a second piece of several tokens for a new text."""
    outcome, detail = causal_types.judged(kind, "xnnpack-fp32")
    assert outcome == causal_types.RIGHT, detail


@pytest.mark.parametrize("target", ["coreml-fp16", "qnn-fp16"])
def test_one_forward_takes_any_prompt_on_an_accelerator(target):
    model = tiny()
    lowered, made = generator(model, target)
    assert {each.name.partition("[")[0] for each in lowered.report.methods} == {"forward"}
    for length in (11, 1, 4, 24):
        tokens = (PROMPT * 3)[:length]
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0, -1]
        assert_matches(made.feed(tokens, 0), expected, 25)


def test_int8_cache_is_smaller_and_close():
    (plain, exact), (small, close) = (
        generator(tiny(), "xnnpack-fp32", x) for x in ("float", "int8")
    )
    assert "llama::custom_quantized_sdpa.out" in small.report.kernels
    assert sum(small.report.arena_bytes) < sum(plain.report.arena_bytes)
    assert_matches(close.feed(PROMPT, 0), exact.feed(PROMPT, 0), 20)


def test_attention_spelled_as_products_is_fused():
    model = tiny()
    model.set_attn_implementation("eager")
    lowered, made = generator(model, "xnnpack-fp32")
    assert "llama::custom_sdpa.out" in lowered.report.kernels
    assert list(made.after(PROMPT, 3)) == greedy(model, PROMPT, 3)


def test_first_token_is_put_before_a_text_that_lacks_it():
    model = tiny()
    _, made = generator(model, "xnnpack-fp32", first_token=1)
    expected = model(torch.tensor([[1, *PROMPT]]), use_cache=False).logits[0]
    for text in (PROMPT, [1, *PROMPT]):
        assert_matches(made.feed(text[:-1], 0), expected[-2], 80)
        assert_matches(made.feed(text[-1:], len(text) - 1), expected[-1], 80)


def test_a_text_that_goes_on_is_not_fed_again(monkeypatch):
    model = tiny()
    _, made = generator(model, "xnnpack-fp32")
    longer, starts, feed = [*PROMPT, *made.after(PROMPT, 3), 9, 9], [], made.feed
    monkeypatch.setattr(made, "feed", lambda x, start: starts.append(start) or feed(x, start))
    assert list(made.after(longer, 2)) == greedy(model, longer, 2)
    assert list(made.after(PROMPT[1:], 1)) == greedy(model, PROMPT[1:], 1)
    assert starts == [13, 16, 0]


def test_sampling_follows_the_library():
    model = tiny()
    _, made = generator(model, "xnnpack-fp32")
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=9, repetition_penalty=9.0)
    found = list(made.after(PROMPT, 9, Sampling(repetition_penalty=9.0)))
    assert found == expected[0, len(PROMPT) :].tolist() != greedy(model, PROMPT, 9)
    for narrow in (Sampling(5.0, top_k=1), Sampling(5.0, top_p=1e-6)):
        assert list(made.after(PROMPT, 4, narrow)) == greedy(model, PROMPT, 4)
    assert list(made.after(PROMPT, 4, Sampling(5.0))) != greedy(model, PROMPT, 4)
    own = transformers.GenerationConfig(do_sample=True, temperature=0.3, top_k=7)
    assert Sampling.of(own, True, top_k=2, top_p=None) == Sampling(0.3, 2)
    assert Sampling.of(own, False) == Sampling()


def test_a_program_for_the_plain_runtime():
    model = tiny()
    lowered, made = generator(model, "xnnpack-fp32", cache_kernels=False)
    assert not any(name.startswith("llama::") for name in lowered.report.kernels)
    assert list(made.after(PROMPT, 5)) == greedy(model, PROMPT, 5)
    with pytest.raises(InputError, match="the prompt has 24 tokens"):
        next(made.after([3] * 24, 1))


def test_recovery_and_repair_take_a_model_with_a_cache():
    job = LanguageModel(tiny(), registry.make_target("xnnpack-8da4w"), 24, 4)
    text = torch.randint(96, (200,), generator=torch.Generator().manual_seed(0)).tolist()
    plain, better = job.lower(text), job.lower(text, recover=True, repair=True)
    before, after = (x.verify()[0].outputs[0] for x in (plain, better))
    assert after.snr_db > before.snr_db and not better.report.repairs


def test_generation_stops_at_an_end_token():
    model = tiny()
    expected = greedy(model, PROMPT, 6)
    model.generation_config.eos_token_id = [95, expected[4]]
    _, made = generator(model, "xnnpack-fp32")
    assert list(made.after(PROMPT, 9)) == expected[: expected.index(expected[4])]


@pytest.mark.parametrize("runner", [None, "llm"])
def test_the_librarys_own_cache_wrapper(runner):
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model, length = tiny(), Dim("length", min=1, max=12)
    model.generation_config.cache_implementation = "static"
    wrapper = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=24)
    tokens = torch.tensor([PROMPT])
    given = {"input_ids": tokens[:, :8], "cache_position": torch.arange(8)}
    shapes = {"input_ids": {1: length}, "cache_position": {0: length}}
    lowered = lowerdeck.lower(wrapper, example_kwargs=given, dynamic_shapes=shapes, runner=runner)
    lowered.verify()
    lowered.run(**given)
    step = lowered.run(input_ids=tokens[:, 8:9], cache_position=torch.tensor([8]))
    assert_matches(step, model(tokens[:, :9], use_cache=False).logits[:, 8:], 80)
    assert ("llama::update_cache.out" in lowered.report.kernels) == bool(runner)
    assert not wrapper.key_cache_0.any()


def test_what_cannot_be_lowered_is_named():
    target = registry.make_target("xnnpack-fp32")
    with pytest.raises(InputError, match="from 5 to 1,024 tokens"):
        LanguageModel(tiny("gpt2"), target, 4096)
    encoder = transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(dim=12, n_layers=1))
    with pytest.raises(InputError, match="DistilBertForMaskedLM keeps no state"):
        LanguageModel(encoder, target, 24).lower(PROMPT)


def rewritten(name, change):
    def damage(folder):
        load, save = (load_file, save_file) if name == WEIGHTS else (read_json, write_json)
        content = load(folder / name)
        change(content)
        save(content, folder / name)

    return damage


def read_json(path):
    return json.loads(path.read_text())


def write_json(content, path):
    path.write_text(json.dumps(content))


def cut_short(folder, as_pickle=False):
    path = folder / WEIGHTS
    if as_pickle:
        torch.save(load_file(path), path := folder / "pytorch_model.bin")
        (folder / WEIGHTS).unlink()
    path.write_bytes(path.read_bytes()[:-1000])


WEIGHTS, CONFIG = "model.safetensors", "config.json"
GPTQ = {"quant_method": "gptq", "bits": 4}


@pytest.mark.parametrize(
    ("damage", "told"),
    [
        (rewritten(WEIGHTS, lambda x: x.pop("lm_head.weight")), "lacks .*: lm_head.weight$"),
        (rewritten(WEIGHTS, lambda x: x.pop("model.norm.weight")), "lacks .*: model.norm.weight$"),
        (rewritten(CONFIG, lambda x: x.update(vocab_size=9)), r"lm_head.weight is \[96, 32\], not"),
        (
            rewritten(
                WEIGHTS, lambda x: x.update({"model.layers.0.mlp.up_proj.bias": torch.ones(64)})
            ),
            "no place for: model.layers.0.mlp.up_proj.bias$",
        ),
        (rewritten(CONFIG, lambda x: x.update(quantization_config=GPTQ)), "quantized with gptq"),
        (rewritten(CONFIG, lambda x: x.update(hidden_size="wide")), "hidden_size"),
        (cut_short, "model.safetensors is truncated"),
        (lambda folder: cut_short(folder, True), "pytorch_model.bin is truncated"),
    ],
)
def test_checkpoint_that_is_not_the_whole_model_is_refused(tmp_path, damage, told):
    tiny("qwen3").save_pretrained(tmp_path)
    damage(tmp_path)
    with pytest.raises(InputError, match=told):
        load_language_model(str(tmp_path))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_checkpoint_with_tied_weights_needs_no_head(tmp_path, family):
    (model := tiny(family)).base_model.save_pretrained(tmp_path)
    assert torch.equal(load_language_model(str(tmp_path)).lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize("by_release", [False, True])
def test_tokenizer_replaces_only_its_own_files(tmp_path, by_release):
    import tokenizers

    def tokenizer(word, **options):
        words = tokenizers.Tokenizer(tokenizers.models.BPE({word: 0}, []))
        return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options)

    def saver(words, folder):
        return tokenizer_folder.saver(tokenizer_folder.files_of(words), folder)

    folder, first = tmp_path / "m.tokenizer", tokenizer("a", chat_template="old")
    first.save_pretrained(folder) if by_release else saver(first, folder)()
    (tmp_path / "m.pte").touch()
    saver(tokenizer("b"), folder)()
    saved = tokenizer_folder.load_tokenizer(str(folder))
    assert saved.get_vocab() == {"b": 0} and not saved.chat_template
    (folder / "tokenizer.json").write_text("edited")
    with pytest.raises(InputError, match=r"tokenizer\.json \(edited"):
        saver(first, folder)


@pytest.mark.parametrize("kind", ["metaspace", "nfc"])
def test_stock_runner_gets_a_tokenizer_with_the_same_tokens(kind, tmp_path):
    from pytorch_tokenizers import CppHFTokenizer
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

    words, text = Tokenizer(models.BPE()), "Zoë's café is naïve, and the owner paid"
    if kind == "metaspace":
        words.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        words.decoder = decoders.Metaspace(prepend_scheme="first")
    else:
        words.normalizer, words.decoder = normalizers.NFC(), decoders.ByteLevel()
        words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.train_from_iterator(
        [text, *stock_tokenizer._SAMPLES], trainers.BpeTrainer(vocab_size=150)
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    saved, problem = stock_tokenizer.for_stock_runner(tokenizer, words.to_str().encode())
    (tmp_path / "tokenizer.json").write_bytes(saved)
    (theirs := CppHFTokenizer()).load(str(tmp_path / "tokenizer.json"))
    assert problem is None and theirs.encode(text, 0, 0) == tokenizer.encode(text)


def command(*words):
    words = [sys.executable, "-m", "lowerdeck", *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True)


def text_runner(pte, prompt, count):
    """The text from the wheel's own runner, in a process that has never seen Lowerdeck."""
    paths = str(pte), str(pte.with_suffix(".tokenizer") / "tokenizer.json")
    script = f"""
import executorch.extension.pybindings.portable_lib, executorch.kernels.quantized
import executorch.extension.llm.custom_ops.custom_ops
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
runner, pieces = TextLLMRunner(*{paths!r}), []
config = GenerationConfig(echo=False, max_new_tokens={count}, temperature=0.0)
runner.generate({prompt!r}, config, pieces.append)
open({str(pte.with_suffix(".txt"))!r}, "w").write("".join(pieces))
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    return pte.with_suffix(".txt").read_text()


def test_from_a_folder_to_text(tmp_path):
    import tokenizers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())[:94] + ["Ġ", "<end>"]  # noqa: RUF005
    words = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(letters)}, []))
    words.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = tokenizers.decoders.ByteLevel()
    tokenizer, model = transformers.PreTrainedTokenizerFast(tokenizer_object=words), tiny()
    model.generation_config.eos_token_id = 95
    for each in (tokenizer, model):
        each.save_pretrained(tmp_path / "model")
    pte, prompt = tmp_path / "model.pte", "A short one"
    done = command("llm", tmp_path / "model", "--max-context", 32, "-o", pte)
    assert done.returncode == 0, done.stderr
    expected = tokenizer.decode(greedy(model, tokenizer.encode(prompt), 8))
    done = command("generate", pte, "--prompt", prompt, "--max-tokens", 8)
    assert done.stdout == expected + "\n" and "tokens per second" in done.stderr
    assert text_runner(pte, prompt, 8) == expected
    assert text_runner(pte, prompt, 99).startswith(expected)  # It fills the context.


def test_encoder_decoder_gives_the_librarys_answer():
    sizes = {
        "vocab_size": 96,
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
    }
    config = transformers.T5Config(decoder_start_token_id=0, initializer_factor=3.0, **sizes)
    model, source = transformers.T5ForConditionalGeneration(config).eval(), torch.tensor([PROMPT])
    _, made = generator(model, "xnnpack-fp32", sources=[source])
    for each in (source[:, :3], source):
        made.encode(each)
        expected = model(input_ids=each, decoder_input_ids=torch.tensor([[0, 7, 9]])).logits[0]
        assert_matches(made.feed([0, 7], 0), expected[1], 70)
        assert_matches(made.feed([9], 2), expected[2], 70)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_pretrained_text_through_executorchs_runner(name, tmp_path):
    pte, prompt = tmp_path / "model.pte", "The history of the bicycle begins in"
    done = command("llm", name, "--max-context", 256, "-o", pte)
    assert done.returncode == 0, done.stderr
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        expected = tokenizer.decode(greedy(model, tokenizer.encode(prompt), 64))
    assert text_runner(pte, prompt, 64) == expected


@pytest.mark.slow
@pytest.mark.parametrize("by_torchao", [False, True])
def test_pretrained_in_bf16(by_torchao):
    from torchao import quantization as ao

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")
    if by_torchao:
        ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)))
    text = transformers.AutoTokenizer.from_pretrained(name).encode("The bicycle was invented in")
    given = {"input_ids": torch.tensor([text]), "use_cache": False}
    lowered = lowerdeck.lower(model, target="xnnpack-8da4w", example_kwargs=given)
    lowered.verify()
    layers = sum(isinstance(each, torch.nn.Linear) for each in model.modules())
    assert (
        sum(each.ops.get("aten.linear.default", 0) for each in lowered.report.partitions) == layers
    )
    assert not lowered.report.substitutions and lowered.run(**given)[0].dtype == torch.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("target", ["qnn-16a4w", "coreml-fp16"])
def test_two_pretrained_layers_are_one_partition(target, cli, tmp_path):
    name, folder = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "cut"
    transformers.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=2).save_pretrained(
        folder
    )
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    pte, flags = tmp_path / "cut.pte", ["--max-context", 64, "--chunk", 8, "--json"]
    status, report, error = cli("llm", folder, "-t", target_or_skip(target), "-o", pte, *flags)
    assert status == 0, error
    report = json.loads(report)
    assert len(report["partitions"]) == len(report["verification"]) == 1
    prompt = "The history of the bicycle begins in the early years of the"
    status, text, error = cli("generate", pte, "--prompt", prompt, "--max-tokens", 2)
    assert status == 0 and text.strip(), error
