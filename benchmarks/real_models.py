"""Lowers and verifies well-known models on each backend: `python -m benchmarks.real_models`."""

import argparse
import functools
import sys
import time
import warnings
from typing import Any

import torch
import torchvision
from torch import nn
from torch.export import ExportedProgram

import lowerdeck
from benchmarks.forking import ForkFailed, in_fork
from benchmarks.measure import warm_up
from benchmarks.models import with_statistics
from examples import pretrained
from lowerdeck.cli.session import session
from lowerdeck.util import progress

TARGETS = ("xnnpack-fp32", "ethos-u85", "qnn-16a8w", "coreml-fp16", "cadence-int8")
# The smallest of each family. Images are small where the model allows, to spare the emulators.
_CLASSIFIERS = {
    **dict.fromkeys(["alexnet", "convnext_tiny", "densenet121", "efficientnet_b0"], 64),
    **dict.fromkeys(["efficientnet_v2_s", "googlenet", "mnasnet0_5", "mobilenet_v3_large"], 64),
    **dict.fromkeys(["regnet_y_400mf", "resnet50", "resnext50_32x4d", "shufflenet_v2_x0_5"], 64),
    **dict.fromkeys(["squeezenet1_1", "swin_t", "swin_v2_t", "vgg11_bn"], 64),
    **{"inception_v3": 96, "maxvit_t": 224, "vit_b_16": 224},
}


def _classifier(name: str) -> tuple[nn.Module, Any]:
    shape = (3, _CLASSIFIERS[name], _CLASSIFIERS[name])
    has_side_heads = name in ("googlenet", "inception_v3")
    options = {"aux_logits": False, "init_weights": False} if has_side_heads else {}
    model = torchvision.models.get_model(name, **options)
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and not layer.weight.any():
            layer.reset_parameters()  # A head of zeros would make any comparison pass.
        if isinstance(layer, nn.BatchNorm2d):
            # Centred on their ReLUs, untrained layers amplify any rounding as trained ones do not.
            nn.init.ones_(layer.bias)
    return with_statistics(model, shape), (torch.randn(1, *shape),)


def _whisper_tiny_encoder() -> tuple[nn.Module, Any]:
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    # The default configuration is Whisper-tiny's.
    return WhisperEncoder(WhisperConfig()).eval(), (torch.randn(1, 80, 3000),)


MODELS = {
    **{name: functools.partial(_classifier, name) for name in _CLASSIFIERS},
    "whisper_tiny_encoder": _whisper_tiny_encoder,
    "distilgpt2": lambda: pretrained.distilgpt2()[:2],
}


def _attempt(program: ExportedProgram, target: str) -> str:
    start, inputs = time.perf_counter(), program.example_inputs[0]
    try:
        lowered = lowerdeck.lower(program, target=target, calibration=[inputs], verify=False)
        seconds = time.perf_counter() - start
        ratio = lowered.verify()[0].outputs[0].snr_db
    except lowerdeck.UnsupportedError as error:
        return f"refused: {error}"
    except lowerdeck.LowerdeckError as error:
        return f"FAILED: {error}"
    counts = f"{len(lowered.report.partitions)} / {len(lowered.report.fallbacks)}"
    return f"{counts}, {ratio:.0f} dB, {seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", help=f"default: {', '.join(TARGETS)}")
    parser.add_argument("--model", action="append", choices=list(MODELS), help="default: all")
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for each cell")
    options = parser.parse_args()
    targets, failed = options.target or TARGETS, False
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with session() as out, progress.hidden():
        for target in targets:
            warm_up(target, "unchecked")
        out.text("Partitions / host ops, accuracy against float, and time to lower.\n")
        out.text(f"| model | {' | '.join(targets)} |\n|---|{'---|' * len(targets)}")
        for name in options.model or MODELS:
            torch.manual_seed(0)
            program, cells = torch.export.export(*MODELS[name]()), []
            for target in targets:
                try:
                    cells.append(in_fork(_attempt, program, target, timeout=options.timeout))
                except ForkFailed as death:
                    cells.append(f"FAILED: {death}")
            failed |= any(cell.startswith("FAILED") for cell in cells)
            out.text(f"| {name} | {' | '.join(cells)} |")
    sys.exit(failed)


if __name__ == "__main__":
    main()
