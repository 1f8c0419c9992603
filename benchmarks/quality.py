"""Accuracy of pretrained models on XNNPACK: `python -m benchmarks.quality`."""

import warnings

import torch
from examples import digits, pretrained
from torch.nn.functional import cosine_similarity

import lowerdeck
from benchmarks import stock_xnnpack
from lowerdeck.compare import snr_db


def _float_match(name: str) -> None:
    lowered = lowerdeck.lower(*getattr(pretrained, name)(), "xnnpack-fp32")
    (check,), report = lowered.verify(), lowered.report
    counts = f"{len(report.partitions)} partitions, {len(report.fallbacks)} host ops"
    print(f"{name} fp32: {check.outputs[0].snr_db:.1f} dB, {counts}")


def _resnet_int8() -> None:
    """Calibrates on half of the photographs and tests on the others, and then the reverse."""
    model, example = pretrained.resnet18()
    program, photos = torch.export.export(model, example), list(pretrained.photographs().items())
    for seen, unseen in ((photos[::2], photos[1::2]), (photos[1::2], photos[::2])):
        batches = [(photo,) for _, photo in seen]
        stock = stock_xnnpack.lower("xnnpack-int8", program, batches)
        ours = lowerdeck.lower(program, target="xnnpack-int8", calibration=batches)
        for name, photo in unseen:
            theirs, mine = (snr_db(each.run(photo)[0], model(photo)) for each in (stock, ours))
            print(f"resnet18 int8 on {name}: stock {theirs:.1f} dB, Lowerdeck {mine:.1f} dB")


def _minilm_dynamic() -> None:
    model, example = pretrained.minilm()
    lowered = lowerdeck.lower(model, example, "xnnpack-dynamic-int8")
    sentences = map(pretrained.tokenized, pretrained.SENTENCES)
    worst = min(cosine_similarity(lowered.run(*x)[0], model(*x)).item() for x in sentences)
    print(f"minilm dynamic-int8: lowest cosine {worst:.4f}")


def _distilgpt2() -> None:
    model, (ids,), shapes = pretrained.distilgpt2()
    lowered = lowerdeck.lower(model, (ids,), "xnnpack-8da4w", dynamic_shapes=shapes)
    (check,) = lowered.verify()
    same = (lowered.run(ids)[0].argmax(-1) == model(ids).argmax(-1)).float()
    print(
        f"distilgpt2 8da4w: {check.outputs[0].snr_db:.1f} dB, the same next token at "
        f"{int(same.sum())} of {same.numel()} positions, {len(lowered.buffer) >> 20} MiB"
    )


def main() -> None:
    warnings.simplefilter("ignore")
    print("digits: {:.1f}% in PyTorch, {:.1f}% in int8".format(*digits.accuracies("xnnpack-int8")))
    with torch.no_grad():
        _float_match("resnet18")
        _float_match("minilm")
        _resnet_int8()
        _minilm_dynamic()
        _distilgpt2()


if __name__ == "__main__":
    main()
