"""Accuracy of trained models on real data: `python -m benchmarks.quality [--recover]`."""

import argparse
import warnings

import torch
from torch.nn.functional import cosine_similarity

import lowerdeck
from benchmarks import stock_xnnpack
from examples import digits, pretrained
from lowerdeck.util.compare import snr_db

_FOR_RESNET = ("xnnpack-fp32", "ethos-u55", "qnn-8a8w", "coreml-fp16", "cadence-int8")
_FOR_MINILM = ("xnnpack-fp32", "xnnpack-dynamic-int8", "qnn-16a8w", "coreml-fp16")


def _placement(lowered: lowerdeck.Lowered) -> str:
    return f"{len(lowered.report.partitions)} partitions, {len(lowered.report.fallbacks)} host ops"


def _resnet(recover: bool | None) -> None:
    """Tests on one photograph, and calibrates on the others."""
    model, (photo,) = pretrained.resnet18()
    others = [(x,) for x in pretrained.photographs().values() if not torch.equal(x, photo)]
    for target in _FOR_RESNET:
        lowered = lowerdeck.lower(model, (photo,), target, calibration=others, recover=recover)
        (actual,), expected = lowered.run(photo), model(photo)
        top = "the same" if actual.argmax() == expected.argmax() else "another"
        ratio = snr_db(actual, expected)
        print(f"resnet18 {target}: {ratio:.1f} dB, {top} top class, {_placement(lowered)}")


def _resnet_beside_stock() -> None:
    """Calibrates on half of the photographs and tests on the others, and then the reverse."""
    model, example = pretrained.resnet18()
    program, photos = torch.export.export(model, example), list(pretrained.photographs().items())
    for seen, unseen in ((photos[::2], photos[1::2]), (photos[1::2], photos[::2])):
        batches = [(photo,) for _, photo in seen]
        stock = stock_xnnpack.lower("xnnpack-int8", program, batches)
        ours = lowerdeck.lower(program, target="xnnpack-int8", calibration=batches)
        for name, photo in unseen:
            theirs, mine = (snr_db(each.run(photo)[0], model(photo)) for each in (stock, ours))
            print(f"resnet18 xnnpack-int8 on {name}: stock {theirs:.1f} dB, ours {mine:.1f} dB")


def _minilm(recover: bool | None) -> None:
    """Tests on one sentence, and calibrates on the others."""
    model, example = pretrained.minilm()
    others = [pretrained.tokenized(sentence) for sentence in pretrained.SENTENCES[1:]]
    for target in _FOR_MINILM:
        lowered = lowerdeck.lower(model, example, target, calibration=others, recover=recover)
        (actual,), expected = lowered.run(*example), model(*example)
        ratio, cosine = snr_db(actual, expected), cosine_similarity(actual, expected).item()
        print(f"minilm {target}: {ratio:.1f} dB, cosine {cosine:.4f}, {_placement(lowered)}")


def _distilgpt2() -> None:
    model, (ids,), shapes = pretrained.distilgpt2()
    lowered = lowerdeck.lower(model, (ids,), "xnnpack-8da4w", dynamic_shapes=shapes)
    (check,) = lowered.verify()
    same = (lowered.run(ids)[0].argmax(-1) == model(ids).argmax(-1)).float()
    print(
        f"distilgpt2 xnnpack-8da4w: {check.outputs[0].snr_db:.1f} dB, the same next token at "
        f"{int(same.sum())} of {same.numel()} positions, {len(lowered.buffer) >> 20} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recover", action="store_true", help="for the models that have data")
    recover = parser.parse_args().recover or None
    warnings.simplefilter("ignore")
    for target in ("xnnpack-int8", "cadence-int8"):
        in_float, as_lowered = digits.accuracies(target, recover=recover)
        print(f"digits {target}: {as_lowered:.1f}%, and {in_float:.1f}% in PyTorch")
    with torch.no_grad():
        _resnet(recover)
        _minilm(recover)
        if not recover:
            _resnet_beside_stock()
            _distilgpt2()


if __name__ == "__main__":
    main()
