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


def test_whisper_shares_a_cache_between_encoder_and_decoder(recording):
    from examples import transcribe

    (ours, _), (theirs, _) = transcribe.both_transcripts(recording).values()
    assert ours == theirs and "window" in ours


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
