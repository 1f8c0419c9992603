"""Takes over the scales of a model that PT2E or torchao's `quantize_` has already quantized."""

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.formats.encodings import Encoding, encoding_of
from lowerdeck.formats.weights import has_weights
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, dtype_of, is_float, map_nested, sole_user, spell_out
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.program import copy_program
from lowerdeck.ir.shapes import type_of
from lowerdeck.ir.treatments import GivenWeights, suggest_precision, treat, treatment_of
from lowerdeck.passes.canonical.folding import fold_node
from lowerdeck.passes.canonical.mutation import remove_mutation

_NAMESPACES = ("quantized_decomposed", "torchao")
_GRID_TYPES = (torch.int8, torch.uint8, torch.int16, torch.uint16)


def _is(node: Any, verb: str) -> bool:
    op = getattr(node, "target", None)
    return getattr(op, "namespace", None) in _NAMESPACES and op.__name__.startswith(verb)  # type: ignore[union-attr]


def is_dequantize(node: Node) -> bool:
    return _is(node, "dequantize")


def is_conversion(node: Node) -> bool:
    return any(_is(node, verb) for verb in ("quantize", "dequantize", "choose_qparams"))


def came_quantized(program: ExportedProgram) -> bool:
    return any(map(is_dequantize, program.graph.nodes))


def import_scales(editor: Editor, keep_dynamic: bool) -> None:
    """Weights become floats that remember their scale, and each Q/DQ pair one fake quantize."""
    dynamic: list[Node] = []
    for node in (each for each in list(editor.graph.nodes) if not each._erased):
        if not (_is(node, "quantize") or _is(node, "dequantize")):
            fold_node(editor, node)  # Training scales a weight by its batch norm, and rounds that.
            continue
        node.args, node.kwargs = spell_out(node.target, node.args, node.kwargs)
        if all(source in editor.constants for source in node.all_input_nodes):
            _fold_constant(editor, node)
        elif pair := _static_pair(editor, node):
            _replace_pair(editor, node, *pair)
        elif _is_dynamic_pair(node) and not (keep_dynamic and _is(node, "dequantize_per")):
            dynamic += node.users
            editor.replace(node, arg(arg(node)))
    for reader in dynamic:
        if given := treatment_of(reader).given_weights:
            treat(reader, given_weights=dataclasses.replace(given, dynamic=True))
    editor.remove_dead_code()


def _values(editor: Editor, arguments: Any) -> Any:
    return map_nested(lambda a: editor.constants.get(a, a) if isinstance(a, Node) else a, arguments)


def _fold_constant(editor: Editor, node: Node) -> None:
    args, kwargs = _values(editor, (node.args, node.kwargs))
    if _is(node, "dequantize"):
        names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
        scale = args[next(i for i, name in enumerate(names) if name.startswith("scale"))]
        for user in node.users:
            reader = sole_user(user) if len(user.all_input_nodes) == 1 else None
            # A bias is dequantized too, after its weight.
            for layer in filter(None, (user, reader)):
                if (
                    layer.op == "call_function"
                    and args[0].ndim > 1
                    and treatment_of(layer).weight_scale is None
                ):
                    treat(layer, weight_scale=torch.as_tensor(scale).float().reshape(-1))
    if _is(node, "dequantize_affine") and args[0].ndim == 2:
        given = _given_weights(*args[:4])
        for user in node.users:
            treat(user, given_weights=given)
    editor.replace(node, editor.constant(node.target(*args, **kwargs)))  # type: ignore[operator]


def _given_weights(data: Tensor, block: list[int], scale: Tensor, zero: Any) -> GivenWeights:
    counts = [size // each for size, each in zip(data.shape, block, strict=True)]
    if zero is not None and zero.any():
        blocks, per_block = ops.in_blocks(data, counts)
        data = blocks.float() - zero.reshape(per_block)
    low, high = (bound.item() for bound in data.aminmax())
    is_whole = (not data.is_floating_point() or data.equal(data.round())) and scale.min() > 0
    fitting = (n for n in (4, 8) if is_whole and -(2 ** (n - 1)) <= low and high < 2 ** (n - 1))
    return GivenWeights(next(fitting, 16), block[1] if counts[1] > 1 else None, dynamic=False)


def _static_pair(editor: Editor, node: Node) -> tuple[Encoding, int, int] | None:
    """The encoding and integer limits, if `node` undoes a per-tensor quantize with fixed ones."""
    if not (_is(node, "dequantize_per_tensor") and _is(arg(node), "quantize_per_tensor")):
        return None
    forward, backward = (_values(editor, n.args[1:6]) for n in (arg(node), node))
    if any(isinstance(value, Node) for value in forward + backward) or forward != backward:
        return None
    scale, zero_point, low, high, _ = forward
    if dtype_of(node) != torch.float32 or dtype_of(arg(arg(node))) != torch.float32:
        return None
    # Quantizers store 16-bit ranges in int32, and 8-bit ones with either sign.
    for grid in _GRID_TYPES:
        info = torch.iinfo(grid)
        if info.min <= low and high <= info.max and info.min <= zero_point <= info.max:
            encoding = Encoding(grid, float(scale), int(zero_point))
            signed = torch.int8 if grid.itemsize == 1 else torch.int16
            shift = torch.iinfo(signed).min - info.min
            return encoding.as_dtype(signed), int(low) + shift, int(high) + shift
    return None


def _limits(editor: Editor, node: Node, encoding: Encoding, low: int, high: int) -> Node:
    source = arg(arg(node))
    bounds = [(limit - encoding.zero_point) * encoding.scale for limit in (low, high)]
    return editor.call(aten.clamp.default, (source, *bounds), {}, node, type_of(source.meta["val"]))


def _is_narrow(encoding: Encoding, low: int, high: int) -> bool:
    info = torch.iinfo(encoding.dtype)
    return low > info.min + 1 or high < info.max


def _replace_pair(editor: Editor, node: Node, encoding: Encoding, low: int, high: int) -> None:
    source = arg(arg(node))
    with editor.graph.inserting_before(node):
        if _is_narrow(encoding, low, high):
            source = _limits(editor, node, encoding, low, high)
            if arg(source).op == "placeholder":  # No layer is there for the clamp to fuse into.
                grid = (arg(source), encoding.scale, encoding.zero_point, encoding.dtype)
                with editor.graph.inserting_before(source):
                    source.update_arg(0, editor.call(ops.FAKE_QUANTIZE, grid, {}, node))
        args = (source, encoding.scale, encoding.zero_point, encoding.dtype)
        editor.replace(
            node, editor.call(ops.FAKE_QUANTIZE, args, {}, node, type_of(source.meta["val"]))
        )


def _is_dynamic_pair(node: Node) -> bool:
    chosen = (s for s in node.all_input_nodes if s.target is operator.getitem)
    return _is(arg(node), "quantize") and any(_is(arg(s), "choose_qparams") for s in chosen)


def respect_float_ops(editor: Editor) -> None:
    """On the canonical graph: drop repeated quantizes, and keep float what the model left float."""
    for node in editor.graph.find_nodes(op="call_function", target=ops.FAKE_QUANTIZE):
        if encoding_of(arg(node)) == encoding_of(node):
            editor.replace(node, arg(node))
    rounded: set[Node] = set()
    for node in reversed(editor.graph.nodes):
        if node.target is ops.FAKE_QUANTIZE or (
            node.users and all(_leads_to(u, rounded) for u in node.users)
        ):
            rounded.add(node)
    verdicts: dict[Any, bool] = {}
    nodes = [node for node in editor.graph.nodes if node.op == "call_function"]
    # `quantize_` chooses among the layers, and has nothing to say of the ops between them.
    layers_only = not rounded and any(treatment_of(node).given_weights for node in nodes)
    for node in nodes:
        if is_float(node) and node.target is not ops.FAKE_QUANTIZE:
            origin = origin_of(node)
            weighted = has_weights(editor, node)
            quantized = (
                treatment_of(node).weight_scale is not None
                if weighted
                else layers_only or node in rounded or encoding_of(node) is not None
            )
            verdicts[origin] = verdicts.get(origin, False) or quantized
    for node in nodes:
        if not verdicts.get(origin_of(node), True):
            suggest_precision(node, "float")


def _leads_to(user: Node, rounded: set[Node]) -> bool:
    """Whether `user` quantizes the value, at once or after a clamp or a change of shape."""
    passes_on = user.target in (
        ops.FAKE_QUANTIZE,
        aten.clamp.default,
        aten.reshape.default,
        aten.permute.default,
    )
    return passes_on and user in rounded


def without_rounding(program: ExportedProgram, saturating: bool = True) -> ExportedProgram:
    """The nearest thing to the float model. Unless `saturating`, only narrowed ranges clamp."""
    if not came_quantized(program):
        return program
    program = copy_program(program)
    remove_mutation(program)
    editor = Editor(program)
    fixed = set(editor.constants)  # A weight that is rounded in the graph stays rounded.
    for node in (each for each in editor.graph.nodes if each.op == "call_function"):
        fixed.update([node] * fixed.issuperset(node.all_input_nodes))
    for node in [n for n in editor.graph.nodes if _is(n, "dequantize") and n not in fixed]:
        if pair := _static_pair(editor, node):
            with editor.graph.inserting_before(node):
                clamps = saturating or _is_narrow(*pair)
                editor.replace(node, _limits(editor, node, *pair) if clamps else arg(arg(node)))
        elif _is_dynamic_pair(node):
            editor.replace(node, arg(arg(node)))
    return editor.finish()
