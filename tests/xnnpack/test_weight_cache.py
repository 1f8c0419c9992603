"""Programs give the same results with XNNPACK's weight cache, whichever loader reads them."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowerdeck
from lowerdeck.pte import Pte
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db
from lowerdeck_runners.host.build import HostRunner
from lowerdeck_runners.host.server import Server
from toolkit import lowered_and_verified, needs_runner

pytestmark = needs_runner("host")
LOADERS = ("file", "mmap", "buffer")
TARGETS = [f"xnnpack-{each}" for each in ("fp32", "fp16", "int8", "dynamic-int8", "8da4w")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    runner, folder = HostRunner(), tmp_path_factory.mktemp("runner")
    runner.build_with(runner.kernels(), ["XnnpackBackend"], folder)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    # glibc then overwrites what is freed, so that reading it shows.
    command = ["env", "MALLOC_PERTURB_=85", *HostRunner().command()]
    with contextlib.closing(Server(command, folder)) as server:
        yield server


class Reuses(nn.Module):
    """Reads each weight several times: on other scales, with other biases and other windows."""

    def __init__(self):
        super().__init__()
        shapes = {"matrix": (32, 32), "dense": (8, 8, 3, 3), "depthwise": (8, 1, 3, 3)}
        self.weights = nn.ParameterDict({k: torch.randn(v) / 4 for k, v in shapes.items()})
        self.biases = nn.Parameter(torch.randn(2, 32))

    def forward(self, rows, image):
        matrix, dense, depthwise = (self.weights[k] for k in ("matrix", "dense", "depthwise"))
        results = []
        for at, bias in enumerate((None, None, *self.biases, 0 * self.biases[0])):
            x, y = (each * (1 + 2 * at) + at for each in (rows, image))
            few, step = None if bias is None else bias[:8], 1 + at % 2
            results += [
                F.linear(x, matrix, bias),
                F.linear(x, 2 * matrix, bias),
                F.conv2d(y, dense, few, step),
                F.conv2d(y, depthwise, few, step, groups=8),
                F.conv_transpose2d(y, dense, few, step),
                x.reshape(2, -1, 16 * step) @ matrix.reshape(2, 16 * step, -1),
            ]
        return results


def assert_alike_with_the_cache(server, lowered, calls, *flags):
    """The Python runtime, which `run` uses, has no cache."""
    for loader in LOADERS:
        runner = HostRunner(loader=loader, weight_cache=True)
        server.loaded(Pte(lowered.buffer), [*runner.flags, *flags])
        for method, inputs in calls.items():
            pairs = zip(
                server.run(method, inputs), lowered.run(*inputs, method=method), strict=True
            )
            wrong = [at for at, pair in enumerate(pairs) if snr_db(*pair) < 100]
            assert not wrong, (loader, method)


@pytest.mark.parametrize("target", TARGETS)
def test_weights_that_are_read_several_times(server, target):
    inputs = torch.randn(4, 32), torch.randn(1, 8, 7, 7)
    lowered = lowered_and_verified(Reuses(), *inputs, target=target)
    assert_alike_with_the_cache(server, lowered, {"forward": inputs})


@pytest.mark.parametrize("target", TARGETS[:3])
def test_constants_that_are_not_packed(server, target):
    model = nn.Sequential(nn.Linear(512, 512), nn.PReLU(512), nn.LayerNorm(512), nn.Linear(512, 8))
    offset, x = torch.randn(4, 512), torch.randn(4, 512)
    model.insert(1, Lambda(lambda x: x * 3 + offset))
    lowered = lowered_and_verified(model, x, target=target)
    assert_alike_with_the_cache(server, lowered, {"forward": (x,)})


@pytest.mark.parametrize("target", TARGETS[2:])
def test_methods_with_one_filter_and_weights_in_a_file(server, folder, target):
    weight, x = torch.randn(32, 32), torch.randn(4, 32)

    def layer(bias, times):
        return Lambda(lambda x: [F.linear(x * (1 + n), weight, bias) for n in range(times)])

    biases = {"none": None, "one": torch.randn(32), "other": torch.randn(32)}
    models = {name: layer(bias, 3 - at) for at, (name, bias) in enumerate(biases.items())}
    calls = dict.fromkeys(models, (x,))
    calibration = {name: [(x,)] for name in models}
    lowered = lowerdeck.lower(
        models, calls, target, calibration=calibration, external_weights=True, repair=False
    )
    lowered.save(folder / f"{target}.pte")
    assert_alike_with_the_cache(server, lowered, calls, "--weights", f"{target}.ptd")


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("target", TARGETS[::2])
def test_a_layer_that_is_called_again_is_stored_once(target, bias):
    layer, x = nn.Linear(256, 256, bias), torch.randn(4, 256)
    once, thrice = (
        len(lowered_and_verified(nn.Sequential(*[layer] * n), x, target=target).buffer)
        for n in (1, 3)
    )
    assert thrice < 1.25 * once
