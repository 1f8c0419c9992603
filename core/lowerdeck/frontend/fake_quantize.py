"""Reads the scales of a model that was trained with `FakeQuantize` modules, in eager mode."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from lowerdeck.errors import InputError

_CONVERTED = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")


def with_fixed_scales(model: nn.Module) -> nn.Module:
    """A copy in which each `FakeQuantize` is the pair of ops that PT2E would have made of it."""
    for name, module in model.named_modules():
        # The module that stands for a float op before conversion is in that package too.
        if type(module).__module__.startswith(_CONVERTED) and "Float" not in type(module).__name__:
            raise InputError(
                f"{name or 'the model'} was converted in eager mode, to kernels that export cannot "
                "read: pass the model as it was before torch.ao.quantization.convert"
            )
    library = sys.modules.get("torch.ao.quantization.fake_quantize")
    if not (library and any(isinstance(x, library.FakeQuantize) for x in model.modules())):
        return model
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if hasattr(child, "weight_fake_quant") and hasattr(child, "bn"):
                setattr(parent, name, _with_norm_folded(child))
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, library.FakeQuantize):
                setattr(parent, name, _rounding(child))
    return model


def _with_norm_folded(trained: Any) -> nn.Module:
    """Training rounds the weight as it is once its batch norm is folded in."""
    plain = trained.to_float()
    layer = next(each for each in plain.modules() if hasattr(each, "weight"))
    register_parametrization(layer, "weight", _rounding(trained.weight_fake_quant))
    return nn.Sequential(plain, getattr(trained, "activation_post_process", nn.Identity())).eval()


def _rounding(trained: Any) -> nn.Module:
    return _Rounding(trained) if trained.fake_quant_enabled else nn.Identity()


class _Rounding(nn.Module):
    def __init__(self, trained: Any) -> None:
        super().__init__()
        observer = trained.activation_post_process
        if not observer.min_val.numel() or observer.min_val.isinf().any():
            raise InputError(
                "a FakeQuantize has seen no data, so it has no scale: run the model first"
            )
        self.axis = trained.ch_axis if trained.is_per_channel else None
        low, high = observer.quant_min, observer.quant_max
        stored = torch.int32 if high - low > 255 else torch.int8 if low < 0 else torch.uint8
        self.limits = low, high, stored
        self.register_buffer("scale", trained.scale.detach().clone())
        self.register_buffer("zero_point", trained.zero_point.long())
        self.grid = float(trained.scale[0]), int(trained.zero_point[0])

    def forward(self, x: Tensor) -> Tensor:
        ops = torch.ops.quantized_decomposed
        if self.axis is None:
            whole = (*self.grid, *self.limits)
            return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *whole), *whole)
        each = (self.scale, self.zero_point, self.axis, *self.limits)
        return ops.dequantize_per_channel(ops.quantize_per_channel(x, *each), *each)
