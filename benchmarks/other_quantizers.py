"""ExecuTorch's stock quantizer and Intel's NNCF, each on a subject's own calibration data."""

import copy
import os
from collections.abc import Callable

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import Tensor
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from benchmarks.real_data import Subject
from lowerdeck_openvino.compiler import without_telemetry

_FOUR_BITS = "xnnpack-8da4w"


@torch.no_grad()
def stock(subject: Subject, target: str) -> Callable[..., Tensor]:
    """The quantized model, run in PyTorch. In 4 bits its embedding table stays float."""
    if target == _FOUR_BITS:
        model = copy.deepcopy(subject.model)
        quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
        return model
    config = get_symmetric_quantization_config(is_per_channel=True)
    module = torch.export.export(subject.model, subject.calibration[0]).module()
    observed = prepare_pt2e(module, XNNPACKQuantizer().set_global(config))
    for inputs in subject.calibration:
        observed(*inputs)
    return convert_pt2e(observed)


def nncf(subject: Subject, target: str) -> Callable[..., Tensor]:
    """The quantized model, run by OpenVINO, with the options that NNCF advises for its kind."""
    os.environ["NNCF_CI"] = os.environ["CI"] = "true"  # They send no usage data then.
    without_telemetry()
    import nncf

    import openvino

    program = torch.export.export(subject.model, subject.calibration[0])
    model = openvino.convert_model(program, example_input=subject.calibration[0])
    data = nncf.Dataset([[x.numpy() for x in inputs] for inputs in subject.calibration])
    if target == _FOUR_BITS:
        mode, steps = nncf.CompressWeightsMode.INT4_SYM, {"awq": True, "scale_estimation": True}
        model = nncf.compress_weights(
            model, mode=mode, group_size=32, all_layers=True, dataset=data, **steps
        )
    else:
        attends = any("attention" in str(node.target) for node in program.graph.nodes)
        model = nncf.quantize(
            model, data, model_type=nncf.ModelType.TRANSFORMER if attends else None
        )
    compiled = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda *inputs: torch.from_numpy(compiled([x.numpy() for x in inputs])[0])
