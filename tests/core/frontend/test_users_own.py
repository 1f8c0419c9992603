"""What users bring along: scales from training, ops of their own, and plain `Dim`s."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.export import Dim

import lowerdeck
from lowerdeck import InputError, UnsupportedError
from lowerdeck.pte import Pte
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db
from toolkit import needs_runner, target_or_skip

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
_library = torch.library.Library("users_own", "DEF")
_library.define("scaled(Tensor x, float by) -> Tensor")
_library.define("scaled.out(Tensor x, float by, *, Tensor(a!) out) -> Tensor(a!)")
_library.impl("scaled", lambda x, by: x * by, "CompositeExplicitAutograd")
KERNEL = """#include "tensor.h"
ld_status users_own_scaled_out(const ld_value *given, int count) {
  const float *x = given[0].tensor.data;
  float *out = given[count - 1].tensor.data;
  for (int i = 0; i < 16; i++) out[i] = x[i] * (float)given[1].real;
  return LD_OK;
}
"""


def trained(version):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 8)
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86" if version else "qnnpack", version)
    model = quantization.prepare_qat(quantization.fuse_modules_qat(model, ["1", "2", "3"]))
    for _ in range(8):
        model(torch.randn(4, 3, 6, 6))
    return model.eval()


@pytest.mark.parametrize("target", ["xnnpack-fp32", "xnnpack-int8", "ethos-u55"])
@pytest.mark.parametrize("version", [0, 1])
def test_fake_quantize_modules_keep_their_scales(version, target):
    model, x = trained(version), torch.randn(2, 3, 6, 6)
    lowered = lowerdeck.lower(model, (x,), target_or_skip(target))
    step = model[5].activation_post_process.scale.item()
    expected = model.apply(quantization.disable_observer)(x)
    assert (lowered.run(x)[0] - expected).abs().max() < 1.01 * step


def test_a_converted_model_is_told_what_to_pass():
    with pytest.raises(InputError, match=r"before torch\.ao\.quantization\.convert"):
        lowerdeck.lower(quantization.convert(trained(0)), (torch.randn(2, 3, 6, 6),))


def around_own_op():
    def function(x, a, b):
        return b(torch.ops.users_own.scaled(a(x), 3.0))

    model = Lambda(function, a=nn.Linear(8, 8), b=nn.Linear(8, 4))
    return model, [(torch.randn(2, 8),) for _ in range(16)]


@pytest.mark.parametrize(
    "target", ["xnnpack-fp32", "ethos-u55", "coreml-fp16", "qnn-8a8w", "cortex-m-int8"]
)
def test_an_op_with_an_out_variant_stays_a_call(target):
    model, data = around_own_op()
    lowered = lowerdeck.lower(model, data[0], target_or_skip(target), calibration=data)
    assert "users_own::scaled.out" in lowered.report.kernels and len(lowered.report.partitions) == 2
    if not lowered.verify()[0].not_run:
        assert snr_db(lowered.run(*data[0])[0], model(*data[0])) > 25


@needs_runner("mps2")
def test_firmware_calls_the_users_kernel(tmp_path):
    from lowerdeck_cortex_m.runner.mps2 import Mps2Runner

    (tmp_path / "own.c").write_text(KERNEL)
    runner = Mps2Runner(custom_kernel=(f"users_own::scaled.out={tmp_path / 'own.c'}",))
    model, data = around_own_op()
    lowered = lowerdeck.lower(model, data[0], "cortex-m-int8", calibration=data, runner=runner)
    found = runner.run(Pte(lowered.buffer), {}, "forward", data[0]).outputs[0]
    assert snr_db(found, model(*data[0])) > 25


def test_an_op_that_cannot_be_traced_is_told_what_helps():
    @torch.library.custom_op("users_own::in_numpy", mutates_args=())
    def in_numpy(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 2)

    in_numpy.register_fake(torch.empty_like)
    with pytest.raises(UnsupportedError, match="out variant"):
        lowerdeck.lower(Lambda(in_numpy), (torch.ones(3),))


def strided():
    layers = nn.Conv1d(1, 8, 10, 5), nn.Conv1d(8, 8, 3, 2)
    return Lambda(lambda x, net: net(x).mT.reshape(1, -1, 2, 4), net=nn.Sequential(*layers))


@pytest.mark.parametrize("dim", [Dim("n", min=400, max=80_000), Dim.DYNAMIC(min=400, max=80_000)])
def test_a_convolution_takes_every_length_of_its_dim(dim):
    model, x = strided(), torch.randn(1, 1, 50_001)
    lowered = lowerdeck.lower(model, (torch.randn(1, 1, 16_000),), dynamic_shapes=(({2: dim},),))
    assert not [each for each in lowered.report.fallbacks if "conv" in each.op]
    torch.testing.assert_close(lowered.run(x)[0], model(x))


def test_a_dim_that_the_model_cannot_take_is_refused_in_a_line():
    model = Lambda(lambda x: x * 2 if x.shape[0] % 7 else x * 3)
    with pytest.raises(InputError, match=r"does not hold at n = 7: narrow the Dim") as refusal:
        lowerdeck.lower(model, (torch.ones(3),), dynamic_shapes=(({0: Dim("n", max=20)},),))
    assert "\n" not in str(refusal.value)
