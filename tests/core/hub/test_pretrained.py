"""`hf:` and `timm:` models, from folders of tiny models that the libraries themselves save."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import wavfile

from toolkit import assert_matches, target_or_skip

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.3}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "sat", "who", "on", "the", "mat"]
TEXT = "who sat on the mat"


def saved_bert(folder, kind="AutoModel"):
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=24, **SIZES)
    model = getattr(transformers, kind).from_config(config).eval()
    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(WORDS)})
    for each in (model, tokenizer):
        each.save_pretrained(folder / "model")
    (folder / "lines.txt").write_text(
        "a cat sat\r\n\r\nwho sat\tthe cat\r\n" + "mat " * 99, "utf-8-sig"
    )
    return model, dict(tokenizer(TEXT, return_tensors="pt"))


def lowered_and_run(cli, folder, inputs, *flags, library="hf"):
    pte = folder / "m.pte"
    status, report, error = cli("lower", f"{library}:{folder}/model", "-o", pte, "--json", *flags)
    assert status == 0, error
    torch.save(inputs, folder / "in.pt")
    status, _, error = cli("run", pte, folder / "in.pt", "-o", folder / "out.pt")
    assert status == 0, error
    return json.loads(report), torch.load(folder / "out.pt")


@pytest.mark.parametrize("kind", ["SequenceClassification", "MaskedLM", "QuestionAnswering"])
def test_text_task_comes_from_the_checkpoint(kind, cli, tmp_path):
    model, inputs = saved_bert(tmp_path, f"AutoModelFor{kind}")
    report, found = lowered_and_run(cli, tmp_path, inputs, "--test-data", tmp_path / "lines.txt")
    assert_matches(found, list(model(**inputs).values()), 80)
    assert report["evaluation"]["calls"] == 3


def test_embeddings_are_pooled_as_the_checkpoint_says(cli, tmp_path):
    model, inputs = saved_bert(tmp_path, "AutoModelForMaskedLM")  # It has no pooler.
    kinds = {"": "Transformer", "1": "Pooling", "2": "Normalize"}
    modules = [{"path": k, "type": f"sentence_transformers.models.{v}"} for k, v in kinds.items()]
    (tmp_path / "model/modules.json").write_text(json.dumps(modules))
    (tmp_path / "model/1").mkdir()
    modes = {"pooling_mode_max_tokens": True, "pooling_mode_lasttoken": True}
    (tmp_path / "model/1/config.json").write_text(json.dumps(modes))
    states = model.bert(**inputs).last_hidden_state
    padded = {name: torch.nn.functional.pad(x, (0, 9)) for name, x in inputs.items()}
    flags = "--buckets", "tokens=4,16", "--test-data", tmp_path / "lines.txt"
    _, (found,) = lowered_and_run(cli, tmp_path, padded, *flags)
    expected = torch.cat([states.amax(1), states[:, -1]], 1)
    assert_matches(found, expected / expected.norm(), 80)


def test_target_with_fixed_shapes_gets_padded_lines(cli, tmp_path):
    saved_bert(tmp_path, "AutoModelForTokenClassification")
    flags = "-t", target_or_skip("tosa-fp32"), "--test-data", tmp_path / "lines.txt", "--json"
    status, report, error = cli("lower", f"hf:{tmp_path}/model", *flags)
    assert status == 0 and json.loads(report)["evaluation"]["snr_db"] > 80, error


def picture(folder):
    made = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 50, 3), dtype=np.uint8))
    made.save(folder / "picture.png")
    return made


def test_pictures_go_through_the_processor(cli, tmp_path):
    config = transformers.ViTConfig(image_size=16, patch_size=8, **SIZES)
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    for each in (model, processor):
        each.save_pretrained(tmp_path / "model")
    inputs = dict(processor(picture(tmp_path), return_tensors="pt"))
    flags = "-t", "xnnpack-int8", "--calibration", tmp_path / "picture.png"
    assert_matches(lowered_and_run(cli, tmp_path, inputs, *flags)[1][0], model(**inputs).logits, 15)
    (tmp_path / "lines.txt").write_text("a cat")
    status, _, error = cli("lower", f"hf:{tmp_path}/model", "--test-data", tmp_path / "lines.txt")
    assert status == 2 and "takes a picture, not text" in error


def test_timm_model_from_its_folder(cli, tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet").eval()
    timm.models._hub.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x, flags = transform(picture(tmp_path))[None], ("--test-data", tmp_path / "picture.png")
    assert_matches(lowered_and_run(cli, tmp_path, x, *flags, library="timm")[1][0], model(x), 80)


def test_sound_is_resampled_and_may_have_any_length(cli, tmp_path):
    front = {"conv_dim": (8, 8), "conv_stride": (20, 16), "conv_kernel": (20, 20)}
    config = transformers.Wav2Vec2Config(num_conv_pos_embeddings=4, **front, **SIZES)
    model = transformers.Wav2Vec2ForCTC(config).eval()
    weights = {k: v for k, v in model.state_dict().items() if "masked_spec_embed" not in k}
    model.save_pretrained(tmp_path / "model", state_dict=weights)  # Only training reads that one.
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / "model")
    wavfile.write(tmp_path / "a.wav", 44100, torch.randn(30000, 2).numpy() / 9)
    x = torch.randn(1, 5000)
    _, (found,) = lowered_and_run(cli, tmp_path, x, "--test-data", tmp_path / "a.wav")
    assert_matches(found, model(x).logits, 70)


@pytest.mark.parametrize(
    ("change", "flags", "told"),
    [
        ({}, ["--task", "text-classification"], "lacks weights that BertForSequenceClassification"),
        ({}, ["--task", "painting"], "--task must be one of"),
        ({"architectures": ["BertLMHeadModel"]}, [], "use `lowerdeck llm`"),
        ({"architectures": None}, [], "give --task"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, [], "never run"),
    ],
)
def test_what_cannot_be_loaded_says_what_to_do(change, flags, told, cli, tmp_path):
    saved_bert(tmp_path)
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    (tmp_path / "model/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    status, _, error = cli("lower", f"hf:{tmp_path}/model", *flags)
    assert status == 2 and told in " ".join(error.split()) and not (tmp_path / "ran").exists()


def test_build_follows_a_checkpoints_files(cli, tmp_path):
    saved_bert(tmp_path)
    (tmp_path / "lowerdeck.toml").write_text('[jobs.a]\nmodel = "hf:model"\noutput = "a.pte"\n')
    words = "build", "-c", tmp_path / "lowerdeck.toml"
    assert cli(*words)[0] == 0 and "up to date" in cli(*words)[1]
    saved_bert(tmp_path)
    status, out, _ = cli(*words)
    assert status == 0 and "up to date" not in out
