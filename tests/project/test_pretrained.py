"""Pretrained models on real photographs and sentences. Their weights are downloaded."""

import shutil
import subprocess

import pytest
import torch
from torch.nn.functional import cosine_similarity

import lowerdeck
from examples import digits, pretrained
from lowerdeck.util.compare import snr_db

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("target", "least_db"),
    [
        ("xnnpack-fp32", 80),
        ("xnnpack-int8", 25),
        ("ethos-u55", 25),
        ("ethos-u85", 25),
        ("qnn-8a8w", 25),
        ("coreml-fp16", 35),
        ("cadence-int8", 15),
    ],
)
def test_resnet18_keeps_its_top_class(target, least_db):
    model, (photo,) = pretrained.resnet18()
    others = [(x,) for x in pretrained.photographs().values() if not torch.equal(x, photo)]
    lowered = lowerdeck.lower(model, (photo,), target, calibration=others)
    (actual,), expected = lowered.run(photo), model(photo)
    assert actual.argmax() == expected.argmax() and snr_db(actual, expected) >= least_db
    assert (len(lowered.report.partitions), lowered.report.fallbacks) == (1, [])


@pytest.mark.parametrize(
    ("target", "least_db", "most_partitions"),
    [
        ("xnnpack-fp32", 80, 3),
        ("xnnpack-dynamic-int8", 17, 3),
        ("qnn-16a8w", 17, 3),
        ("coreml-fp16", 35, 1),
    ],
)
def test_minilm_embeds_sentences_alike(target, least_db, most_partitions):
    model, example = pretrained.minilm()
    others = [pretrained.tokenized(sentence) for sentence in pretrained.SENTENCES[1:]]
    lowered = lowerdeck.lower(model, example, target, calibration=others)
    (actual,), expected = lowered.run(*example), model(*example)
    assert cosine_similarity(actual, expected) >= 0.99 and snr_db(actual, expected) >= least_db
    assert len(lowered.report.partitions) <= most_partitions


def test_distilgpt2_in_four_bits_takes_other_lengths():
    model, (ids,), shapes = pretrained.distilgpt2()
    lowered = lowerdeck.lower(model, (ids,), "xnnpack-8da4w", dynamic_shapes=shapes)
    assert lowered.verify(ids[:, :9])[0].outputs[0].snr_db > 20


def test_digits_lose_at_most_a_point():
    in_float, as_lowered = digits.accuracies("xnnpack-int8")
    assert in_float > 97 and as_lowered >= in_float - 1


@pytest.fixture
def recording(tmp_path):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng speaks the recording: scripts/install-toolchains speech")
    path, words = tmp_path / "speech.wav", "The weather is cold today, so please close the window."
    subprocess.run(["espeak-ng", "-s", "140", "-w", path, words], check=True)
    return path


def test_whisper_encodes_raw_samples(recording):
    from examples import speech

    lowered, actual, expected = speech.both_encodings(recording)
    assert snr_db(actual, expected) > 70 and not lowered.report.warnings


@pytest.mark.parametrize("name", ["openai/whisper-tiny", "google-t5/t5-small"])
def test_one_command_gives_an_encoder_decoders_answer(name, recording, cli, tmp_path):
    import transformers

    from examples.speech import RATE, read_samples

    if "whisper" in name:
        model, given = transformers.WhisperForConditionalGeneration, ("--audio", recording)
        processor = transformers.AutoProcessor.from_pretrained(name)
        inputs = processor(read_samples(recording).numpy(), sampling_rate=RATE, return_tensors="pt")
    else:
        model = transformers.T5ForConditionalGeneration
        given = "--prompt", "translate English to German: Please close the window."
        processor = transformers.AutoTokenizer.from_pretrained(name)
        inputs = processor(given[1], return_tensors="pt")
    tokens = model.from_pretrained(name).generate(**inputs, max_new_tokens=40)
    assert cli("llm", name, "-o", tmp_path / "m.pte")[0] == 0
    _, text, _ = cli("generate", tmp_path / "m.pte", *given)
    assert text.strip() == processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", ""),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "ForSequenceClassification"),
        ("google/vit-base-patch16-224", "ForImageClassification"),
        ("facebook/detr-resnet-50", "ForObjectDetection"),
        ("facebook/wav2vec2-base-960h", "ForCTC"),
    ],
)
def test_one_command_gives_the_librarys_result(name, kind, recording, cli, tmp_path):
    import skimage.data
    import transformers

    from examples.speech import RATE, read_samples

    model = getattr(transformers, f"AutoModel{kind}").from_pretrained(name)
    processor, main = transformers.AutoProcessor.from_pretrained(name), model.main_input_name
    if main == "input_ids":
        inputs = dict(processor(pretrained.SENTENCES[0], return_tensors="pt"))
        inputs = {k: v for k, v in inputs.items() if k != "token_type_ids" or not kind}
    elif main == "pixel_values":
        inputs = {main: processor(skimage.data.chelsea(), return_tensors="pt")[main]}
    else:
        samples = read_samples(recording).numpy()
        inputs = dict(processor(samples, sampling_rate=RATE, return_tensors="pt"))
    torch.save(inputs, tmp_path / "in.pt")
    assert cli("lower", f"hf:{name}", "-o", tmp_path / "m.pte")[0] == 0
    assert cli("run", tmp_path / "m.pte", tmp_path / "in.pt", "-o", tmp_path / "out.pt")[0] == 0
    with torch.no_grad():
        expected = model(**inputs)[0]
    expected = expected if kind else torch.nn.functional.normalize(expected.mean(1))
    assert snr_db(torch.load(tmp_path / "out.pt")[0], expected) > 60


def test_detector_finds_torchvisions_boxes():
    from examples import detector

    ssd, frames = detector.untrained_ssdlite(), detector.frames()
    lowered = lowerdeck.lower(detector.Detector(ssd).eval(), (frames[:1],), max_detections=20)
    lowered.verify()
    assert not lowered.report.warnings
    for frame in frames:
        (theirs,) = ssd([frame.permute(2, 0, 1) / 255])
        expected = [theirs[name][:20] for name in ("boxes", "scores", "labels")]
        torch.testing.assert_close(lowered.run(frame[None]), expected, rtol=1e-3, atol=1e-2)


@pytest.mark.defaults
def test_two_scores_from_tokens_raise_no_false_alarm():
    """So few values may lie further from float than the reference's by chance."""
    from benchmarks.real_data import SUBJECTS

    subject = SUBJECTS["distilbert"]()
    data, (tokens,) = subject.calibration, subject.unseen[0]
    lowered = lowerdeck.lower(
        subject.model, data[0], "xnnpack-int8", calibration=data, repair=False
    )
    assert snr_db(lowered.run(tokens)[0], subject.model(tokens)) > 20
