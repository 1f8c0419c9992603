"""The four MLPerf Tiny architectures, from the executorch wheel, with seeded weights and inputs."""

import importlib

import torch
from torch import nn

from benchmarks.models import Workload

CALIBRATION_BATCHES = HELD_OUT_BATCHES = 32
TINY_MODELS = {
    "ds_cnn": "DSCNNKWSModel",
    "resnet8": "ResNet8Model",
    "mobilenet_v1_025": "MobileNetV1025Model",
    "deep_autoencoder": "DeepAutoEncoderModel",
}


def tiny_workload(name: str) -> Workload:
    torch.manual_seed(0)
    module = importlib.import_module(f"executorch.examples.models.mlperf_tiny.{name}")
    source = getattr(module, TINY_MODELS[name])()
    model = source.get_eager_model()
    batches = [
        source.get_example_inputs() for _ in range(1 + CALIBRATION_BATCHES + HELD_OUT_BATCHES)
    ]
    # With default batch-norm statistics the signal fades, and any comparison passes.
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)):
        norm.train().momentum = None
    with torch.no_grad():
        model(torch.cat([source.get_example_inputs()[0] for _ in range(64)]))
    calibration, held_out = batches[1:-HELD_OUT_BATCHES], batches[-HELD_OUT_BATCHES:]
    return Workload(model.eval(), batches[0], calibration, held_out)
