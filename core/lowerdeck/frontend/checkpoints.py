"""Opens up the weights of a model from torchao's `quantize_`, which are tensors within tensors."""

from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from lowerdeck import constants
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg
from lowerdeck.ir.program import copy_program, inputs_with_specs
from lowerdeck.passes.canonical.blocks import inline_idle_blocks

_INNER_TENSOR = "export.access_subclass_inner_tensor.default"


def use_affine_weights(model: nn.Module) -> None:
    """Give int8 layers weights that export as a `linear`, and not as a kernel's steps."""
    for module in model.modules():
        weight = module._parameters.get("weight")
        if type(weight).__name__ == "Int8Tensor" and (affine := _as_affine(weight)) is not None:
            module._parameters["weight"] = nn.Parameter(affine, requires_grad=False)


def _as_affine(weight: Any) -> torch.Tensor | None:
    from torchao.quantization import IntxUnpackedToInt8Tensor

    if weight.act_quant_scale is not None or weight.act_pre_scale is not None:
        return None
    counts = [size // block for size, block in zip(weight.shape, weight.block_size, strict=True)]
    scale = weight.scale.reshape(counts)
    zero = torch.zeros(counts) if weight.zero_point is None else weight.zero_point.reshape(counts)
    rows = "int8_asym_per_token" if weight.act_quant_kwargs else None
    block = tuple(weight.block_size)
    return IntxUnpackedToInt8Tensor(
        weight.qdata, scale, zero.to(torch.int8), torch.int8, block, weight.dtype, rows
    )


def with_plain_tensors(program: ExportedProgram) -> ExportedProgram:
    """A copy that holds the integers and the scales as constants, or the program if it has none."""
    stored = (*program.state_dict.values(), *program.constants.values())
    if not any(hasattr(data, "__tensor_flatten__") for data in stored):
        return program
    program = copy_program(program)
    inline_idle_blocks(program.graph_module)
    held = {
        node: constants.stored_tensor(program, spec)
        for node, spec in inputs_with_specs(program)
        if spec.kind in constants.CONSTANT_KINDS
    }
    editor = Editor(program)
    for node in [node for node in program.graph.nodes if str(node.target) == _INNER_TENSOR]:
        inner = getattr(held[arg(node)], arg(node, 1))
        holder = editor.constant(inner)
        held[holder] = inner
        editor.replace(node, holder)
    return editor.finish()
